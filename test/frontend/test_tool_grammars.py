"""Whatever a tool grammar lets a model write, the parser must read as calls that an independent validator accepts."""

import asyncio
import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from ledgerserve.frontend.chat.conversation import Conversation, Message, NamedTool, Tool
from ledgerserve.frontend.grammar.builder import GrammarBuilder, OutputFormat
from ledgerserve.frontend.parsing.formats import Pairs, ToolCallFormat
from ledgerserve.frontend.parsing.known import CALL_FORMATS, HERMES, THINK
from ledgerserve.frontend.parsing.parser import ReplyParser, ReplyStructure
from ledgerserve.frontend.parsing.reply import Arguments, CallStart, Content, Reasoning
from ledgerserve.frontend.parsing.schemas import branches
from ledgerserve.protocol.errors import RequestError

# One of each way to mark calls and to write arguments.
KINDS = ("hermes", "qwen3_coder", "llama3", "mistral", "glm47", "deepseekv32", "kimi_k2", "gemma4", "pythonic")
FORMATS = [one for one in CALL_FORMATS if one.name in KINDS]
NAMED = {one.name: one for one in CALL_FORMATS}
BYTES = LLTokenizer("byte")
BOOKING = {
    "type": "object",
    "$defs": {
        "seat": {"type": "string", "enum": ["aisle", "12"]},
        "leg": {"type": "object", "properties": {"next": {"$ref": "#/$defs/leg"}}, "additionalProperties": False},
    },
    "properties": {
        "note": {"type": "string"},
        "seat": {"$ref": "#/$defs/seat"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "bags": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 3}, {"type": "null"}]},
        "legs": {"type": "array", "items": {"$ref": "#/$defs/leg"}, "maxItems": 2},
    },
    "required": ["note", "seat", "code"],
}
TOOLS = [Tool("book", parameters=BOOKING, strict=True), Tool("book_now", strict=True)]
SCHEMAS = {"book": BOOKING | {"additionalProperties": False}, "book_now": {"const": {}}}
# A walk byte by byte would never spell these by chance.
PHRASES = ["\n</parameter>\n", "</parameter>", "</think>", "<think>", "<tool_call>", "</tool_call>", '"', "}", "é🌧"]
PHRASES += ["</arg_value>", "</｜DSML｜parameter>", '<|"|>', "'"]

each_format = pytest.mark.parametrize("call_format", FORMATS, ids=lambda call_format: call_format.name)


def compiled(call_format, thinking="never", **asked):
    structure = ReplyStructure(
        Conversation(messages=[Message("user", "Hi")], **{"tools": TOOLS, **asked}), call_format, THINK, thinking
    )
    grammar = GrammarBuilder("tools")
    return structure, LLMatcher(BYTES, asyncio.run(grammar.compile(structure.enforce(grammar))), log_level=0)


def allows(matcher, text):
    matcher, tokens = matcher.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def walk(matcher, rng):
    """A random text of the grammar."""
    matcher, text = matcher.deep_copy(), []
    while not matcher.is_accepting() or (rng.random() < 0.6 and not matcher.is_stopped()):
        step = list(rng.choice(PHRASES).encode())
        if rng.random() < 0.3 or matcher.validate_tokens(step) < len(step):
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=255, bitorder="little")
            if not bits.any():
                break
            step = [int(rng.choice(bits.nonzero()[0]))]
        assert matcher.consume_tokens(step), matcher.get_error()
        text += step
    assert matcher.is_accepting(), bytes(text)
    return bytes(text).decode()


def valid_calls(structure, text):
    parser = ReplyParser(structure)
    pieces = parser.feed(text, last=True)
    names = [piece.name for piece in pieces if isinstance(piece, CallStart)]
    for name, arguments in zip(names, (piece for piece in pieces if isinstance(piece, Arguments)), strict=True):
        jsonschema.validate(json.loads(arguments.text), SCHEMAS[name])
    assert parser.made_calls == bool(names), text
    return names, "".join(piece.text for piece in pieces if isinstance(piece, Content))


@each_format
@pytest.mark.parametrize("thinking", ["never", "optional", "open"])
def test_a_required_call_is_always_made_and_valid(call_format, thinking):
    structure, matcher = compiled(call_format, thinking, tool_choice="required")
    rng, seen = random.Random(0), set()
    for _ in range(12):
        names, content = valid_calls(structure, text := walk(matcher, rng))
        assert names and not content, text
        seen.update(names)
    assert seen == {"book", "book_now"}


def test_nested_tags_are_enforced_to_any_depth_of_the_schema():
    pairs = Pairs("<$key>", "</$key>", list_key="li")
    nested = ToolCallFormat(head="[RUN]$name[WITH]", pairs=pairs, tail="[/RUN]")
    structure, matcher = compiled(nested, tool_choice=NamedTool("book"))
    given, rng = {"note": "", "seat": "12", "code": "01"}, random.Random(0)
    assert allows(matcher, nested.write([("book", given | {"legs": [{"next": {"next": {}}}, {}]})]))
    assert not allows(matcher, nested.write([("book", given | {"legs": [{}] * 3})]))
    assert all(valid_calls(structure, walk(matcher, rng)) == (["book"], "") for _ in range(40))


@each_format
def test_a_named_tool_is_called_exactly_once(call_format):
    structure, matcher = compiled(call_format, tool_choice=NamedTool("book"))
    rng = random.Random(0)
    assert all(valid_calls(structure, walk(matcher, rng)) == (["book"], "") for _ in range(6))


@each_format
def test_strict_tools_leave_the_model_free_to_answer_but_not_to_call_badly(call_format):
    structure, matcher = compiled(call_format, "optional")
    call = call_format.write([("book_now", {})])
    for text in ("Just 1 < 2 [words].", call, f"<think>\nHm.\n</think>\n\n{call}", "<think>Hm.</think>No."):
        assert allows(matcher, text), text
    marked = next(one for one in (call_format, *call_format.spellings) if one.opener)
    assert allows(matcher, f"One moment.\n{marked.write([('book_now', {})])}")
    for bad in (("book", {}), ("book_now", {"extra": 1}), ("unknown", {})):
        assert not allows(matcher, call_format.write([bad])), bad
    rng = random.Random(0)
    for _ in range(20):
        valid_calls(structure, walk(matcher, rng))


@each_format
def test_with_a_format_too_the_reply_is_either_calls_or_that_format(call_format):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    schema |= {"additionalProperties": False}
    structure, matcher = compiled(call_format, format=OutputFormat("json_schema", schema, "response_format"))
    rng, outcomes = random.Random(0), set()
    for _ in range(20):
        names, content = valid_calls(structure, walk(matcher, rng))
        assert bool(names) != bool(content)
        if content:
            jsonschema.validate(json.loads(content), schema)
        outcomes.add(bool(names))
    assert outcomes == {True, False}


def test_a_format_binds_the_answer_and_not_the_reasoning():
    structure, matcher = compiled(HERMES, "open", tools=[], format=OutputFormat("regex", "yes|no", "regex"))
    assert allows(matcher, text := "Let me see.\n</think>\n\nyes")
    assert not allows(matcher, "Let me see.\n</think>\n\nmaybe")
    assert ReplyParser(structure).feed(text, last=True) == [Reasoning("Let me see."), Content("yes")]


@each_format
def test_the_tool_that_cannot_be_enforced_is_named(call_format):
    schema = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(RequestError, match="uniqueItems") as refusal:
        compiled(call_format, tools=[*TOOLS, Tool("pick", parameters=schema, strict=True, param="tools[2]")])
    assert refusal.value.param == "tools[2]"


@each_format
def test_a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced(call_format):
    ids = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    properties = {"ids": ids, "word": {"type": "string", "pattern": "^(?!x)"}}
    tools = [Tool("pick", parameters={"type": "object", "properties": properties})]
    _, matcher = compiled(call_format, tools=tools, tool_choice="required")
    assert allows(matcher, call_format.write([("pick", {"ids": [1, 1]})]))
    assert not allows(matcher, call_format.write([("pick", {"ids": ["a"]})]))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "uuid4"}, "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d", "9b1deb4d-3b7d-1bad-9bdd-2b0d7b3dcb6d"),
        ({"format": "date-time"}, "2024-02-29T10:00:00Z", "2023-02-29T10:00:00Z"),
        ({"format": "ipv6"}, "::1", "1"),
        ({"pattern": "^(?=.*[0-9])[a-z0-9]+$"}, "a1", "ab"),
    ],
)
def test_a_bare_string_is_held_to_the_formats_and_patterns_that_json_is(schema, good, bad):
    coder, parameters = NAMED["qwen3_coder"], {"properties": {"x": schema | {"type": "string"}}}
    _, matcher = compiled(coder, tools=[Tool("set", parameters=parameters, strict=True)], tool_choice="required")
    assert [allows(matcher, coder.write([("set", {"x": text})])) for text in (good, bad)] == [True, False]


def test_an_object_s_own_keys_may_be_any_words():
    gemma, tools = NAMED["gemma4"], [Tool("set", parameters={"properties": {"x": {"type": "object"}}})]
    assert allows(compiled(gemma, tools=tools, tool_choice="required")[1], gemma.write([("set", {"x": {"å b": 1}})]))


def test_a_schema_that_makes_a_huge_grammar_is_refused_before_it_is_written_out():
    properties = {f"field{number}": {"items": {"$ref": "#"}} for number in range(10_000)}
    with pytest.raises(RequestError, match="Make it smaller"):
        compiled(NAMED["qwen3_coder"], tools=[Tool("fill", parameters={"properties": properties}, strict=True)])


SPELLED = {
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string", "minLength": 6}, {"type": "null"}]},
    "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
    "day": {"type": "string", "format": "date"},
    "pick": {"enum": ["1", 2]},
    "rows": {"type": "array", "items": {"type": "object", "properties": {"on": {"type": "boolean"}}}, "maxItems": 2},
}


@pytest.mark.parametrize("name", ["qwen3_coder", "deepseekv32", "gemma4", "pythonic", "minicpm5"])
def test_values_are_enforced_in_the_model_s_own_spelling(name):
    call_format, tools = NAMED[name], [Tool("set", parameters={"type": "object", "properties": SPELLED})]
    structure, matcher = compiled(call_format, tools=tools, tool_choice="required")
    good = {"flag": True, "maybe": None, "code": "NO", "day": "2024-02-29", "pick": "1", "rows": [{"on": False}]}
    for arguments in (good, {"maybe": "longer text", "pick": 2}):
        assert allows(matcher, text := call_format.write([("set", arguments)])), text
        assert json.loads(ReplyParser(structure).feed(text, last=True)[1].text) == arguments
    for one, other in (("true", "True"), ("null", "None")):
        assert allows(
            matcher, call_format.write([("set", {"flag": True, "maybe": None})]).replace(f"\n{one}", f"\n{other}")
        )
    bad = {"flag": 1, "maybe": "short", "code": "NOR", "day": "2024-13-01", "pick": 3, "rows": [{"on": 1}]}
    for key, value in [*bad.items(), ("rows", [{}] * 3)]:
        assert not allows(matcher, call_format.write([("set", {key: value})])), key


def test_what_cannot_be_enforced_argument_by_argument_is_refused_only_for_a_strict_tool():
    properties = {"a": {"type": ["string", "array"], "items": {"type": "integer"}, "markdownDescription": "A."}}
    schema, coder = (
        {"properties": properties, "required": ["b"], "propertyNames": {"maxLength": 3}},
        NAMED["qwen3_coder"],
    )
    _, matcher = compiled(coder, tools=[Tool("set", parameters=schema)], tool_choice="required")
    assert allows(matcher, coder.write([("set", {"a": "bare", "b": 1})]))
    assert not allows(matcher, coder.write([("set", {"a": ["text"], "b": 1})]))
    with pytest.raises(RequestError, match="propertyNames"):
        compiled(coder, tools=[Tool("set", parameters=schema, strict=True)])


def test_a_list_of_types_with_null_or_an_empty_name_still_gives_one_type_for_each_branch():
    assert branches({}, {"type": ["integer", None, ""]}) == [{"type": "integer"}, {"type": "null"}, {"type": ""}]
    tool = Tool("f", parameters={"properties": {"a": {"type": ["integer", None]}}})
    compiled(NAMED["deepseekv32"], tools=[tool], tool_choice="required")
