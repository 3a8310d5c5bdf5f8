"""Learns what a model's chat template can show, and writes each conversation in terms that it can."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ledgerserve.config.settings import Config
from ledgerserve.frontend.chat.conversation import Conversation, Message, Tool, ToolCall
from ledgerserve.frontend.chat.fitting import fit, instruct, render_with_prefaces
from ledgerserve.frontend.chat.reasoning_switch import ReasoningSwitch
from ledgerserve.frontend.chat.template_input import InputForm, arguments_of
from ledgerserve.frontend.chat.template_traits import CALL, RESULT, TOOLS, USER, Prober, learn_traits
from ledgerserve.frontend.parsing.json_formats import Hermes, Llama3, Mistral
from ledgerserve.frontend.parsing.parser import END_THINK, THINK, Thinking
from ledgerserve.frontend.parsing.qwen3_coder import Qwen3Coder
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

Its result will come back{where}. If no function is needed, answer as usual."""


class ChatTemplate:
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.chat_template() or ""
        self._added = {token.content: id for id, token in tokenizer.backend.get_added_tokens_decoder().items()}

        prober = Prober(tokenizer)
        self._switch = ReasoningSwitch(prober)
        prober = replace(prober, variables=self._switch.on)  # Some show past reasoning only while it is on.
        self._traits, self._traits_with_tools = learn_traits(prober), learn_traits(replace(prober, tools=TOOLS))

        user = Message("user", "Hello")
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
        if not tools or not self.knows_tools:
            return self._render(conversation, described=tools)
        try:
            return self._render(conversation, offered=tools)
        except RequestError:
            # Templates that walk a schema fail on valid ones. If the cause is another, this fails as well.
            return self._render(conversation, described=tools)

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
            form = self._traits_with_tools.form
            return self._tokenizer.render_chat(form.messages(messages), tools=form.tools(tools))
        except RequestError:
            return None

    def _choose_format(self, name: str, found: ToolCallFormat | None) -> ToolCallFormat:
        if found and name in ("auto", found.name):
            return found
        if name == Mistral.name:  # Its vocabulary tells which of its two formats a model writes.
            return Mistral(listed="[ARGS]" not in self._added)
        return next((call_format for call_format in SIGNATURES.values() if call_format.name == name), Hermes())

    def _render(self, conversation: Conversation, offered: Sequence[Tool] = (), described: Sequence[Tool] = ()) -> str:
        """The template shows the `offered` tools, and the system prompt the `described` ones."""
        traits, messages = self._traits_with_tools if offered else self._traits, conversation.messages
        # The history must show calls in the format that the description teaches.
        spells = not traits.calls or (described and not self._writes_own_format)
        if described:
            listed = "\n".join(json.dumps(InputForm().function(tool), ensure_ascii=False) for tool in described)
            example = self.call_format.write([("function_name", {"argument_name": "value"})])
            where = " between <tool_response> tags" if spells else ""
            messages = instruct(messages, TOOLS_PROMPT.format(tools=listed, example=example, where=where))
        if command := self._switch.command(conversation):
            messages = instruct(messages, command)
        return render_with_prefaces(
            fit(messages, traits, self._write_calls if spells else None),
            traits,
            lambda fitted: self._tokenizer.render_chat(
                traits.form.messages(fitted),
                tools=traits.form.tools(offered),
                continue_final_message=conversation.continue_final_message,
                variables=self._switch.variables(conversation),
            ),
        )

    @cached_property
    def _writes_own_format(self) -> bool:
        prompt = Prober(self._tokenizer, form=self._traits.form).render(USER, CALL, RESULT)
        return "".join(self._write_calls(CALL.tool_calls).split()) in "".join(prompt.split())

    def _write_calls(self, calls: Sequence[ToolCall]) -> str:
        return self.call_format.write([(call.name, arguments_of(call)) for call in calls])
