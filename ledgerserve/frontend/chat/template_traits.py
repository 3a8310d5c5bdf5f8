"""Learns which conversations a chat template can show, by rendering small ones and looking for their texts."""

import re
from dataclasses import dataclass, field, replace

from ledgerserve.frontend.chat.conversation import Message, Role
from ledgerserve.frontend.chat.prober import (
    ANSWER,
    ANSWER_2,
    CALL,
    CALL_2,
    CALLS,
    INSTRUCTING,
    REASONED_CALL,
    RESULT,
    RESULT_2,
    SYSTEM,
    TOOLS,
    USER,
    USER_2,
    WORDED_CALL,
    Prober,
)
from ledgerserve.frontend.chat.template_input import InputForm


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
    loose_ids: bool = True  # Ids may be missing or used again, and a result's may match no call's.
    result_without_call: bool = True
    user_after_result: bool = True
    user_rewrites_loop: bool = False  # A user turn changes how the tool loop before it is written.
    answer_before_call: bool = True
    text_with_reasoning: bool = True  # In a message with calls, as are the next four.
    text_in_open_loop: bool = True
    text_in_answered_loop: bool = True
    text_after_result: bool = True
    text_in_later_loop: bool = True
    call_opener: str = ""  # From where an answer would begin to the first call's name.


def learn_traits(prober: Prober) -> Traits:
    """`prober` has learnt its form."""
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
        loose_ids=not calls or _takes_loose_ids(prober),
        result_without_call=shows(USER, RESULT) and shows(USER, ANSWER, RESULT, ANSWER_2, USER_2),
        user_after_result=shows(*loop, USER_2),
        user_rewrites_loop=system_moves or not keeps_loop,
        answer_before_call=shows(USER, ANSWER, CALL, RESULT, ANSWER_2, USER_2),
        text_with_reasoning=bool(prober.render(USER, replace(REASONED_CALL, content=WORDED_CALL.content), RESULT)),
        text_in_open_loop=shows(USER, WORDED_CALL, RESULT),
        text_in_answered_loop=shows(USER, WORDED_CALL, RESULT, ANSWER, USER_2),
        text_after_result=shows(USER, CALL_2, RESULT_2, WORDED_CALL, RESULT),
        text_in_later_loop=not shows(USER, WORDED_CALL, RESULT)
        or shows(USER, CALL_2, RESULT_2, ANSWER, USER_2, WORDED_CALL, RESULT),
        call_opener=opener[1] if opener else "",
    )


def _needs_no_user(prober: Prober) -> bool:
    """Whether all that is shown with a user's turn is shown without one. Some put the tools into that turn."""
    alone, asked = prober.render(SYSTEM), prober.render(SYSTEM, USER)
    return all(text in alone for text in (SYSTEM.content, TOOLS[0].name) if text in asked)


def _takes_loose_ids(prober: Prober) -> bool:
    def shows(call_id: str, result_id: str) -> bool:
        calls = tuple(replace(call, id=call_id) for call in CALLS)
        first, second = (replace(result, tool_call_id=result_id) for result in (RESULT, RESULT_2))
        return prober.shows(
            USER, replace(CALL, tool_calls=calls), first, second, replace(CALL, tool_calls=calls[:1]), first
        )

    return shows("", "") and shows(CALLS[0].id, CALLS[0].id) and shows(CALLS[0].id, CALLS[1].id)


def _shows_late(prober: Prober, late: Message, calls: bool) -> bool:
    shows = prober.shows
    return (
        shows(SYSTEM, late, USER)
        and shows(SYSTEM, USER, ANSWER, late, USER_2)
        and shows(USER, late, ANSWER, USER_2)
        and (not calls or shows(USER, CALL, RESULT, late))
    )
