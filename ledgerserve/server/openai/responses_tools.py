"""The tools of /v1/responses that the client runs. The model sees each as a function, and its calls are mapped back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec

from ledgerserve.frontend.body import needed, unsupported_type
from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.chat.translation import STRING, STRINGS, object_schema
from ledgerserve.frontend.grammar.builder import Schema
from ledgerserve.frontend.parsing.scanner import load
from ledgerserve.server.openai.custom_tools import InputFormat, custom_tool, input_of
from ledgerserve.server.wire import Json

_INTEGER = {"type": "integer"}
_DIFF = "Hunks, each a line @@ and then lines that start with +, - or a space. A new file has only + lines."
# Tools that OpenAI's models know from training. They are strict, because their items have fixed fields.
BUILT_IN = {
    "local_shell": (
        "Runs a program, given with its arguments, and returns its output.",
        object_schema({"command": STRINGS}, working_directory=STRING, timeout_ms=_INTEGER),
    ),
    "shell": (
        "Runs shell commands in order, and returns their output.",
        object_schema({"commands": STRINGS}, timeout_ms=_INTEGER, max_output_length=_INTEGER),
    ),
    "apply_patch": (
        "Creates, updates or deletes one file.",
        object_schema(
            {"type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]}, "path": STRING},
            diff=STRING | {"description": _DIFF},
        ),
    ),
}


def flat_name(namespace: str | None, name: str) -> str:
    """No dot, which some tool-call formats use themselves. `functions` is the namespace of tools that have none."""
    return name if namespace in (None, "", "functions") else f"{namespace}__{name}"


@dataclass(frozen=True)
class Offered:
    tool: Tool
    type: str
    name: str
    namespace: str | None = None
    is_deferred: bool = False

    def item(self, arguments: str) -> Json:
        """The fields of an output item that calls it."""
        named = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if self.type == "function":
            return {"type": "function_call", **named, "arguments": arguments}
        if self.type == "custom":
            return {"type": "custom_tool_call", **named, "input": input_of(arguments)}
        given = loaded if isinstance(loaded := load(arguments), dict) else {}
        fields: dict[str, Json] = {
            "local_shell": {"action": {"type": "exec", "command": [], "env": {}} | given},
            "shell": {"action": {"commands": []} | given},
            "apply_patch": {"operation": {"type": "update_file", "path": "", "diff": ""} | given},
            "tool_search": {"execution": "client", "arguments": given},
        }
        return {"type": f"{self.type}_call", **fields[self.type]}


class Skill(msgspec.Struct):
    name: str
    description: str
    path: str


class Environment(msgspec.Struct, omit_defaults=True):
    type: str
    skills: list[Skill] | None = None


class SingleTool(msgspec.Struct, omit_defaults=True):
    """Every kind in one, so that a kind we lack is refused by its name."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None
    environment: Environment | None = None
    execution: str | None = None
    external_web_access: bool | None = None

    def offered(self, at: str, namespace: str | None = None) -> Iterator[Offered]:
        if self.type == "web_search" and self.external_web_access is not None:
            return  # Codex's, which it sends to every server unless told not to.
        if self.type == "tool_search" and self.execution != "client":
            return  # No search is needed: without one, the deferred tools are all shown.
        name = needed(self.name, f"{at}.name") if self.type in ("function", "custom") else self.type
        yield Offered(self._tool(flat_name(namespace, name), at), self.type, name, namespace, bool(self.defer_loading))

    def echoed(self) -> Json:
        fields = {"description": self.description, "parameters": self.parameters, "strict": self.strict}
        return {**(fields if self.type == "function" else {}), **msgspec.to_builtins(self)}

    def _tool(self, name: str, at: str) -> Tool:
        if self.type in ("function", "tool_search"):
            return Tool(name, self.description, self.parameters, self.strict, f"{at}.parameters")
        if self.type == "custom":
            return custom_tool(name, self.description, self.format, at)
        if self.type not in BUILT_IN:
            raise unsupported_type(at, self.type, "tools that the client runs")
        description, parameters = BUILT_IN[self.type]
        if self.environment and self.environment.type != "local":
            raise unsupported_type(f"{at}.environment", self.environment.type, "local")
        for skill in (self.environment and self.environment.skills) or ():
            description += f"\nThe skill {skill.name}, in {skill.path}: {skill.description}"
        return Tool(name, description, parameters, True, at)


class ResponsesTool(SingleTool, omit_defaults=True):
    tools: list[SingleTool] | None = None  # Of a namespace.


def offered_tools(tools: list[ResponsesTool] | None, param: str) -> list[Offered]:
    offered: list[Offered] = []
    for index, tool in enumerate(tools or ()):
        at = f"{param}[{index}]"
        if tool.type != "namespace":
            offered += tool.offered(at)
            continue
        name, members = needed(tool.name, f"{at}.name"), needed(tool.tools, f"{at}.tools")
        inner = [one for place, member in enumerate(members) for one in member.offered(f"{at}.tools[{place}]", name)]
        if inner and tool.description:  # Once, as an MCP server's can be long.
            description = f"About the {name} tools: {tool.description}\n\n{inner[0].tool.description or ''}"
            inner[0] = replace(inner[0], tool=replace(inner[0].tool, description=description.rstrip()))
        offered += inner
    return offered
