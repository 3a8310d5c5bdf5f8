"""Parses replies in every cut, and checks a chat template against the formats that are learnt from it."""

import asyncio
import json
from dataclasses import replace

from llguidance import LLMatcher, LLTokenizer

from ledgerserve.frontend.chat.conversation import Conversation, Message, Tool
from ledgerserve.frontend.grammar.builder import GrammarBuilder
from ledgerserve.frontend.parsing.parser import ReplyParser
from ledgerserve.frontend.parsing.reply import Arguments, CallStart, Content, Reasoning, append
from ledgerserve.frontend.parsing.scanner import dump
from ledgerserve.protocol.errors import RequestError

BYTES = LLTokenizer("byte")
SPOT = {"type": "object", "properties": {"name": {"type": "string"}, "open": {"type": "boolean"}}}
PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string", "enum": ["1", "2"]},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "note": {"type": "string"},
    "spots": {"type": "array", "items": SPOT},
}
PARAMETERS = {"type": "object", "properties": {key: one | {"description": key} for key, one in PROPERTIES.items()}}
TOOLS = [
    Tool("get_forecast", "Tells the weather.", PARAMETERS | {"required": ["city"]}),
    Tool("now", "Tells the time.", {"type": "object", "properties": {}}),
]
ARGUMENTS = {"city": "Tromsø", "code": "1", "days": 3, "exact": True, "note": "12"}
CALLS = [("get_forecast", ARGUMENTS | {"spots": [{"name": "pier, north", "open": False}]}), ("now", {})]
AWKWARD = [("get_forecast", {"city": 'a "b" (c), {d}: \\n <i>\n  e'})]
QUESTION, THOUGHT, ANSWER = "Will it snow?", "They ask about snow.", "It will."


def feed(structure, chunks, cut=False):
    parser, pieces = ReplyParser(structure), []
    for at, chunk in enumerate(chunks, 1):
        for piece in parser.feed(chunk, last=at == len(chunks), cut=cut and at == len(chunks)):
            append(pieces, CallStart(piece.index, "", piece.name) if isinstance(piece, CallStart) else piece)
    return pieces, parser.made_calls


def joined(pieces, kind):
    return "".join(piece.text for piece in pieces if isinstance(piece, kind))


def calls_in(pieces):
    names = [piece.name for piece in pieces if isinstance(piece, CallStart)]
    return list(zip(names, (json.loads(p.text) for p in pieces if isinstance(p, Arguments)), strict=True))


def read(structure, text):
    """Reasoning, content and calls, the same whether the text comes whole or a character at a time."""
    pieces, made_calls = whole = feed(structure, [text])
    assert feed(structure, [*text, ""]) == whole, f"streaming changes {text!r}"
    assert made_calls == any(isinstance(piece, CallStart) for piece in pieces), f"a call is not whole in {text!r}"
    return joined(pieces, Reasoning), joined(pieces, Content), calls_in(pieces)


def matcher_of(structure):
    grammar = GrammarBuilder("tools")
    return LLMatcher(BYTES, asyncio.run(grammar.compile(structure.enforce(grammar))), log_level=0)


def written_reply(tokenizer, calls, content="", reasoning=""):
    """The prompt, and the rest of the turn as the template writes it. None if it refuses, or leaves out a part."""
    tools = [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in TOOLS
    ]
    question, variables = [{"role": "user", "content": QUESTION}], {"enable_thinking": True, "thinking": True}
    prompt = tokenizer.render_chat(question, tools=tools, variables=variables)
    for write, ids in ((dict, "id{1:07}"), (dump, "id{1:07}"), (dict, "functions.{0}:{1}")):
        turn = {"role": "assistant", "content": content}
        turn |= dict.fromkeys(("reasoning_content", "thinking") if reasoning else (), reasoning)
        listed = [
            {"id": ids.format(name, at), "type": "function", "function": {"name": name, "arguments": write(values)}}
            for at, (name, values) in enumerate(calls)
        ]
        turn |= {"tool_calls": listed} if calls else {}
        try:
            off = variables | {"add_generation_prompt": False}
            whole = tokenizer.render_chat([*question, turn], tools=tools, variables=off)
        except RequestError:
            continue
        asked, turn_text = prompt.rpartition(QUESTION)[2], whole.rpartition(QUESTION)[2]
        if all(part in turn_text for part in (content, reasoning, *(name for name, _ in calls))):
            shared = next((at for at, (a, b) in enumerate(zip(asked, turn_text, strict=False)) if a != b), len(asked))
            if shared < len(asked):  # The turn lacks the end of the prompt, such as a marker that opens reasoning.
                shared = (
                    shared if asked[shared] == "<" or "<" not in asked[:shared] else asked.rindex("<", 0, shared + 1)
                )
            return QUESTION + asked[:shared], turn_text[shared:]
    return None


def check_replies(template, tokenizer):
    """Asserts that each turn that the template can write parses back and fits the grammar. Gives their number."""
    asked, checked = Conversation(messages=[Message("user", QUESTION)], tools=TOOLS), 0
    plain = written_reply(tokenizer, [], ANSWER)
    # A model stops at the token that ends its turn, so the parser never sees it.
    turn_ends = [plain[1].rpartition(ANSWER)[2].strip() if plain else "", template.call_format.turn_end.strip()]
    turns = [([], ANSWER, ""), ([], ANSWER, THOUGHT), (CALLS[:1], "", THOUGHT), (CALLS[:1], ANSWER, "")]
    for calls, content, reasoning in [
        *turns,
        (CALLS, "", ""),
        (CALLS[:1], "", ""),
        (CALLS[1:], "", ""),
        (AWKWARD, "", ""),
    ]:
        if not (written := written_reply(tokenizer, calls, content, reasoning)):
            continue
        prompt, text = written
        end = next((end for end in turn_ends if end and text.rstrip().endswith(end)), "")
        text = text.rstrip().removesuffix(end)
        structure = template.reply_structure(asked, prompt)
        if structure.thinking == "open" and structure.reasoning.end not in text:
            structure = replace(structure, thinking="never")  # The template drops from history what the prompt opens.
        elif structure.reasoning.end and text.lstrip().startswith(structure.reasoning.end):
            structure = replace(structure, thinking="open")
        if calls and content and turn_ends[0] and turn_ends[0] in text:
            continue  # The template makes a turn of its own of the content.
        if calls and content and structure.reasoning.start and structure.reasoning.start + content in text:
            content, reasoning = "", content
        found = read(structure, text)
        assert (found[0], found[1].strip(), found[2]) == (reasoning, content, calls), f"read {found} from {text!r}"
        if calls and not content and calls is not AWKWARD:
            matcher = matcher_of(replace(structure, conversation=replace(asked, tool_choice="required")))
            tokens = list(text.rstrip().encode())
            allowed = matcher.try_consume_tokens(tokens)
            assert allowed == len(tokens), f"the grammar stops at {bytes(tokens[allowed:])!r} in {text!r}"
            matcher.try_consume_tokens(list(text[len(text.rstrip()) :].encode()))
            assert matcher.is_accepting(), f"the grammar wants more than {text!r}"
        checked += 1
    return checked
