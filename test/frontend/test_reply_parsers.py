"""The parsers, on texts as each family's models write them, cut in every way."""

import cProfile
import json
import random

import pytest
from support.replies import calls_in, feed, joined, read

from ledgerserve.frontend.chat.conversation import Conversation, Message, Tool
from ledgerserve.frontend.grammar.builder import OutputFormat
from ledgerserve.frontend.parsing.known import CALL_FORMATS, REASONING_FORMATS, THINK
from ledgerserve.frontend.parsing.parser import ReplyParser, ReplyStructure
from ledgerserve.frontend.parsing.pattern import markers
from ledgerserve.frontend.parsing.reply import Arguments, CallStart, Content, Reasoning

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "tags": {"type": ["array", "null"]}}
TOOLS = [Tool("weather", parameters={"type": "object", "properties": PROPERTIES}), Tool("now")]
FORMATS = {one.name: one for one in reversed(CALL_FORMATS)}
FORMATS["listed"] = [one for one in CALL_FORMATS if one.name == "mistral"][-1]
HERMES, CODER, LLAMA, MISTRAL = (FORMATS[name] for name in ("hermes", "qwen3_coder", "llama3", "mistral"))
GLM, GEMMA, PYTHON, DSML = (FORMATS[name] for name in ("glm47", "gemma4", "pythonic", "deepseekv32"))
SPACED = FORMATS["deepseekv41"]
REASONING = {one.name: one for one in REASONING_FORMATS}
OSLO, NOW = ("weather", {"city": "Oslo"}), ("now", {})
AWKWARD = ("weather", {"city": 'a "}" \\ </tool_call> [TOOL_CALLS] 東京 🌧\n\n b', "days": 2, "tags": [{"a": []}]})
HERMES_OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def structure_of(call_format, thinking="never", reasoning=THINK, **asked):
    conversation = Conversation(messages=[Message("user", "Hi")], **{"tools": TOOLS, **asked})
    return ReplyStructure(conversation, call_format, reasoning, thinking)


def parse(structure, text):
    """The pieces, once it is known that no cut changes them."""
    whole = feed(structure, [text])
    for chunks in [[*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert feed(structure, chunks) == whole, chunks
    return whole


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
    assert read(structure_of(call_format), call_format.write([AWKWARD, NOW])) == ("", "", [AWKWARD, NOW])


@pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)
def test_only_the_first_call_is_kept_when_parallel_calls_are_off(call_format):
    assert read(structure_of(call_format, parallel_tool_calls=False), call_format.write([OSLO, NOW])) == (
        "",
        "",
        [OSLO],
    )


@pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)
def test_arguments_stream_before_the_call_ends_and_a_cut_call_is_not_whole(call_format):
    text = call_format.write([OSLO])
    parser = ReplyParser(structure_of(call_format))
    start, arguments = parser.feed(text[: text.index("Oslo") + 2])
    assert (start.index, start.name, arguments) == (0, "weather", Arguments(0, '{"city": "Os'))
    assert parser.feed("", last=True, cut=True) == []
    assert not parser.made_calls


def test_a_number_does_not_swallow_the_arguments_after_it():
    assert not parse(structure_of(PYTHON), '[weather(days=3city="Oslo")]')[1]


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
    noise = [*markers(call_format.write([OSLO])), *"{}[]()\"'\\<>,;: \n", "<think>", "</think>", ""]
    for _ in range(60):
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


TWO = ("weather", {"city": "Oslo", "days": 2})
CITY, DAYS = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n", "<parameter=days>\n2\n"
HEAD = '<tool_call>{"name": "weather", "arguments": '


@pytest.mark.parametrize(
    ("call_format", "text", "calls"),
    [
        (CODER, f"{CITY}{DAYS}</parameter>\n</function>\n</tool_call>", [TWO]),
        (CODER, f"{CITY}{DAYS}</function>\n</tool_call>", [TWO]),
        (CODER, f"{CITY}</parameter>\n</tool_call>", [OSLO]),
        (CODER, f"{CITY}</parameter>", [OSLO]),
        (CODER, CITY, [OSLO]),
        (CODER, CODER.write([TWO]).replace("</parameter>", ""), [TWO]),
        (GLM, GLM.write([TWO]).replace("</arg_key>", ""), [TWO]),
        (SPACED, SPACED.write([TWO]).replace("2</｜DSML｜ parameter>", "2"), [TWO]),
        (GEMMA, "<|tool_call>call:weather{city:New York,days:2}", [("weather", {"city": "New York", "days": 2})]),
        (HERMES, HEAD + r'{"city": "C:\users\u00e9"}}', [("weather", {"city": "C:\\usersé"})]),
        (CODER, f"{CITY}</function>\n</tool_call>\n{CODER.write([TWO])}", [OSLO, TWO]),
        (CODER, f"{CITY}</parameter>\n{CODER.write([NOW])}", [OSLO, NOW]),
        (CODER, "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>", [OSLO]),
        (CODER, HERMES_OSLO, [OSLO]),
        (GLM, "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo<arg_key>days</arg_key><arg_value>2", [TWO]),
        (GLM, "<tool_call>now", [NOW]),
        (FORMATS["minimax-m2"], "<invoke name=weather><parameter name='city'>Oslo</parameter></invoke>", [OSLO]),
        (FORMATS["kimi_k2"], '<|tool_call_begin|> weather:3 <|tool_call_argument_begin|> {"city": "Oslo"}', [OSLO]),
        (GEMMA, '<|tool_call>call:weather{city: "Oslo", days: 2}', [TWO]),
        (PYTHON, "[weather(city='Oslo', days='2',), now( )]", [TWO, NOW]),
        (HERMES, HEAD + '{"city": "Oslo"</tool_call>', [OSLO]),
        (HERMES, HEAD + '{"city": "Oslo"}}}</tool_call>', [OSLO]),
        (HERMES, HEAD + '{"city": "Oslo",},}</tool_call>', [OSLO]),
        (HERMES, HEAD + '{"city": "a\nb", tags: [True, None]}}', [("weather", {"city": "a\nb", "tags": [True, None]})]),
        (HERMES, "<tool_call>{'name': 'weather', 'arguments': {'city': 'Oslo'}}</tool_call>", [OSLO]),
        (HERMES, '<tool_call>\n```json\n{"name": "now", "parameters": {}}\n```\n</tool_call>', [NOW]),
        (HERMES, '<tool_call>{"name": "now", "arguments": {}}\n' + HERMES_OSLO, [NOW, OSLO]),
    ],
)
def test_a_slip_is_forgiven_where_the_intent_is_clear(call_format, text, calls):
    pieces, made_calls = parse(structure_of(call_format), text)
    assert (joined(pieces, Content), calls_in(pieces), made_calls) == ("", calls, True)


@pytest.mark.parametrize(
    ("call_format", "text"),
    [(CODER, CITY), (CODER, f"{CITY}</parameter>"), (HERMES, HEAD + '{"days": 2'), (PYTHON, "[weather(days=2")],
)
def test_nothing_is_supplied_to_a_call_that_was_cut(call_format, text):
    pieces, made_calls = feed(structure_of(call_format), [text], cut=True)
    assert not made_calls and not joined(pieces, Arguments).endswith("}")


@pytest.mark.parametrize(
    "value", ["a </parameter> b", "<parameter=other>", "</function>\n</tool_call>", " a\n", "a\n\n\n b\n\n", ""]
)
def test_a_bare_string_keeps_what_only_looks_like_its_end(value):
    calls = [("weather", {"city": value, "days": 2})]
    assert read(structure_of(CODER), CODER.write(calls)) == ("", "", calls)


@pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)
def test_a_whole_call_in_reasoning_that_never_closes_is_made(call_format):
    if not call_format.openers:
        pytest.skip("Nothing marks its calls.")
    structure, text = structure_of(call_format, "open"), f"I need it.\n{call_format.write([OSLO])}"
    if call_format.opener or call_format.pairs:
        assert read(structure, text) == ("I need it.", "", [OSLO])
    assert feed(structure, [text], cut=True) == ([Reasoning(text.rstrip())], False)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", "2"]}, '"1"', "1"),
        ({"enum": [1, "a"]}, "1", 1),
        ({"enum": ["None", None]}, "None", "None"),
        ({"const": "true"}, "true", "true"),
        ({"anyOf": [{"const": "7"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]}, "None", None),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "['a', True]", ["a", True]),
        ({"allOf": [{"$ref": "#/$defs/alias"}], "description": "d"}, "[1]", "[1]"),
        ({"$ref": "#/properties/other"}, "1.10", "1.10"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string", "nullable": True}, "5", "5"),
        ({"type": ["string", "boolean"]}, "False", False),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": "string", "maxLength": 9}, '"a"', '"a"'),
        ({"pattern": "^[0-9]+$"}, "12", "12"),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, '"3"', 3),
        ({"type": "STRING"}, "3", "3"),
        ({"type": "str"}, "3", "3"),
        ({"allOf": [{"type": "string"}, {"type": ["string", "integer"]}]}, "3", "3"),
        ({"$ref": "#/%24defs/text"}, "3", "3"),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({}, "{'a': None}", {"a": None}),
    ],
)
def test_the_schema_gives_the_type_however_it_is_written(schema, text, value):
    definitions = {"text": {"type": "string"}, "alias": {"$ref": "#/$defs/text"}, "loop": {"$ref": "#/$defs/loop"}}
    listed = {"properties": {"x": schema, "other": {"type": "string"}}}
    for parameters in (listed | {"$defs": definitions}, listed | {"$defs": definitions, "allOf": [{"required": []}]}):
        structure = structure_of(CODER, tools=[Tool("f", parameters=parameters)])
        ((_, arguments),) = read(structure, CODER.write([("f", {"x": text})]))[2]
        assert json.dumps(arguments) == json.dumps({"x": value})


@pytest.mark.parametrize(
    "parameters",
    [
        {"patternProperties": {"^x": {"type": "string"}}},
        {"if": {"required": ["y"]}, "then": {"properties": {"x": {"type": "string"}}}},
        {"allOf": [{"properties": {"x": {"type": "string"}}}, {"properties": {"x": {"description": "d"}}}]},
    ],
)
def test_an_argument_s_schema_is_found_wherever_it_stands(parameters):
    calls = [("f", {"x": "1"})]
    assert read(structure_of(CODER, tools=[Tool("f", parameters=parameters)]), CODER.write(calls))[2] == calls


def calls_made(structure, text):
    """The calls of functions that parsing takes: a measure of work that no clock or load changes."""
    with cProfile.Profile() as profile:
        feed(structure, [text])
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    ("call_format", "thinking", "start", "repeated"),
    [
        (CODER, "never", CITY, "</function>x"),
        (HERMES, "open", "", HEAD + '{"a": x}}</tool_call>'),
        (FORMATS["gpt-oss"], "open", "", "to=functions.now to be <b> "),
    ],
)
def test_work_grows_in_step_with_a_reply_that_repeats_itself(call_format, thinking, start, repeated):
    structure = structure_of(call_format, thinking)
    short, long = (calls_made(structure, start + repeated * count + "</parameter>") for count in (40, 160))
    assert long < 5 * short


def test_the_model_s_word_for_the_type_decides_where_the_schema_does_not():
    calls = [("now", {"a": "1", "b": 1})]
    assert read(structure_of(DSML), DSML.write(calls))[2] == calls


ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>final<|message|>Hi", ("Hm.", "Hi", [])),
        ("<|channel|>final<|message|>Hi<|return|>", ("", "Hi", [])),
        (f"{ANALYSIS}A.{NEXT}{ANALYSIS}B.{NEXT}<|channel|>final<|message|>Hi", ("A.B.", "Hi", [])),
        (
            f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
            '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>',
            ("Hm.", "Wait.", [OSLO]),
        ),
        ("<|channel|>analysis to=functions.now code<|message|>{}", ("", "", [NOW])),
    ],
)
def test_channels_are_read_as_gpt_oss_writes_them(text, expected):
    assert read(structure_of(FORMATS["gpt-oss"], "optional", REASONING["gpt-oss"]), text) == expected
