"""A custom tool's Lark grammar, as llguidance enforces it inside a call's arguments."""

import asyncio
import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from ledgerserve.frontend.grammar.builder import OutputFormat, output_grammar
from ledgerserve.frontend.grammar.lark import MAX_NESTING
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.openai.custom_tools import InputFormat, custom_tool

EDITS = r"""
start: "*** Begin" LF edit+ "*** End" LF?  // A comment.
?edit: "Add: " path LF ("+" /(.*)/ LF)+ -> add
     | "Delete: "i path LF
path: /[^\n]+/
%import common.LF
"""
SUMS = 'start: sum\nsum: term ("+" term)*\nterm: N | "(" sum ")"\n%import common.INT -> N'


def tool(definition, syntax="lark"):
    return custom_tool("f", None, InputFormat(type="grammar", syntax=syntax, definition=definition), "tools[0]")


@pytest.mark.parametrize(
    ("syntax", "definition", "allowed", "refused"),
    [
        ("lark", EDITS, ['*** Begin\nAdd: a/é\n+"\\\t\n+\nDELETE: b\n*** End'], ["*** Begin\n*** End", "Delete: b\n"]),
        ("lark", SUMS, ["1+(2+(3))", "(" * (MAX_NESTING - 1) + "1" + ")" * (MAX_NESTING - 1)], ["(1", "1+", "()"]),
        ("lark", 'start: "a".."c" ~ 2..3 ["."] "x" ~ 2', ["abxx", "cab.xx"], ["axx", "adxx", "ab-xx", "abx"]),
        ("lark", 'start: "go" WORD+\n%import common (WORD, WS)\n%ignore WS', ["go a \nb"], ["g o a", "go 1"]),
        ("lark", r"start: /\/\/ @[\s\S]+/", ["// @a\nb"], ["/ @a"]),
        ("regex", r"^(yes|no)\.$", ["yes.", "no."], ["yes", "no.."]),
        ("regex", "yes|no", ["yes", "no"], ["yesno", "oh no"]),
    ],
    ids=range(7),
)
def test_the_input_is_held_to_the_grammar(syntax, definition, allowed, refused):
    grammar = asyncio.run(output_grammar(OutputFormat("json_schema", tool(definition, syntax).enforced, "tools")))
    for text in allowed + refused:
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        tokens = list(json.dumps({"input": text}, ensure_ascii=False).encode())
        assert (matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()) == (text in allowed), text


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ('begin: "a"', "no rule named `start`"),
        ("start: other", "no rule named `other`"),
        ('start: "a"\n%declare B', "`%declare ?` on line 2"),
        ("start: X\n%import common.X", "`common.X` is not known"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"', "written out"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(2000)), "more than 256 rules"),
    ],
    ids=range(6),
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_the_cause(definition, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        tool(definition)
    assert caught.value.param == "tools[0].format.definition"
