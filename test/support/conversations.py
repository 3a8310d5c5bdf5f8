"""Random valid conversations whose texts are all different, and what must hold of their prompts."""

import itertools
import json
import random
from dataclasses import replace

from ledgerserve.frontend.chat.conversation import Conversation, Message, Tool, ToolCall

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [Tool("weather", "Tells the weather.", SCHEMA), Tool("now")]


def random_conversation(seed):
    rng, numbers, messages = random.Random(seed), itertools.count(), []

    def text(chance=1.0):
        return f"text{next(numbers)}." if rng.random() < chance else ""

    for role in rng.choices(
        ["system", "developer", "user", "assistant", "calls"], [2, 1, 4, 3, 3], k=rng.randint(1, 7)
    ):
        if role == "calls":
            reasoning, content = text(0.5), text(0.5)
            ids = [f"call_{next(numbers)}" for _ in range(rng.randint(1, 3))]
            calls = tuple(ToolCall(id, "weather", json.dumps({"city": text()})) for id in ids)
            messages.append(Message("assistant", content, reasoning, calls))
            messages += [Message("tool", text(), tool_call_id=id) for id in ids]
        else:
            messages.append(Message(role, text(0.9 if role == "assistant" else 1)))
    if messages[-1].role == "assistant":
        messages.append(Message("user", text()))
    return Conversation(messages=messages, tools=TOOLS if rng.random() < 0.7 else [])


def faults(conversation, prompt):
    """Texts that are missing, repeated or out of order.

    A template may move the first instructions, pair calls with their results, and put the text beside calls after
    them. So the turns' texts are one sequence, and the calls' arguments another.
    """
    messages = conversation.messages
    later = list(itertools.dropwhile(lambda message: message.role in ("system", "developer"), messages))
    turns = [message.content for message in later if message.content and not message.tool_calls]
    arguments = [json.loads(call.arguments)["city"] for message in messages for call in message.tool_calls]
    texts = [message.content for message in messages if message.content] + arguments
    found = [f"{text} appears {prompt.count(text)} times" for text in texts if prompt.count(text) != 1]
    found += ["the tools are missing"] if conversation.tools and "Tells the weather." not in prompt else []
    return found or [
        f"{order} are out of order" for order in (turns, arguments) if order != sorted(order, key=prompt.find)
    ]


def keeps_prefix(template, conversation):
    """Whether a late system turn leaves the prompt as it was, up to the last text."""
    before = template.render(conversation)
    after = template.render(replace(conversation, messages=[*conversation.messages, Message("system", "Late rule.")]))
    last = conversation.messages[-1].content
    return "Late rule." in after and after.startswith(before[: before.index(last)] + last)
