"""The tools of /v1/messages that the client runs, and which of them the model has been shown."""

import json
from typing import Any

import msgspec

from ledgerserve.frontend.body import needed, unsupported_type
from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.chat.translation import STRING, definitions, object_schema
from ledgerserve.frontend.grammar.builder import Schema

_LINE = {"type": "integer"}
_EDITS = {
    "view_range": {"type": "array", "items": _LINE},
    "file_text": STRING,
    "old_str": STRING,
    "new_str": STRING,
    "insert_line": _LINE,
}
_COMMANDS = ["view", "create", "str_replace", "insert"]
_USAGE = (
    "view shows a file (its view_range of lines) or a folder; create writes file_text; str_replace replaces the one "
    "old_str by new_str; insert puts {text} after insert_line"
)


def _editor(text: str, *more: str) -> tuple[str, Schema]:
    command = STRING | {"enum": [*_COMMANDS, *more]}
    schema = object_schema({"command": command, "path": STRING}, **_EDITS | {text: STRING})
    return f"Views and edits files. {_USAGE.format(text=text)}.", schema


_BASH = (
    "Runs a command in a lasting bash session, or restarts it.",
    object_schema({}, command=STRING, restart={"type": "boolean"}),
)
# Anthropic's models know these from training, so a request has only their type.
BUILT_IN = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _editor("new_str", "undo_edit"),
    "text_editor_20250124": _editor("new_str", "undo_edit"),
    "text_editor_20250429": _editor("new_str"),
    "text_editor_20250728": _editor("insert_text"),
    "memory_20250818": (
        f"Keeps notes between conversations, in files under /memories. {_USAGE.format(text='insert_text')}; delete "
        "removes path; rename moves old_path to new_path.",
        object_schema(
            {"command": STRING | {"enum": [*_COMMANDS, "delete", "rename"]}},
            path=STRING,
            **_EDITS,
            insert_text=STRING,
            old_path=STRING,
            new_path=STRING,
        ),
    ),
}


class ClientTool(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_hosted_search(self) -> bool:
        return (self.type or "").startswith("tool_search_tool_")

    def tool(self, at: str) -> Tool:
        if self.type is None or self.type == "custom":
            description, schema = self.description, self.input_schema
        elif self.type in BUILT_IN:
            description, schema = BUILT_IN[self.type]
        else:
            raise unsupported_type(at, self.type, "custom, bash, text editor and memory tools, which the client runs")
        for example in self.input_examples or ():
            description = f"{description or ''}\nExample input: {json.dumps(example, ensure_ascii=False)}".lstrip()
        return Tool(needed(self.name, f"{at}.name"), description, schema, self.strict, f"{at}.input_schema")


class Toolbox:
    """Follows a conversation. A deferred tool is defined where it is first referred to, so the prefix stays cached."""

    def __init__(self, tools: list[ClientTool], chosen: str | None) -> None:
        given = [(one, one.tool(f"tools[{at}]")) for at, one in enumerate(tools) if not one.is_hosted_search]
        # We run no search. Showing every tool leaves nothing to search for.
        shows_all = len(given) < len(tools) or all(one.defer_loading for one in tools)
        self.listed = [tool for one, tool in given if shows_all or not one.defer_loading or one.name == chosen]
        self.loaded: dict[str, Tool] = {}
        self._known = {tool.name: tool for _, tool in given}
        self._shown = {tool.name for tool in self.listed}

    def load(self, name: str) -> str:
        if name not in self._known:  # As when an MCP server has gone since.
            return f"The tool {name} is not available."
        if name in self._shown:
            return f"The tool {name} is available."
        self._shown.add(name)
        self.loaded[name] = self._known[name]
        return definitions([self._known[name]])

    def define(self, tool: Tool) -> str:
        self.remove(tool.name)
        self._known[tool.name] = tool
        return self.load(tool.name)

    def remove(self, name: str) -> str:
        if name in self._shown:
            self._shown.remove(name)
            self.loaded.pop(name, None)
            self.listed = [tool for tool in self.listed if tool.name != name]
        return f"The tool {name} is no longer available."
