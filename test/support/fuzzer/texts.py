"""Targets for the front end's parsers. Each gives whether its input was accepted."""

import json
from dataclasses import replace

from support.dialects import strict_json
from support.fuzzer import mutations
from support.replies import AWKWARD, CALLS, TOOLS, feed

from ledgerserve.frontend.chat.conversation import Conversation, Message, Tool
from ledgerserve.frontend.grammar.builder import GrammarBuilder, OutputFormat
from ledgerserve.frontend.grammar.lark import lark_to_regex
from ledgerserve.frontend.parsing.formats import CDATA, Pairs, ToolCallFormat
from ledgerserve.frontend.parsing.known import CALL_FORMATS, REASONING_FORMATS
from ledgerserve.frontend.parsing.parser import ReplyStructure
from ledgerserve.frontend.parsing.pattern import MARKER
from ledgerserve.frontend.parsing.reply import Arguments, CallStart
from ledgerserve.frontend.parsing.response_template import ResponseTemplate
from ledgerserve.frontend.stop_patterns import StopPatterns
from ledgerserve.frontend.stops import Stops, StopScanner
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.openai.custom_tools import InputReader, input_of

GBNF = r"""root ::= item ("," ws item){0,3} | "\u00e9\x41\n" # A comment.
item ::= [a-z\]\-0-9]+ | "(" root ")" | [^"\\\U0001F600]? .
ws ::= [ \t]*
"""
LARK = r"""?start: pair ("," pair)~0..2 [END] -> all
pair.2: CNAME "=" (NUMBER | "a".."f"+ | /[x-z]{1,3}/i | "(" start ")")  // A comment.
END: "\u00e9nd"i
%import common (CNAME, NUMBER)
%import common.WS -> SPACE
%ignore SPACE
"""
REGEXES = [
    r"^(?=.*\d)(?!\.)[\w\-]{2,8}\Z",
    r"(?i)(a|b\b)+?\d{,3}",
    r"(?<=a)(?P<x>b)\1",
    r"\ud83d\ude00[[:alpha:]\b]\p{L}",
]
REGEX_WORDS = ["(?:", "(?=", "(?<!", "(?i)", "(?V1)", "(?a)", "(?L)", "(?r)", "(?R)", "(?1)", "(?|", "(*SKIP)"]
REGEX_WORDS += ["{e<=1}", "{1,9}", "++", "[^]", "&&["]
REGEX_WORDS += [r"\K", r"\G", r"\X", r"\L<a>", r"\p{", r"\ud83d\ud83d", r"\ud83d\udcxx"]
SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "pattern": REGEXES[0], "maxLength": 9},
            "days": {"type": ["integer", "null"], "minimum": 0, "exclusiveMaximum": 9.5, "multipleOf": 2},
            "code": {"enum": ["1", 2, None, {"a": [1]}]},
            "spots": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "minItems": 1},
        },
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"spot": {"anyOf": [{"$ref": "#"}, {"type": "string", "format": "uuid4"}]}},
    },
    {
        "oneOf": [
            {"type": "object", "properties": {"code": {"const": "1"}}, "required": ["code"]},
            {"type": "object", "properties": {"code": {"const": "2"}, "note": {"$ref": "#/oneOf/0"}}},
        ]
    },
    {
        "type": "object",
        "propertyNames": {"enum": ["city", "note"]},
        "additionalProperties": {"type": "array", "uniqueItems": True, "items": {"enum": ["a", "b"]}},
        "oneOf": [{"required": ["city"]}, {"required": ["note"]}],
    },
    {
        "allOf": [{"propertyNames": {"minLength": 1, "maxLength": 4}}, {"minProperties": 1, "not": {}}],
        "patternProperties": {"^n": {"prefixItems": [{"type": "number"}, True], "unevaluatedItems": False}},
        "properties": {"note": {"type": "string", "pattern": REGEXES[3]}},
    },
]
SCHEMA_WORDS = [*REGEX_WORDS, "#", "#/properties/city", "#/allOf/0", "~1", "object", "array", "string", "date", "$ref"]
_KEYWORDS = mutations.members(SCHEMAS)
# Ways to write arguments that no named format has, but one that is derived from a template may.
_DERIVED = Pairs("<$key>", "</$key>", list_key="item"), Pairs("$key=", separator=" ", quote='"', escapes=False)
_CALL_FORMATS = [*CALL_FORMATS, *(ToolCallFormat(head="<do $name>", pairs=one, tail="</do>") for one in _DERIVED)]
_USE = {"open_pattern": r"\s*<use (?P<name>\w+)>", "close": "</use>", "repeats": True, "content": "json"}
_USE["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_SHIPPED = ResponseTemplate({"start_anchor": "<|assistant|>", "fields": {"tool_calls": _USE}})


def replies(rng):
    """Reasoning and tool calls in any format read the same whole and streamed, and can be sent as JSON."""
    structure = _structure(rng)
    reasoning = structure.reasoning
    spelling = rng.choice([one for one in structure.call_format.readable if "$any" not in one.head])
    calls = [
        (name, changed if isinstance(changed := mutations.value(rng, arguments), dict) else arguments)
        for name, arguments in rng.choices(CALLS + AWKWARD, k=rng.randint(1, 2))
    ]
    thought = rng.choice(["", f"{reasoning.start}Hm.{reasoning.end}", f"Hm.{reasoning.end}\n\n"])
    valid = thought + rng.choice(["", "So. ", *reasoning.answer_starts]) + spelling.write(calls)
    return _reads_alike(rng, structure, valid)


def response_templates(rng):
    """The same for calls that transformers parses."""
    arguments = json.dumps(mutations.value(rng, rng.choice(CALLS + AWKWARD)[1]))
    structure = replace(_structure(rng), response_template=_SHIPPED)
    return _reads_alike(rng, structure, f"So.\n<use {TOOLS[0].name}>{arguments}</use>")


def custom_inputs(rng):
    arguments = mutations.text(rng, json.dumps({"input": 'a "😀" \\ é\n'}), [r"\ud83d", r"\ude00", r"\u12", "\\u"])
    reader, whole = InputReader(), input_of(arguments)
    streamed = "".join(map(reader.feed, mutations.chunks(rng, arguments))) + reader.feed("", last=True)
    assert streamed.encode() == whole.encode(), f"streaming changes {arguments!r}"
    return whole != arguments


def tool_grammars(rng):
    structure = _structure(rng)
    structure = replace(structure, conversation=replace(structure.conversation, tool_choice="required"))
    return _accepts(structure.enforce, GrammarBuilder("tools"))


def schemas(rng):
    schema, strict = _schema(rng), rng.random() < 0.5
    source = rng.choice([schema, mutations.json_bytes(rng, schema).decode(errors="replace")])
    before = json.dumps(source)
    accepted = _accepts(GrammarBuilder("schema").output, OutputFormat("json_schema", source, "schema", strict))
    assert json.dumps(source) == before, "the client's schema was changed"
    return accepted


def gbnf(rng):
    source = mutations.text(rng, GBNF, ["::=", "root", "\nws ::= ", r"\d", "{1,}", '""', "[]"])
    return _accepts(GrammarBuilder("ebnf").output, OutputFormat("ebnf", source, "ebnf"))


def lark(rng):
    source = mutations.text(rng, LARK, ["start", "pair", "\nEND: ", "%ignore", "%import", "..", "~9", '""'])
    return _accepts(lark_to_regex, source, "format")


def stops(rng):
    """No text is lost or made up, and none that is passed on holds a stop string."""
    text = "".join(rng.choices(["a", "b", "ab", "1", "\n", "é", "😀"], k=40))
    strings = [text[(at := rng.randrange(40)) : at + rng.randint(2, 6)] + rng.choice(["", "b"]) for _ in range(2)]
    patterns = [mutations.text(rng, rng.choice(REGEXES[1:3]), REGEX_WORDS)[:1024] for _ in range(rng.randrange(3))]
    compiled = StopPatterns(dict.fromkeys(patterns, "stop_regex"))
    try:
        compiled.measure()
        compiled.compile()
    except RequestError:
        return False
    scanner, fed, passed = StopScanner(Stops(strings, patterns, compiled), keep_match=False), "", ""
    for piece in mutations.chunks(rng, text):
        skipped = rng.random() < 0.1
        try:
            passed += scanner.feed(piece, may_stop=True, skipped=skipped)
        except TimeoutError:
            return False
        fed += "" if skipped else piece
        assert passed + scanner.withheld == fed
        assert not any(string in passed for string in strings), (strings, patterns)
        if scanner.matched is not None:
            break
    return True


def _reads_alike(rng, structure, valid):
    words = [*MARKER.findall(valid), *structure.reasoning.patterns, *CDATA, "True", "None", "1e5", "\\x4", "\\u12"]
    text, cut = mutations.text(rng, valid, words), rng.random() < 0.3
    pieces, made_calls = whole = feed(structure, [text], cut)
    assert feed(structure, mutations.chunks(rng, text), cut) == whole, f"streaming changes {text!r}"
    for piece in pieces:
        (piece.name if isinstance(piece, CallStart) else piece.text).encode()
        assert not (made_calls and isinstance(piece, Arguments)) or isinstance(strict_json(piece.text), dict)
    return made_calls


def _schema(rng):
    schema = mutations.value(rng, rng.choice(SCHEMAS), _KEYWORDS, SCHEMA_WORDS)
    return schema if isinstance(schema, dict) else {"items": schema}


def _structure(rng):
    asked = Conversation(
        messages=[Message("user", "Hi")],
        tools=rng.choice([TOOLS, [Tool(TOOLS[0].name, parameters=_schema(rng), strict=rng.random() < 0.5), TOOLS[1]]]),
        parallel_tool_calls=rng.random() < 0.8,
        separate_reasoning=rng.random() < 0.8,
    )
    thinking, call_format = rng.choice(["never", "optional", "open"]), rng.choice(_CALL_FORMATS)
    return ReplyStructure(asked, call_format, rng.choice(REASONING_FORMATS), thinking)


def _accepts(translate, *arguments):
    try:
        translate(*arguments).encode()
    except RequestError as error:
        str(error).encode()  # It must be fit to send.
        return False
    return True
