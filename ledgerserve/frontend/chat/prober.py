"""Renders small conversations whose texts are known, to learn from a chat template. First, the input that it reads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import Any

from ledgerserve.frontend.chat.conversation import Message, Role, Tool, ToolCall
from ledgerserve.frontend.chat.template_input import THINKING_PART, InputForm
from ledgerserve.frontend.images.marks import mark
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError

INSTRUCTING: frozenset[Role] = frozenset({"system", "developer"})
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "thoughts", "tool_plan", THINKING_PART)

_SCHEMA = {"type": "object", "properties": {"probed": {"type": "string", "description": "Any"}}, "required": ["probed"]}
TOOLS = (Tool("probe_one", "probed tool", _SCHEMA), Tool("probe_two", "probed tool", _SCHEMA))
CALLS = tuple(ToolCall(f"call_of_{tool.name}", tool.name, f'{{"probed": "{tool.name} value"}}') for tool in TOOLS)
SYSTEM = Message("system", "probed system")
USER, USER_2 = Message("user", "probed question"), Message("user", "probed sequel")
ANSWER, ANSWER_2 = Message("assistant", "probed answer"), Message("assistant", "probed remark")
CALL, CALL_2 = (Message("assistant", tool_calls=(call,)) for call in CALLS)
RESULT, RESULT_2 = (Message("tool", f"{call.name} result", tool_call_id=call.id) for call in CALLS)
REASONED_CALL = replace(CALL, reasoning="probed reasoning")
REASONED_ANSWER = replace(ANSWER, reasoning=REASONED_CALL.reasoning)
WORDED_CALL = replace(CALL, content="probed preface")


@dataclass(frozen=True)
class Prober:
    tokenizer: Tokenizer
    tools: Sequence[Tool] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    form: InputForm = field(default_factory=InputForm)

    def render(self, *messages: Message) -> str:
        """Empty if the template refuses."""
        try:
            return self.tokenizer.render_chat(
                self.form.messages(messages), tools=self.form.tools(self.tools), variables=self.variables
            )
        except RequestError:
            return ""

    def transcript(self, *messages: Message) -> str:
        """As `render`, but without the prompt for another turn."""
        return replace(self, variables={**self.variables, "add_generation_prompt": False}).render(*messages)

    def shows(self, *messages: Message) -> bool:
        """Whether every text is there in order. Some templates put the text beside calls after their results."""
        prompt, at = self.render(*messages), 0
        for message in messages:
            if message.reasoning not in prompt or message.content not in prompt:
                return False
            for text in [f"{call.name} value" for call in message.tool_calls] or [message.content]:
                if (at := prompt.find(text, at)) < 0:
                    return False
        return bool(prompt)

    def using(self, **changes: Any) -> "Prober":
        return replace(self, form=replace(self.form, **changes))


def learn_form(prober: Prober) -> Prober:
    """Departs from the usual form only where the template then shows more."""
    in_parts = prober.using(roles_in_parts=INSTRUCTING | {"user", "assistant"})
    if not prober.shows(USER) and in_parts.shows(USER):
        prober = in_parts
    if not prober.render(USER, ANSWER, USER_2) and (other := prober.using(needs_reasoning=True)).shows(USER, ANSWER):
        prober = other
    prober = _learn_parts(prober, {"assistant"}, USER, ANSWER, USER_2)
    prober = _learn_parts(prober, set(INSTRUCTING), SYSTEM, USER)
    prober = _learn_reasoning_key(_learn_ids(_learn_calls(prober)))
    pictured = prober.using(images_in_parts=True).render(replace(USER, content=mark(0)))
    # A template that prints the content as it comes would show the parts in Python's syntax, or as JSON.
    prober = prober.using(images_in_parts=mark(0) in pictured and not re.search(f"['\"]{mark(0)}", pictured))
    bare = replace(prober, tools=[Tool("probe_one"), Tool("probe_two", "probed tool", {"type": "object"})])
    return prober.using(complete_tools=not bare.shows(USER))


def _learn_calls(prober: Prober) -> Prober:
    options: dict[str, tuple[Any, ...]] = {
        "roles_in_parts": (prober.form.roles_in_parts, prober.form.roles_in_parts | {"tool"}),
        "named_results": (False, True),
        "no_content": ("", None),
        "arguments_as_text": (False, True),
        "ids": ("any", "short"),
    }
    trials = [prober.using(**dict(zip(options, values, strict=True))) for values in product(*options.values())]
    # A template that cannot show results may still show how its model calls.
    turns = ((USER, CALL, RESULT), (USER, CALL))
    prober = next((trial for messages in turns for trial in trials if trial.shows(*messages)), prober)
    # A template that prints the arguments as they come would show an object in Python's syntax.
    as_text = prober.using(arguments_as_text=True)
    if "{'probed': 'probe_one" in prober.render(USER, CALL, RESULT) and as_text.shows(USER, CALL, RESULT):
        prober = as_text
    return prober.using(omits_null=prober.using(omits_null=True).shows(USER, replace(CALL, is_null=True), RESULT))


def _learn_ids(prober: Prober) -> Prober:
    def written(id: str) -> str:
        call = replace(CALL, tool_calls=(ToolCall(id, "unlisted", "{}"),))
        return prober.render(USER, call, replace(RESULT, tool_call_id=id, name=TOOLS[0].name))

    if "probed_id" in (prompt := written("probed_id")) and "unlisted" not in prompt:
        return prober.using(ids="named")
    return prober.using(ids="long") if prompt and not written("a") else prober


def _learn_reasoning_key(prober: Prober) -> Prober:
    trials = [prober.using(reasoning_key=key) for key in REASONING_KEYS]
    # A template that prints the content as it comes would show a list of parts in Python's syntax, or as JSON.
    shown = re.compile(f"""(?<!thinking['"]: ['"]){REASONED_CALL.reasoning}""")
    in_loop = (trial for trial in trials if shown.search(trial.render(USER, REASONED_CALL, RESULT)))
    in_answer = (trial for trial in trials if shown.search(trial.transcript(USER, REASONED_ANSWER)))
    return next(chain(in_loop, in_answer), prober)


def _learn_parts(prober: Prober, roles: set[Role], *messages: Message) -> Prober:
    """Each role takes a string if the template shows one, else parts if it shows those."""
    others = prober.form.roles_in_parts - roles
    as_string, as_parts = prober.using(roles_in_parts=others), prober.using(roles_in_parts=others | roles)
    return as_parts if not as_string.shows(*messages) and as_parts.shows(*messages) else as_string
