"""Checks the prompts that published chat templates give: python test/manual/prompts.py FILE...

Usual conversations must give transformers' prompt wherever that shows them whole. Random ones must not be refused or
lose a text, and a late system turn must keep the prompt's prefix.
"""

import argparse
import copy
import json
import sys
from dataclasses import replace
from pathlib import Path

import jinja2
import msgspec
from transformers import AutoTokenizer

from ledgerserve.config.settings import Config
from ledgerserve.frontend.chat.conversation import Conversation, Message, ToolCall
from ledgerserve.frontend.chat.template import ChatTemplate
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.openai.chat_body import ChatRequest

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.checkpoints import real_checkpoint
from support.conversations import SCHEMA, TOOLS, faults, keeps_prefix, random_conversation

WEATHER = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA}
OFFERS = [None, [WEATHER], [WEATHER | {"strict": True}, {"name": "now"}]]
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}
SEQUEL = [{"role": "assistant", "content": "Yes, much."}, {"role": "user", "content": "And later?"}]
CALLS = [
    {"id": f"abcdefgh{at}", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    for at, city in enumerate(["Tromsø", "Bergen"])
]
RESULTS = [{"role": "tool", "tool_call_id": call["id"], "content": f"Wet {call['id']}."} for call in CALLS]
LOOPS = [
    [{"role": "assistant", "tool_calls": CALLS[:count], **keys}, *RESULTS[:count]]
    for count in (1, 2)
    for keys in ({"content": None}, {"content": ""}, {"content": "I look."}, {"content": "", "reasoning": "Hm."})
]
CHATS = [[*start, USER, *loop, *end] for start in ([], [SYSTEM]) for loop in ([], *LOOPS) for end in ([], SEQUEL)]


def differences(template, reference, source):
    for offer in OFFERS:
        tools = offer and [{"type": "function", "function": function} for function in offer]
        for messages in CHATS:
            conversation = msgspec.convert({"messages": messages, "tools": tools}, ChatRequest).conversation()
            try:
                expected = reference.apply_chat_template(
                    messages, tools=tools, chat_template=source, add_generation_prompt=True, tokenize=False
                )
            except (jinja2.TemplateError, TypeError, ValueError):
                continue
            prompt = template.render(conversation)
            is_whole = not faults(conversation, expected) and ("Hm." in expected or "Hm." not in prompt)
            if is_whole and prompt != expected:
                yield f"{json.dumps(messages)} gives {prompt[-300:]!r}, not {expected[-300:]!r}"


def losses(template, count):
    for seed in range(count):
        conversation = random_conversation(seed)
        try:
            found = faults(conversation, template.render(conversation))
        except RequestError as error:
            found = [str(error)]
        roles = " ".join("calls" if message.tool_calls else message.role for message in conversation.messages)
        yield from (f"seed {seed} ({roles}): {fault}" for fault in found[:1])


def rewrites(template):
    call = Message("assistant", reasoning="Hm.", tool_calls=(ToolCall("call_1", "weather", '{"city": "Oslo"}'),))
    asked = Conversation(
        messages=[Message("system", "Be brief."), Message("user", "Rain?")], tools=TOOLS, thinking=True
    )
    looped = replace(asked, messages=[*asked.messages, call, Message("tool", "Wet.", tool_call_id="call_1")])
    for conversation in (asked, looped):
        if not keeps_prefix(template, conversation):
            yield f"a system turn after the {conversation.messages[-1].role}'s rewrites the prompt"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--conversations", type=int, default=300, help="random ones for each template")
    args, config, folder, failures = parser.parse_args(), Config(model_path="any"), real_checkpoint(), 0
    loaded, reference = Tokenizer(config, folder), AutoTokenizer.from_pretrained(folder)
    for file in args.files:
        tokenizer, source = copy.copy(loaded), file.read_text(encoding="utf-8-sig")  # Loading one takes seconds.
        tokenizer._templates = {"default": source}
        template = ChatTemplate(config, tokenizer)
        checks = differences(template, reference, source), losses(template, args.conversations), rewrites(template)
        try:
            found = [f"\n  {len(some)} like: {min(some, key=len)}" for some in map(list, checks) if some]
        except RequestError as error:
            found = [f"\n  {error}"]
        print(f"{file}: {'FAILED' + ''.join(found) if found else 'ok'}", flush=True)
        failures += bool(found)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
