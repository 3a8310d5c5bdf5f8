"""What is learnt from a chat template, and how a conversation is fitted to what the template can show."""

import copy

import pytest

from ledgerserve.config.settings import Config
from ledgerserve.frontend.chat.conversation import Conversation, Message, Tool, ToolCall
from ledgerserve.frontend.chat.template import ChatTemplate
from ledgerserve.frontend.tokenizer import Tokenizer

TOOLS = [Tool("weather", "Tells the weather.")]
USER = Message("user", "Rain?")
CALLS = (ToolCall("call_first", "weather", '{"city": "Oslo"}'), ToolCall("call_second", "weather", '{"city": "Ber'))
HISTORY = [
    USER,
    Message("assistant", tool_calls=CALLS),
    *(Message("tool", f"Wet {number}.", tool_call_id=call.id) for number, call in enumerate(CALLS)),
]
PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def with_calls(call, check="true"):
    """A template that knows tools. `call` writes the function `f`, and `check` must hold of each message `m`."""
    return (
        "{{ (tools or []) | tojson }}{% for m in messages %}"
        f"{{% if not ({check}) %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"
        "<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        f"{call}{{% endfor %}}{{% endfor %}}<assistant>"
    )


TEMPLATES = {
    "hermes": with_calls("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "qwen3_coder": with_calls(
        "<tool_call><function={{ f.name }}>{% for k, v in f.arguments | items %}<parameter={{ k }}>{{ v }}"
        "</parameter>{% endfor %}</function></tool_call>"
    ),
    "llama3": with_calls(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', "m.tool_calls | default([]) | length < 2"
    ),
    "mistral": with_calls(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "m.role != 'tool' or m.tool_call_id | length == 9"
    ),
}


@pytest.fixture(scope="module")
def template_of(tiny_model):
    loaded = Tokenizer(Config(model_path=str(tiny_model)), tiny_model)

    def template_of(source, **flags):
        tokenizer = copy.copy(loaded)  # Loading one takes seconds.
        tokenizer._templates = {"default": source}
        return ChatTemplate(Config(model_path=str(tiny_model), **flags), tokenizer)

    return template_of


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_format_of_calls_is_detected_and_any_history_is_shown_in_it(template_of, name):
    template = template_of(TEMPLATES[name])
    assert (template.call_format.name, template.knows_tools) == (name, True)
    prompt = template.render(Conversation(messages=HISTORY, tools=TOOLS))
    assert all(text in prompt for text in ("Tells the weather.", "Oslo", "<tool>Wet 0.", "<tool>Wet 1."))


def test_tools_are_described_where_the_template_shows_none(template_of):
    prompt = template_of(PLAIN).render(Conversation(messages=[Message("system", "Be brief."), *HISTORY], tools=TOOLS))
    system, turns = prompt.split("<user>", 1)
    assert "<system>Be brief.\n\n" in system and "Tells the weather." in system and "<tool_call>" in system
    assert '<assistant><tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in turns
    assert turns.endswith(
        "<user><tool_response>\nWet 0.\n</tool_response>\n<tool_response>\nWet 1.\n</tool_response><assistant>"
    )


@pytest.mark.parametrize(
    ("flag", "name", "example"),
    [
        ("qwen25", "hermes", '<tool_call>\n{"name"'),
        ("qwen3_coder", "qwen3_coder", "<function=function_name>"),
        ("llama3", "llama3", '{"name": "function_name", "parameters"'),
        ("mistral", "mistral", "[TOOL_CALLS]"),
    ],
)
def test_the_flag_overrides_the_format_and_the_description_teaches_it(template_of, flag, name, example):
    assert all(template_of(source, tool_call_parser=flag).call_format.name == name for source in TEMPLATES.values())
    assert example in template_of(PLAIN, tool_call_parser=flag).render(Conversation(messages=[USER], tools=TOOLS))


@pytest.mark.parametrize("source", [PLAIN, TEMPLATES["hermes"]], ids=["described", "its own"])
def test_a_model_that_may_not_call_sees_no_tools(template_of, source):
    assert "weather" not in template_of(source).render(Conversation(messages=[USER], tools=TOOLS, tool_choice="none"))


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("true", "<system>A<user>Rain?<system>B<user>Rain?"),
        ("m.role != 'system' or loop.first", "<system>A<user>Rain?\n\nB<user>Rain?"),
        ("m.role != 'system'", "<user>A\n\nRain?\n\nB<user>Rain?"),
    ],
    ids=["anywhere", "only first", "never"],
)
def test_no_instruction_is_dropped_whatever_the_template_skips(template_of, shown, expected):
    source = (
        f"{{% for m in messages %}}{{% if {shown} %}}<{{{{ m.role }}}}>{{{{ m.content }}}}{{% endif %}}{{% endfor %}}"
    )
    messages = [Message("system", "A"), USER, Message("developer", "B"), USER]
    assert template_of(source).render(Conversation(messages=messages)) == expected


@pytest.mark.parametrize(
    ("ending", "flag", "expected"),
    [
        ("", "auto", "never"),
        ("{# </think> #}", "auto", "optional"),
        ("<think>\n", "auto", "open"),
        ("<think>\n\n</think>\n\n", "auto", "never"),
        ("<think>\n", "none", "never"),
        ("", "qwen3", "optional"),
        ("", "deepseek-r1", "open"),
        ("", "qwen3-thinking", "open"),
    ],
)
def test_where_reasoning_stands_follows_from_the_prompt_and_the_flag(template_of, ending, flag, expected):
    template, conversation = template_of(PLAIN + ending, reasoning_parser=flag), Conversation(messages=[USER])
    assert template.reply_structure(conversation, template.render(conversation)).thinking == expected
