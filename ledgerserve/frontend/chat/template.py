"""Learns what a model's chat template can show, and writes each conversation in terms that it can."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ledgerserve.config.settings import Config
from ledgerserve.frontend.chat.conversation import Conversation, Message, Role, Tool, ToolCall
from ledgerserve.frontend.parsing.json_formats import Hermes, Llama3, Mistral
from ledgerserve.frontend.parsing.parser import END_THINK, THINK, Thinking
from ledgerserve.frontend.parsing.qwen3_coder import Qwen3Coder
from ledgerserve.frontend.parsing.scanner import load
from ledgerserve.frontend.parsing.tool_call_format import ToolCallFormat
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError

# How each format's template writes a call to the function `probe`, whose first argument is `probed`.
SIGNATURES: dict[str, ToolCallFormat] = {
    r"<function=probe>\s*<parameter=probed>": Qwen3Coder(),
    r"\[TOOL_CALLS\]\s*probe\b": Mistral(listed=False),
    r'\[TOOL_CALLS\]\s*\[\s*\{"name": "probe"': Mistral(listed=True),
    r'<tool_call>\s*\{\s*"name":\s*"probe"': Hermes(),
    r'\{"name": "probe", "parameters": \{"probed"': Llama3(),
}
TOOLS_PROMPT = """You can call these functions:
{tools}

To call one, reply in this form:
{example}

Its result will come back between <tool_response> tags. If no function is needed, answer as usual."""


class ChatTemplate:
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.chat_template() or ""
        self._added = {token.content: id for id, token in tokenizer.backend.get_added_tokens_decoder().items()}

        user, answer = Message("user", "Hello"), Message("assistant", "Hi")
        system = Message("system", "probed system")
        first_system = self._probe([system, user])
        self._has_system = first_system is not None and system.content in first_system
        self._refuses_system = first_system is None
        late_system = self._probe([Message("system", "A"), user, answer, system, user])
        self._has_late_system = system.content in (late_system or "")
        self._has_developer = re.search(r"""["']developer["']""", source) is not None

        tool = Tool("probe", "probed tool", {"type": "object", "properties": {"probed": {"type": "integer"}}})
        call = Message("assistant", tool_calls=(ToolCall("abcdefghi", "probe", '{"probed": 1}'),))
        shown = self._probe([user, call, Message("tool", "probed result", tool_call_id="abcdefghi")], [tool]) or ""
        found = next((one for signature, one in SIGNATURES.items() if re.search(signature, shown)), None)
        self.call_format = self._choose_format(config.tool_call_parser, found)
        # A template whose tool-call format we cannot read would teach the model to write it.
        is_readable = found is not None or config.tool_call_parser != "auto"
        self.knows_tools = is_readable and "probed tool" in shown and "probed result" in shown

        self.reasoning_parser = config.reasoning_parser
        if self.reasoning_parser == "auto":
            self.reasoning_parser = "qwen3" if THINK in source or END_THINK in source else "none"

    def token_ids(self, markers: Sequence[str]) -> dict[str, int]:
        """Of those markers that are single tokens."""
        return {marker: self._added[marker] for marker in markers if marker in self._added}

    def render(self, conversation: Conversation) -> str:
        # Left out when it may not call any, since a model that sees tools would try.
        tools = conversation.tools if conversation.tool_choice != "none" else []
        messages = self._place_system(conversation.messages)
        if self.knows_tools:
            messages = self._fit_calls(messages)
        else:
            messages, tools = self._describe(tools, self._spell_calls(messages)), []
        return self._tokenizer.render_chat(
            [_message(message) for message in messages],
            tools=[_tool(tool) for tool in tools],
            continue_final_message=conversation.continue_final_message,
            variables=conversation.template_kwargs,
        )

    def thinking(self, conversation: Conversation, prompt: str) -> Thinking:
        """Where the model's reasoning stands at the end of `prompt`."""
        if self.reasoning_parser == "none":
            return "never"
        if conversation.continue_final_message:
            begun = conversation.messages[-1].content
            return "open" if begun.rfind(THINK) > begun.rfind(END_THINK) else "never"
        if (end := prompt.rstrip()).endswith(END_THINK):
            return "never"
        return "open" if end.endswith(THINK) or self.reasoning_parser != "qwen3" else "optional"

    def _probe(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str | None:
        """None if the template refuses."""
        try:
            return self._tokenizer.render_chat([_message(m) for m in messages], tools=[_tool(tool) for tool in tools])
        except RequestError:
            return None

    def _choose_format(self, name: str, found: ToolCallFormat | None) -> ToolCallFormat:
        if found and name in ("auto", found.name):
            return found
        if name == Mistral.name:  # Its vocabulary tells which of its two formats a model writes.
            return Mistral(listed="[ARGS]" not in self._added)
        return next((call_format for call_format in SIGNATURES.values() if call_format.name == name), Hermes())

    def _place_system(self, messages: Sequence[Message]) -> list[Message]:
        """Moves system messages to where the template will not drop them."""
        if not self._has_developer:
            messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        instructions = [message.content for message in messages if message.role == "system"]
        if not instructions or self._refuses_system or (self._has_system and self._has_late_system):
            return list(messages)
        return self._instruct("\n\n".join(instructions), [m for m in messages if m.role != "system"])

    def _instruct(self, text: str, messages: list[Message]) -> list[Message]:
        role: Role = "system" if self._has_system else "user"
        if not messages or messages[0].role != role:
            return [Message(role, text), *messages]
        parts = (messages[0].content, text) if role == "system" else (text, messages[0].content)
        return [replace(messages[0], content="\n\n".join(parts)), *messages[1:]]

    def _describe(self, tools: Sequence[Tool], messages: list[Message]) -> list[Message]:
        if not tools:
            return messages
        listed = "\n".join(json.dumps(_tool(tool)["function"], ensure_ascii=False) for tool in tools)
        example = self.call_format.write([("function_name", {"argument_name": "value"})])
        return self._instruct(TOOLS_PROMPT.format(tools=listed, example=example), messages)

    def _spell_calls(self, messages: Sequence[Message]) -> list[Message]:
        """Calls become the assistant's text and results the user's, in turns that still alternate."""
        spelled: list[Message] = []
        after_result = False
        for message in messages:
            is_result = message.role == "tool"
            if message.tool_calls:
                calls = self.call_format.write([(call.name, _arguments(call)) for call in message.tool_calls])
                message = replace(message, content=f"{message.content}\n{calls}".lstrip(), tool_calls=())
            elif is_result:
                message = Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
            if after_result and message.role == "user":
                message = Message("user", f"{spelled.pop().content}\n{message.content}")
            spelled.append(message)
            after_result = is_result
        return spelled

    def _fit_calls(self, messages: Sequence[Message]) -> list[Message]:
        fitted, history_id = [], self.call_format.history_id
        for message in messages:
            calls = tuple(replace(call, id=history_id(call.id)) for call in message.tool_calls)
            if message.role == "tool":
                fitted.append(replace(message, tool_call_id=history_id(message.tool_call_id)))
            elif self.call_format.one_call_per_message:
                fitted.append(replace(message, tool_calls=calls[:1]))
                fitted += [Message("assistant", tool_calls=(call,)) for call in calls[1:]]
            else:
                fitted.append(replace(message, tool_calls=calls))
        return fitted


def _message(message: Message) -> dict[str, Any]:
    """Templates test whether a key is there, so those with nothing to say are left out."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call)}}
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": message.content} | {key: v for key, v in optional.items() if v}


def _tool(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _arguments(call: ToolCall) -> dict[str, Any]:
    """Templates need an object. A call that was cut off has none, yet the conversation must go on."""
    arguments = load(call.arguments)
    return arguments if isinstance(arguments, dict) else {}
