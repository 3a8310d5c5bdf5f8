"""Checks published chat templates against the parsers and grammars: python test/manual/templates.py FILE...

Each template writes two calls as its model was taught to. They must be read back, and the grammar must allow them.
"""

import argparse
import asyncio
import json
import sys
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from ledgerserve.config.settings import Config
from ledgerserve.frontend.chat.conversation import Conversation, Message, Tool, ToolCall
from ledgerserve.frontend.chat.template import ChatTemplate
from ledgerserve.frontend.grammar.builder import GrammarBuilder
from ledgerserve.frontend.parsing.parser import ReplyParser, ReplyStructure
from ledgerserve.frontend.parsing.reply import Arguments
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.checkpoints import real_checkpoint

ARGUMENTS = {"city": "Tromsø", "days": 3, "hours": [6, 18]}
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "hours": {"type": "array"}}
TOOLS = [Tool("forecast", "Tells the weather.", {"type": "object", "properties": PROPERTIES, "required": ["city"]})]
CALLS = tuple(ToolCall(f"call_{number}", "forecast", json.dumps(ARGUMENTS)) for number in range(2))
QUESTION = [Message("user", "Will it snow?")]
RESULTS = [Message("tool", f"snow {call.id}", tool_call_id=call.id) for call in CALLS]


def check(template):
    asked = Conversation(messages=QUESTION, tools=TOOLS, tool_choice="required")
    history = template.render(
        Conversation(messages=[*QUESTION, Message("assistant", tool_calls=CALLS), *RESULTS], tools=TOOLS)
    )
    for text in ("Will it snow?", "Tells the weather.", *(result.content for result in RESULTS)):
        assert text in history, f"the prompt lacks {text!r}"

    call_format, turn = template.call_format, history[history.index("Will it snow?") :]
    turn = turn[turn.index('{"name"' if call_format.opener_is_optional else call_format.openers[0]) :]
    structure = ReplyStructure(asked, call_format, "never")
    read = [json.loads(p.text) for p in ReplyParser(structure).feed(turn, last=True) if isinstance(p, Arguments)]
    assert read == [ARGUMENTS] * (1 if call_format.one_call_per_message else 2), f"read {read} from {turn!r}"

    grammar = GrammarBuilder("tools")
    matcher = LLMatcher(LLTokenizer("byte"), asyncio.run(grammar.compile(structure.enforce(grammar))), log_level=0)
    allowed = matcher.try_consume_tokens(list(turn.encode()))
    assert turn.encode()[:allowed].count(b"18") == len(read), f"the grammar stops at {turn.encode()[allowed:]!r}"
    tools = "its own" if template.knows_tools else "described"
    return f"{call_format.name}, {tools} tools, thinking {template.thinking(asked, template.render(asked))}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    files, config, failures = parser.parse_args().files, Config(model_path="any"), 0
    tokenizer = Tokenizer(config, real_checkpoint())
    for file in files:
        # Loading a tokenizer takes seconds, so one is lent each template in turn.
        tokenizer._templates = {"default": file.read_text(encoding="utf-8-sig")}
        try:
            print(f"{file.stem}: {check(ChatTemplate(config, tokenizer))}")
        except (AssertionError, RequestError, ValueError) as error:
            print(f"{file.stem}: FAILED: {str(error)[:400]}")
            failures += 1
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
