"""The parsers, on texts as each family's models write them, cut in every way."""

import json
import random
from dataclasses import replace

import pytest

from ledgerserve.frontend.chat.conversation import Conversation, Message, Tool
from ledgerserve.frontend.grammar.builder import OutputFormat
from ledgerserve.frontend.parsing.json_formats import Hermes, Llama3, Mistral
from ledgerserve.frontend.parsing.parser import ReplyParser, ReplyStructure
from ledgerserve.frontend.parsing.qwen3_coder import Qwen3Coder
from ledgerserve.frontend.parsing.reply import Arguments, CallStart, Content, Reasoning, append

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "tags": {"type": ["array", "null"]}}
TOOLS = [Tool("weather", parameters={"type": "object", "properties": PROPERTIES}), Tool("now")]
HERMES, CODER, LLAMA, MISTRAL = Hermes(), Qwen3Coder(), Llama3(), Mistral(listed=False)
FORMATS = {"hermes": HERMES, "coder": CODER, "llama": LLAMA, "mistral": MISTRAL, "listed": Mistral(listed=True)}
OSLO, NOW = ("weather", {"city": "Oslo"}), ("now", {})
AWKWARD = ("weather", {"city": 'a "}" \\ </tool_call> [TOOL_CALLS] 東京 🌧\n\n b', "days": 2, "tags": [{"a": []}]})
HERMES_OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def structure_of(call_format, thinking="never", **asked):
    return ReplyStructure(
        Conversation(messages=[Message("user", "Hi")], **{"tools": TOOLS, **asked}), call_format, thinking
    )


def feed(structure, chunks):
    parser, pieces = ReplyParser(structure), []
    for at, chunk in enumerate(chunks, 1):
        for piece in parser.feed(chunk, last=at == len(chunks)):
            append(pieces, replace(piece, id="") if isinstance(piece, CallStart) else piece)
    return pieces, parser.made_calls


def parse(structure, text):
    """The pieces, once it is known that no cut changes them."""
    whole = feed(structure, [text])
    for chunks in [[*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert feed(structure, chunks) == whole, chunks
    return whole


def joined(pieces, kind):
    return "".join(piece.text for piece in pieces if isinstance(piece, kind))


def calls_in(pieces):
    names = [piece.name for piece in pieces if isinstance(piece, CallStart)]
    return list(zip(names, (json.loads(p.text) for p in pieces if isinstance(p, Arguments)), strict=True))


@pytest.mark.parametrize(
    ("call_format", "text", "content", "calls"),
    [
        (HERMES, f"Let me look.\n\n{HERMES_OSLO}\n{HERMES_OSLO}\n", "Let me look.", [OSLO, OSLO]),
        (HERMES, f"Before.\n{HERMES_OSLO}\nAfter.", "Before.\nAfter.", [OSLO]),
        (HERMES, '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>', "", [OSLO]),
        (HERMES, r'<tool_call>{"name": "weather", "arguments": "{\"city\": \"Oslo\"}"}</tool_call>', "", [OSLO]),
        (HERMES, '<tool_call>{"name": "now"}', "", [NOW]),
        (LLAMA, '{"name": "weather", "parameters": {"city": "Oslo"}}', "", [OSLO]),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', "", [NOW]),
        (MISTRAL, '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a1b2c3d4e"}]', "", [NOW]),
        (MISTRAL, 'Sure.[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}', "Sure.", [OSLO]),
        (
            CODER,
            "<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n12\n</parameter>\n"
            "<parameter=tags>\nNone\n</parameter>\n</function>\n</tool_call>",
            "",
            [("weather", {"city": "12", "days": 12, "tags": None})],
        ),
    ],
)
def test_calls_are_read_as_models_write_them(call_format, text, content, calls):
    pieces, made_calls = parse(structure_of(call_format), text)
    assert (joined(pieces, Content), calls_in(pieces), made_calls) == (content, calls, True)


@pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)
def test_markers_and_brackets_inside_a_string_stay_in_the_string(call_format):
    pieces, made_calls = parse(structure_of(call_format), call_format.write([AWKWARD, NOW]))
    assert (joined(pieces, Content), calls_in(pieces), made_calls) == ("", [AWKWARD, NOW], True)


@pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)
def test_only_the_first_call_is_kept_when_parallel_calls_are_off(call_format):
    pieces, made_calls = parse(structure_of(call_format, parallel_tool_calls=False), call_format.write([OSLO, NOW]))
    assert (joined(pieces, Content), calls_in(pieces), made_calls) == ("", [OSLO], True)


@pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)
def test_arguments_stream_before_the_call_ends_and_a_cut_call_is_not_whole(call_format):
    text = call_format.write([OSLO])
    parser = ReplyParser(structure_of(call_format))
    start, arguments = parser.feed(text[: text.index("lo")])
    assert (start.index, start.name, arguments) == (0, "weather", Arguments(0, '{"city": "Os'))
    assert parser.feed("", last=True) == []
    assert not parser.made_calls


def test_a_call_whose_arguments_are_not_json_is_not_whole():
    pieces, made_calls = parse(structure_of(HERMES), HERMES_OSLO.replace('"Oslo"', "Oslo"))
    assert (joined(pieces, Arguments), made_calls) == ('{"city": Oslo}', False)


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        (HERMES, "1 < 2, and <tool_cal"),
        (HERMES, "Write <tool_call> before a call.\n\n"),
        (HERMES, HERMES_OSLO.replace("weather", "unknown")),
        (LLAMA, '{"name": "now", "age": 3}'),
        (LLAMA, '  {"answer": 42}'),
        (MISTRAL, "[TOOL_CALLS]unknown[ARGS]{}"),
        (CODER, "<tool_call>\n<function=unknown>\n</function>\n</tool_call>"),
    ],
)
def test_what_is_not_a_call_to_a_given_tool_is_content_to_the_letter(call_format, text):
    assert parse(structure_of(call_format), text) == ([Content(text)], False)


@pytest.mark.parametrize("asked", [{"tools": []}, {"tool_choice": "none"}])
def test_no_call_is_read_where_none_may_be_made(asked):
    assert parse(structure_of(HERMES, **asked), HERMES_OSLO) == ([Content(HERMES_OSLO)], False)


def test_a_marker_inside_a_structured_answer_is_no_call():
    text = json.dumps({"quote": "<function=now></function>"})
    assert parse(structure_of(CODER, format=OutputFormat.json_object("format")), text) == ([Content(text)], False)


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("optional", "<think>\nHm.\n\nYes.\n</think>\n\n  Hi", [Reasoning("Hm.\n\nYes."), Content("  Hi")]),
        ("optional", "<think>\n\n</think>\n\nHi", [Content("Hi")]),
        ("optional", "<think>Cut off </thi", [Reasoning("Cut off </thi")]),
        ("optional", "The tag <think> is text here.", [Content("The tag <think> is text here.")]),
        ("open", "Hm.</think>Hi </think>", [Reasoning("Hm."), Content("Hi </think>")]),
        ("open", f"Maybe {HERMES_OSLO}</think>No.", [Reasoning(f"Maybe {HERMES_OSLO}"), Content("No.")]),
        ("never", "<think>Hm.</think>Hi", [Content("<think>Hm.</think>Hi")]),
    ],
)
def test_reasoning_is_split_from_the_answer(thinking, text, expected):
    assert parse(structure_of(HERMES, thinking), text) == (expected, False)


def test_reasoning_can_stay_in_the_content_while_calls_are_read():
    pieces, _ = parse(
        structure_of(HERMES, "optional", separate_reasoning=False), f"<think>\nHm.\n</think>\n\n{HERMES_OSLO}"
    )
    assert (joined(pieces, Content), calls_in(pieces)) == ("<think>\nHm.\n</think>", [OSLO])


@pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)
def test_garbled_replies_parse_the_same_however_they_are_cut(call_format):
    rng = random.Random(0)
    noise = [*call_format.markers, *call_format.openers, *'{}[]"\\<>,;: \n', "<think>", "</think>", "</parameter>", ""]
    for _ in range(150):
        text = rng.choice(["", "Hm. ", "<think>a</think>\n"]) + call_format.write(
            rng.choices([OSLO, NOW, AWKWARD], k=2)
        )
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(noise) + text[at + rng.choice([0, 1, 5, 1000]) :]
        structure = structure_of(call_format, rng.choice(["never", "optional"]), parallel_tool_calls=rng.random() < 0.7)
        at = rng.randrange(len(text) + 1)
        pieces, made_calls = whole = feed(structure, [text])
        assert feed(structure, [*text, ""]) == feed(structure, [text[:at], text[at:]]) == whole, text
        assert all(piece.text for piece in pieces if not isinstance(piece, CallStart)), text
        assert not made_calls or calls_in(pieces), text
