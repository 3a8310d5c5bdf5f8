"""Learns what a model's chat template can show, and writes each conversation in terms that it can."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

from ledgerserve.config.settings import Config
from ledgerserve.frontend.chat.conversation import Conversation, Tool, ToolCall
from ledgerserve.frontend.chat.fitting import fit, instruct, render_with_prefaces
from ledgerserve.frontend.chat.prober import CALL, RESULT, TOOLS, USER, Prober, learn_form
from ledgerserve.frontend.chat.reasoning_switch import ReasoningSwitch
from ledgerserve.frontend.chat.template_input import InputForm, arguments_of
from ledgerserve.frontend.chat.template_traits import learn_traits
from ledgerserve.frontend.parsing.detection import detect_formats
from ledgerserve.frontend.parsing.parser import ReplyStructure
from ledgerserve.frontend.parsing.pattern import squeeze
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError

TOOLS_PROMPT = """You can call these functions:
{tools}

To call one, reply in this form:
{example}

Its result will come back{where}. If no function is needed, answer as usual."""


class ChatTemplate:
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = {token.content: id for id, token in tokenizer.backend.get_added_tokens_decoder().items()}

        prober = Prober(tokenizer)
        self._switch = ReasoningSwitch(prober)
        prober = replace(prober, variables=self._switch.on)  # Some show past reasoning only while it is on.
        plain, with_tools = learn_form(prober), learn_form(replace(prober, tools=TOOLS))
        self._traits, self._traits_with_tools = learn_traits(plain), learn_traits(with_tools)

        self._formats = detect_formats(config, with_tools if with_tools.shows(USER) else plain, self._added)
        self.call_format, self.knows_tools = self._formats.calls, self._formats.shows_tools
        self.reasoning_parser = self._formats.reasoning.name
        self.token_ids = cache(self._token_ids)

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

    def reply_structure(self, conversation: Conversation, prompt: str) -> ReplyStructure:
        formats, reasoning = self._formats, self._formats.reasoning.as_opened(prompt)
        if conversation.continue_final_message:
            thinking = reasoning.after_text(conversation.messages[-1].content)
        else:
            thinking = reasoning.after_prompt(prompt)
        return ReplyStructure(conversation, formats.calls, reasoning, thinking, formats.response_template)

    def _token_ids(self, patterns: tuple[str, ...]) -> dict[str, int]:
        """Of the added tokens in `patterns`. Some vocabularies add whitespace, which is no marker."""
        text = "\0".join(patterns)
        return {token: id for token, id in self._added.items() if len(token.strip()) > 2 and token in text}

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
        return squeeze(self._write_calls(CALL.tool_calls)) in squeeze(prompt)

    def _write_calls(self, calls: Sequence[ToolCall]) -> str:
        return self.call_format.write([(call.name, arguments_of(call)) for call in calls])
