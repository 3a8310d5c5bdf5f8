"""Rewrites a conversation into one that a template shows in full. What the template can show is left as it is.

Each change is made where the trouble is, so that a conversation's next turn finds its prefix in the cache.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise, takewhile, zip_longest

from ledgerserve.frontend.chat.conversation import Message, ToolCall
from ledgerserve.frontend.chat.prober import INSTRUCTING
from ledgerserve.frontend.chat.template_traits import Traits

FILLER = "..."  # A turn that the template demands. Some refuse an empty one.

WriteCalls = Callable[[Sequence[ToolCall]], str]


def fit(messages: Sequence[Message], traits: Traits, write_calls: WriteCalls | None) -> list[Message]:
    """With `write_calls`, calls become the assistant's text and results the user's."""
    if not traits.loose_ids:
        messages = list(_pair_ids(messages))
    fitted = list(_results_after_calls(messages, keep_strays=traits.result_without_call))
    if not traits.no_user and all(message.role != "user" for message in messages):
        fitted.insert(len(_first_instructions(fitted)), Message("user", FILLER))
    if write_calls:
        fitted = list(_spell_calls(fitted, write_calls))
    fitted = _place_instructions(fitted, traits)
    if not traits.empty_answer:
        fitted = [m for m in fitted[:-1] if not _is_answer(m) or m.content] + fitted[-1:]
    fitted = list(_fit_text_beside_calls(fitted, traits))
    if not traits.parallel_calls:
        fitted = list(_one_call_each(fitted))
    return _place_first_instruction(_alternate(fitted, traits), traits)


def instruct(messages: Sequence[Message], text: str) -> list[Message]:
    """Adds to the instructions that the conversation begins with."""
    if messages[0].role not in INSTRUCTING:
        return [Message("system", text), *messages]
    return [replace(messages[0], content=_join(messages[0].content, text)), *messages[1:]]


def render_with_prefaces(messages: Sequence[Message], traits: Traits, render: Callable[[list[Message]], str]) -> str:
    """Puts text before its calls in the prompt itself, where the template has no place for it even as another turn."""
    if not (_needs_prefaces(traits) and any(message.tool_calls and message.content for message in messages)):
        return render(list(messages))
    mark = secrets.token_hex(16)  # Never reaches the prompt, and cannot be part of a request.
    marked = list(messages)
    for index, message in enumerate(messages):
        if message.tool_calls and message.content:
            first, *others = message.tool_calls
            calls = (replace(first, name=f"{mark}{index}_{first.name}"), *others)
            marked[index] = replace(message, content="", tool_calls=calls)
    return re.sub(
        rf"({re.escape(traits.call_opener)})?{mark}(\d+)_",
        lambda found: messages[int(found[2])].content + found[1] if found[1] else "",
        render(marked),
    )


def _needs_prefaces(traits: Traits) -> bool:
    return bool(traits.call_opener) and not traits.text_in_open_loop and not traits.answer_before_call


def _pair_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call an id of its own, and each result the id of its call: failing that, of the next unanswered."""
    used: set[str] = set()
    unanswered: dict[str, str] = {}  # From the id that a call is given to the client's.
    for message in messages:
        if message.role == "assistant":
            unanswered = {}
            for call in message.tool_calls:
                id = call.id
                while not id or id in used:
                    id = f"{id or 'call'}_{len(used)}"
                used.add(id)
                unanswered[id] = call.id
            calls = tuple(replace(call, id=id) for call, id in zip(message.tool_calls, unanswered, strict=True))
            message = replace(message, tool_calls=calls)
        elif message.role == "tool" and unanswered:
            matching = (id for id, given in unanswered.items() if given == message.tool_call_id)
            message = replace(message, tool_call_id=next(chain(matching, unanswered)))
            del unanswered[message.tool_call_id]
        yield message


def _results_after_calls(messages: Sequence[Message], *, keep_strays: bool) -> Iterator[Message]:
    """Templates look for results right after the calls, so a turn that came between them waits."""
    waiting: list[Message] = []
    has_called = False
    for message in messages:
        if message.role == "assistant":
            yield from (*waiting, message)
            waiting, has_called = [], bool(message.tool_calls)
        elif message.role != "tool":
            waiting.append(message)
        elif has_called:
            yield message
        else:
            waiting.append(message if keep_strays else _spell_result(message))
    yield from waiting


def _spell_calls(messages: Sequence[Message], write_calls: WriteCalls) -> Iterator[Message]:
    for is_users, group in groupby(messages, lambda message: message.role in ("user", "tool")):
        run = list(group)
        if is_users and any(message.role == "tool" for message in run):
            yield Message("user", "\n".join((_spell_result(m) if m.role == "tool" else m).content for m in run))
            continue
        for message in run:
            if message.tool_calls:
                message = replace(message, content=f"{message.content}\n{write_calls(message.tool_calls)}".lstrip())
            yield replace(message, tool_calls=())


def _spell_result(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.content}\n</tool_response>")


def _place_instructions(messages: list[Message], traits: Traits) -> list[Message]:
    """Leaves one instruction at the start, and others only if the template shows them in their place."""
    first = _first_instructions(messages)
    later = messages[len(first) :]
    if first and first[0].role not in traits.first_roles:
        first[0] = replace(first[0], role="system")
    first[1:], later = ([_as_known(message, traits) for message in part] for part in (first[1:], later))
    placed = first if all(message.role in traits.late_roles for message in first[1:]) else [_merge(first)]
    for is_unshown, group in groupby(later, lambda message: message.role in INSTRUCTING - traits.late_roles):
        run = list(group)
        if not is_unshown:
            placed += run
        elif placed[-1].role == "user" or (placed[-1].role == "tool" and traits.user_rewrites_loop):
            placed[-1] = _merge([placed[-1], *run])
        else:
            placed.append(Message("user", _merge(run).content))
    return placed


def _first_instructions(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role in INSTRUCTING, messages))


def _as_known(message: Message, traits: Traits) -> Message:
    is_unknown = message.role == "developer" and message.role not in traits.late_roles
    return replace(message, role="system") if is_unknown else message


def _place_first_instruction(messages: list[Message], traits: Traits) -> list[Message]:
    first, *rest = messages
    users = [index for index, message in enumerate(rest) if message.role == "user"]
    if first.role not in INSTRUCTING:
        return messages
    if first.role not in traits.first_roles:
        if users[:1] != [0]:
            return [Message("user", first.content), *rest]
        at = 0
    elif traits.system_needs_user_last and users and rest[-1].role != "user":
        at = users[-1]  # Where the template put it while that turn was the last.
    else:
        return messages
    rest[at] = replace(rest[at], content=_join(first.content, rest[at].content))
    return rest


def _fit_text_beside_calls(messages: list[Message], traits: Traits) -> Iterator[Message]:
    last_answer = max((index for index, message in enumerate(messages) if _is_answer(message)), default=-1)
    first_call = next((index for index, message in enumerate(messages) if message.tool_calls), 0)
    for index, message in enumerate(messages):
        if message.tool_calls and message.content:
            is_shown = traits.text_in_answered_loop if index < last_answer else traits.text_in_open_loop
            if index and messages[index - 1].role == "tool":
                is_shown &= traits.text_after_result
            if index > first_call:
                is_shown &= traits.text_in_later_loop
            if not is_shown and not _needs_prefaces(traits):
                yield Message("assistant", message.content)
                message = replace(message, content="")
            elif not traits.text_with_reasoning:
                message = replace(message, content=_join(message.reasoning, message.content), reasoning="")
        yield message


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call goes just before its result, since such templates name a result after the last call."""
    starts = [index for index, message in enumerate(messages) if message.role != "tool" or not index]
    for start, end in pairwise([*starts, len(messages)]):
        message, *results = messages[start:end]
        if len(message.tool_calls) < 2:
            yield from messages[start:end]
            continue
        rank = {result.tool_call_id: at for at, result in enumerate(results)}
        calls = sorted(message.tool_calls, key=lambda call: rank.get(call.id, len(results)))
        turns = [replace(message, tool_calls=(calls[0],)), *(Message("assistant", tool_calls=(c,)) for c in calls[1:])]
        yield from filter(None, chain.from_iterable(zip_longest(turns, results)))


def _alternate(messages: list[Message], traits: Traits) -> list[Message]:
    """Joins neighbours, and adds the turns without which the template would refuse."""
    joined: list[Message] = []
    for (role, has_calls), group in groupby(messages, lambda message: (message.role, bool(message.tool_calls))):
        must_join = (role == "user" and not traits.two_users) or (role == "assistant" and not traits.two_answers)
        run = list(group)
        joined += [_merge(run)] if must_join and not has_calls else run

    turns: list[Message] = []
    last: Message | None = None  # Of the turns that are not instructions.
    for message in joined:
        if message.role in ("assistant", "tool") and last is None and not traits.assistant_first:
            turns.append(Message("user", FILLER))
        elif last and message.role == "user" and (last.role == "tool" or last.tool_calls):
            turns += [] if traits.user_after_result else [Message("assistant", FILLER)]
        elif last and _is_answer(last) and message.tool_calls and not traits.answer_before_call:
            shows_text = (traits.text_in_answered_loop and traits.text_after_result) or _needs_prefaces(traits)
            if turns[-1] is last and shows_text:
                message = replace(_merge([turns.pop(), message]), tool_calls=message.tool_calls)
            else:
                turns.append(Message("user", FILLER))
        turns.append(message)
        last = last if message.role in INSTRUCTING else message
    return turns


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.tool_calls


def _merge(messages: Sequence[Message]) -> Message:
    content, reasoning = _join(*(m.content for m in messages)), _join(*(m.reasoning for m in messages))
    return replace(messages[0], content=content, reasoning=reasoning)


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
