"""Learns which conversations a chat template can show, by rendering small ones and looking for their texts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from ledgerserve.frontend.chat.conversation import Message, Role, Tool, ToolCall
from ledgerserve.frontend.chat.template_input import THINKING_PART, InputForm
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
WORDED_CALL = replace(CALL, content="probed preface")


@dataclass(frozen=True)
class Traits:
    """What a template shows in full and in order. The defaults are those of a template that shows everything."""

    form: InputForm = field(default_factory=InputForm)
    first_roles: frozenset[Role] = INSTRUCTING  # Of the first message.
    late_roles: frozenset[Role] = INSTRUCTING  # Anywhere, and shown in their place.
    system_needs_user_last: bool = False
    no_user: bool = True
    assistant_first: bool = True
    two_users: bool = True
    two_answers: bool = True
    empty_answer: bool = True
    calls: bool = True
    parallel_calls: bool = True
    result_without_call: bool = True
    user_after_result: bool = True
    user_rewrites_loop: bool = False  # A user turn changes how the tool loop before it is written.
    answer_before_call: bool = True
    text_with_reasoning: bool = True  # In a message with calls, as are the next three.
    text_in_open_loop: bool = True
    text_in_answered_loop: bool = True
    text_after_result: bool = True
    call_opener: str = ""  # From where an answer would begin to the first call's name.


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


def learn_traits(prober: Prober) -> Traits:
    prober = _learn_form(prober)
    shows, loop = prober.shows, (USER, CALL, RESULT)
    if not shows(USER):  # It needs something that only a request can give, so nothing can be learnt.
        return Traits()
    # Many templates print any role, though their model knows only the usual ones.
    source = prober.tokenizer.chat_template(with_tools=bool(prober.tools)) or ""
    roles = INSTRUCTING if re.search(r"""["']developer["']""", source) else INSTRUCTING - {"developer"}
    calls = shows(*loop) and shows(*loop, CALL_2, RESULT_2, ANSWER, USER_2)
    before_answer = prober.render(USER, ANSWER).partition(ANSWER.content)[0]
    opener = re.match(f"{re.escape(before_answer)}(.*?){CALLS[0].name}", prober.render(*loop), re.DOTALL)
    reasoned = prober.render(USER, REASONED_CALL, RESULT).partition(RESULT.content)[0]
    keeps_loop = prober.render(USER, REASONED_CALL, RESULT, USER_2).startswith(reasoned)
    system_moves = shows(SYSTEM, USER) and not shows(SYSTEM, USER, ANSWER)
    return Traits(
        form=prober.form,
        first_roles=frozenset(role for role in roles if shows(replace(SYSTEM, role=role), USER)),
        late_roles=frozenset(role for role in roles if _shows_late(prober, Message(role, "probed rule"), calls)),
        system_needs_user_last=system_moves,
        no_user=_needs_no_user(prober),
        assistant_first=shows(ANSWER, USER) and (not calls or shows(CALL, RESULT, ANSWER, USER)),
        two_users=shows(USER, USER_2),
        two_answers=shows(USER, ANSWER, ANSWER_2, USER_2) and shows(USER, ANSWER, ANSWER_2),
        empty_answer=shows(USER, Message("assistant"), USER_2),
        calls=calls,
        parallel_calls=shows(USER, replace(CALL, tool_calls=CALLS), RESULT, RESULT_2),
        result_without_call=shows(USER, RESULT) and shows(USER, ANSWER, RESULT),
        user_after_result=shows(*loop, USER_2),
        user_rewrites_loop=system_moves or not keeps_loop,
        answer_before_call=shows(USER, ANSWER, CALL, RESULT, ANSWER_2, USER_2),
        text_with_reasoning=bool(prober.render(USER, replace(REASONED_CALL, content=WORDED_CALL.content), RESULT)),
        text_in_open_loop=shows(USER, WORDED_CALL, RESULT),
        text_in_answered_loop=shows(USER, WORDED_CALL, RESULT, ANSWER, USER_2),
        text_after_result=shows(USER, CALL_2, RESULT_2, WORDED_CALL, RESULT),
        call_opener=opener[1] if opener else "",
    )


def _needs_no_user(prober: Prober) -> bool:
    """Whether all that is shown with a user's turn is shown without one. Some put the tools into that turn."""
    alone, asked = prober.render(SYSTEM), prober.render(SYSTEM, USER)
    return all(text in alone for text in (SYSTEM.content, TOOLS[0].name) if text in asked)


def _shows_late(prober: Prober, late: Message, calls: bool) -> bool:
    shows = prober.shows
    return (
        shows(SYSTEM, late, USER)
        and shows(SYSTEM, USER, ANSWER, late, USER_2)
        and shows(USER, late, ANSWER, USER_2)
        and (not calls or shows(USER, CALL, RESULT, late))
    )


def _learn_form(prober: Prober) -> Prober:
    """Departs from the usual form only where the template then shows more."""
    if not prober.shows(USER) and (other := prober.using(roles_in_parts=INSTRUCTING | {"user", "assistant"})).shows(
        USER
    ):
        prober = other
    if not prober.render(USER, ANSWER, USER_2) and (other := prober.using(needs_reasoning=True)).shows(USER, ANSWER):
        prober = other
    prober = _learn_parts(prober, {"assistant"}, USER, ANSWER, USER_2)
    prober = _learn_parts(prober, set(INSTRUCTING), SYSTEM, USER)

    options: dict[str, tuple[Any, ...]] = {
        "roles_in_parts": (prober.form.roles_in_parts, prober.form.roles_in_parts | {"tool"}),
        "named_results": (False, True),
        "no_content": ("", None),
        "arguments_as_text": (False, True),
        "ids": ("any", "short"),
    }
    trials = (prober.using(**dict(zip(options, values, strict=True))) for values in product(*options.values()))
    prober = next((trial for trial in trials if trial.shows(USER, CALL, RESULT)), prober)
    # A template that prints the arguments as they come would show an object in Python's syntax.
    as_text = prober.using(arguments_as_text=True)
    if "{'probed': 'probe_one" in prober.render(USER, CALL, RESULT) and as_text.shows(USER, CALL, RESULT):
        prober = as_text

    unlisted = prober.render(USER, replace(CALL, tool_calls=(ToolCall("probed_id", "unlisted", "{}"),)))
    if "probed_id" in unlisted and "unlisted" not in unlisted:
        prober = prober.using(ids="named")
    prober = prober.using(omits_null=prober.using(omits_null=True).shows(USER, replace(CALL, is_null=True), RESULT))

    trials = (prober.using(reasoning_key=key) for key in REASONING_KEYS)
    # A template that prints the content as it comes would show a list of parts in Python's syntax.
    prompts = ((trial, trial.render(USER, REASONED_CALL, RESULT)) for trial in trials)
    found = (
        trial for trial, prompt in prompts if re.search(f"""(?<!thinking['"]: ['"]){REASONED_CALL.reasoning}""", prompt)
    )
    prober = next(found, prober)
    bare = replace(prober, tools=[Tool("probe_one"), Tool("probe_two", "probed tool", {"type": "object"})])
    return prober.using(complete_tools=not bare.shows(USER))


def _learn_parts(prober: Prober, roles: set[Role], *messages: Message) -> Prober:
    """Each role takes a string if the template shows one, else parts if it shows those."""
    others = prober.form.roles_in_parts - roles
    as_string, as_parts = prober.using(roles_in_parts=others), prober.using(roles_in_parts=others | roles)
    return as_parts if not as_string.shows(*messages) and as_parts.shows(*messages) else as_string
