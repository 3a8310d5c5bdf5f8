"""Chooses a model's formats from the two parser flags, its chat template, its response template and its vocabulary."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ledgerserve.config.settings import Config
from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.chat.prober import Prober
from ledgerserve.frontend.parsing import known
from ledgerserve.frontend.parsing.call_reader import read_calls
from ledgerserve.frontend.parsing.derivation import KEYS, NAMES, Derivation
from ledgerserve.frontend.parsing.formats import ReasoningFormat, ToolCallFormat
from ledgerserve.frontend.parsing.pattern import markers, opening, squeeze
from ledgerserve.frontend.parsing.reply import Arguments, ReplyBuilder
from ledgerserve.frontend.parsing.response_template import ResponseTemplate
from ledgerserve.frontend.parsing.scanner import Scanner, load

logger = logging.getLogger(__name__)

_SAMPLE = {KEYS[0]: "some text", KEYS[1]: 7}


@dataclass(frozen=True)
class Formats:
    calls: ToolCallFormat
    reasoning: ReasoningFormat
    response_template: ResponseTemplate | None
    shows_tools: bool  # Whether the chat template has a tool prompt of its own.


def detect_formats(config: Config, prober: Prober, added_tokens: Collection[str]) -> Formats:
    derivation, tokenizer = Derivation(prober), prober.tokenizer
    shipped = ResponseTemplate(tokenizer.response_template) if tokenizer.response_template else None
    derived = derivation.call_format()
    calls = _named(derived) if derived and _reads(derived, derived) else None
    if calls and not derivation.shows_tools and calls.name != known.HERMES.name:
        calls = replace(calls, variants=(*calls.variants, known.HERMES))  # What models write when in doubt.
    if shipped and (not calls or config.tool_call_parser == "response_template"):
        calls = shipped.call_format or calls
    if not calls and derivation.shows_tools:
        calls = _mentioned([derivation.prompt, derivation.source, added_tokens])
    reasoning = derivation.reasoning
    if shipped and shipped.reasoning and (not reasoning.end or config.reasoning_parser == "response_template"):
        reasoning = shipped.reasoning
    if not shipped and "response_template" in (config.tool_call_parser, config.reasoning_parser):
        logger.warning("The tokenizer ships no response template, so the formats come from the chat template.")
    if not calls and not shipped and derivation.shows_tools and config.tool_call_parser == "auto":
        logger.warning(
            "The chat template shows tools, but not how to call them. Calls are read as `hermes`; "
            "name another format with --tool-call-parser."
        )
    return Formats(
        _choose_calls(config.tool_call_parser, calls, added_tokens),
        _choose_reasoning(config.reasoning_parser, reasoning),
        shipped,
        derivation.shows_tools,
    )


def _choose_calls(flag: str, found: ToolCallFormat | None, added_tokens: Collection[str]) -> ToolCallFormat:
    name = known.CALL_ALIASES.get(flag, flag)
    if not (named := [one for one in known.CALL_FORMATS if one.name == name]):
        if not found and flag in known.DERIVED_CALLS:
            logger.warning("--tool-call-parser %s needs a chat template that writes calls. Using `hermes`.", flag)
        return found or known.HERMES
    # The template knows best how its own model spells the format.
    if found and any(_reads(one, found) for one in named):
        return replace(found, name=name)
    return next((one for one in named if set(markers(one.begin + one.head)) <= set(added_tokens)), named[-1])


def _choose_reasoning(flag: str, found: ReasoningFormat) -> ReasoningFormat:
    if flag == "none":
        return ReasoningFormat(flag)
    is_think = flag in (*known.OPEN_THINK, *known.OTHER_THINK)
    named = known.THINK if is_think else next((one for one in known.REASONING_FORMATS if one.name == flag), None)
    if not named and not found.end and flag in known.DERIVED_REASONING:
        logger.warning("--reasoning-parser %s needs a chat template that shows reasoning. Using `<think>`.", flag)
        named = known.THINK
    if not named:
        return found
    return replace(found if found.start == named.start else named, name=flag, starts_open=flag in known.OPEN_THINK)


def _named(derived: ToolCallFormat) -> ToolCallFormat:
    """With the name of the known format that it is, and what that knows of how models really write it."""
    same = [one for one in known.CALL_FORMATS if _reads(one, derived)]
    same = same or [
        one for one in known.CALL_FORMATS if any(_reads(v, derived) for v in one.variants if v.name == one.name)
    ]
    if not same:
        # Where a call begins with its name, only the separator marks one that follows text.
        after_text = not derived.opener and opening(derived.separator) and derived.head.startswith("$name")
        return (
            replace(derived, variants=(*derived.variants, replace(derived, begin=derived.separator)))
            if after_text
            else derived
        )
    sample = derived.write([(NAMES[0], _SAMPLE)]).strip()
    alike = [one for one in same if one.write([(NAMES[0], _SAMPLE)]).strip() == sample]
    one = (alike or same)[0]
    # Whitespace alone makes another spelling only around JSON: two notations for values would compete in the lexer.
    differs = squeeze(one.head + one.tail + one.end) != squeeze(derived.head + derived.tail + derived.end)
    differs |= not alike and not derived.pairs
    return replace(
        derived,
        name=one.name,
        separator=one.separator if derived.one_call_per_message else derived.separator,
        has_short_ids=one.has_short_ids or derived.has_short_ids,
        spellings=(one, *one.spellings) if differs else one.spellings,
        variants=one.variants,
    )


def _mentioned(places: Sequence[Collection[str]]) -> ToolCallFormat | None:
    """For a template that writes no calls: the format whose markers are in the first of `places` to have any."""
    for place in places:
        candidates = [(markers(one.write([("f", {"a": 1})])), one) for one in known.CALL_FORMATS]
        if fitting := [(len(found), one) for found, one in candidates if found and all(m in place for m in found)]:
            return max(fitting, key=lambda pair: pair[0])[1]
    return None


def _reads(reader: ToolCallFormat, writer: ToolCallFormat) -> bool:
    """Whether `reader` itself reads all of what `writer` writes."""
    scanner, reply = Scanner(), ReplyBuilder(one_call=False)
    count = 1 if writer.one_call_per_message else 2
    scanner.text, scanner.ended = writer.write([(name, _SAMPLE) for name in NAMES[:count]]).strip(), True
    tools = {name: Tool(name) for name in NAMES}
    next(read_calls(replace(reader, spellings=(), variants=()), scanner, tools, reply), None)
    read = [load(piece.text) for piece in reply.drain() if isinstance(piece, Arguments)]
    return read == [_SAMPLE] * count and scanner.at == len(scanner.text) and reader.opener == writer.opener
