"""Any valid conversation reaches the prompt whole, whatever the template refuses, skips or reads by another name."""

import copy
from dataclasses import replace

import msgspec
import pytest
from support.conversations import SCHEMA, TOOLS, faults, keeps_prefix, random_conversation
from transformers import AutoTokenizer

from ledgerserve.config.chat_templates import BUILTINS
from ledgerserve.config.settings import Config
from ledgerserve.frontend.chat.conversation import Conversation, Message, Tool, ToolCall
from ledgerserve.frontend.chat.template import ChatTemplate
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.anthropic.body import CountTokensBody
from ledgerserve.server.openai.chat_body import ChatRequest
from ledgerserve.server.openai.responses_body import ResponsesBody

SYSTEM, USER, ANSWER = Message("system", "Be brief."), Message("user", "Rain?"), Message("assistant", "Yes.")
CALLS = (ToolCall("call_a", "weather", '{"city":"Oslo"}'), ToolCall("call_b", "now", "{}"))
CALL, RESULT = Message("assistant", tool_calls=CALLS[:1]), Message("tool", "Wet.", tool_call_id="call_a")
OSLO = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
JSON_CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"


def source(*, head="", skip="false", refuse="false", text="{{ m.content }}", calls="m.tool_calls", call=JSON_CALL):
    """A template whose parts see the message `m`, the call `c`, and in `ns.turns` the count of turns without calls."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% set ns = namespace(turns=0) %}" + head + "|"
        f"{{% for m in messages %}}{{% if {refuse} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"
        "{% if m.role in ('user', 'assistant') and not m.tool_calls %}{% set ns.turns = ns.turns + 1 %}{% endif %}"
        f"{{% if not ({skip}) %}}<{{{{ m.role }}}}>{text}"
        f"{{% if m.tool_calls %}}{{% for c in {calls} %}}{call}{{% endfor %}}{{% endif %}}{{% endif %}}{{% endfor %}}"
    )


LATE = "m.role == 'system' and not loop.first"
OUT_OF_TURN = "m.role in ('user', 'assistant') and not m.tool_calls and (m.role == 'user') != (ns.turns is even)"
NOT_BESIDE_CALLS = "{{ m.content if not m.tool_calls }}"
IS_ANSWERED = "messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list"
STRICT = {
    "anything": source(),
    "alternates, without system or tools": (
        "|{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('refused') }}{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    ),
    "alternates around calls": source(
        refuse=f"{LATE} or {OUT_OF_TURN} or (m.role == 'assistant' and not m.content and not m.tool_calls)"
    ),
    "alternates, without text beside calls": source(refuse=f"{LATE} or {OUT_OF_TURN}", text=NOT_BESIDE_CALLS),
    "system in the last turn": source(
        skip="m.role == 'system'",
        text="{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content }}{{ '\\n\\n' }}{% endif %}{{ m.content }}",
    ),
    "only the last system, at the start": source(
        head="{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}",
        skip="m.role in ('system', 'developer')",
    ),
    "only parts": source(text="{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "one call, refusing more": source(refuse="m.tool_calls | default([]) | length > 1", text=NOT_BESIDE_CALLS),
    "one call, skipping more": source(
        skip="m.role in ('system', 'developer') and not loop.first",
        refuse="m.content and m.reasoning_content",
        text=f"{{{{ m.reasoning_content }}}}{{{{ m.content if not (m.tool_calls and {IS_ANSWERED}) }}}}",
        calls="m.tool_calls[:1]",
    ),
    "needs a user, and hides old reasoning": source(
        refuse=f"{LATE} or 'user' not in messages | map(attribute='role')",
        text="{{ m.reasoning_content if 'user' not in messages[loop.index:] | map(attribute='role') }}{{ m.content }}",
    ),
    "needs reasoning": source(refuse="m.role == 'assistant' and m.reasoning_content is undefined"),
    "short ids and named results": source(refuse="m.role == 'tool' and (m.tool_call_id | length != 9 or not m.name)"),
    "long ids": source(refuse="m.role == 'tool' and m.tool_call_id | length < 9"),
    "text beside the first calls only": source(
        text="{{ m.content if not (m.tool_calls and messages[:loop.index0] | selectattr('tool_calls') | list) }}"
    ),
    "null content and arguments as text": source(
        text="{{ m.content or '' }}",
        calls="m.tool_calls if m.content is none",
        call='<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ "" + c.function.arguments }}}</tool_call>',
    ),
}


@pytest.fixture(scope="module")
def template_of(tiny_model):
    config = Config(model_path=str(tiny_model))
    loaded = Tokenizer(config, tiny_model)

    def template_of(default, **others):
        tokenizer = copy.copy(loaded)  # Loading one takes seconds.
        tokenizer._templates = {"default": default, **others}
        return ChatTemplate(config, tokenizer)

    return template_of


def turns(template, *messages, **options):
    return template.render(Conversation(messages=list(messages), **options)).partition("|")[2]


def chat(**body):
    return msgspec.convert({"messages": [{"role": "user", "content": "Rain?"}]} | body, ChatRequest).conversation()


@pytest.mark.parametrize("name", ["chatml", "llama-2", "gemma-it", "llama-4"])
def test_a_built_in_template_takes_any_conversation(template_of, name):
    template = template_of(BUILTINS[name].jinja())
    for conversation in map(random_conversation, range(40)):
        assert not faults(conversation, template.render(conversation))


@pytest.mark.parametrize("name", STRICT)
def test_no_valid_conversation_is_refused_and_every_text_appears_in_order(template_of, name):
    template = template_of(STRICT[name])
    for seed in range(150):
        conversation = random_conversation(seed)
        assert not faults(conversation, template.render(conversation)), f"seed {seed}"


@pytest.mark.parametrize("name", STRICT)
def test_a_late_system_turn_keeps_the_prefix(template_of, name):
    template = template_of(STRICT[name])
    for end in ([], [replace(CALL, reasoning="Hm."), RESULT]):
        assert keeps_prefix(template, Conversation(messages=[SYSTEM, USER, *end], tools=TOOLS))


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("alternates, without system or tools", [SYSTEM, USER, USER], "<user>Be brief.\n\nRain?\n\nRain?"),
        ("alternates, without system or tools", [ANSWER, USER], "<user>...<assistant>Yes.<user>Rain?"),
        (
            "alternates around calls",
            [USER, CALL, RESULT, USER],
            f"<user>Rain?<assistant>{OSLO}<tool>Wet.<assistant>...<user>Rain?",
        ),
        (
            "alternates, without text beside calls",
            [USER, replace(CALL, content="I look."), RESULT, ANSWER],
            f"<user>Rain?<assistant>I look.{OSLO}<tool>Wet.<assistant>Yes.",
        ),
        (
            "system in the last turn",
            [SYSTEM, USER, CALL, RESULT],
            f"<user>Be brief.\n\nRain?<assistant>{OSLO}<tool>Wet.",
        ),
        ("anything", [USER, CALL, SYSTEM, RESULT], f"<user>Rain?<assistant>{OSLO}<tool>Wet.<system>Be brief."),
        (
            "one call, skipping more",
            [USER, replace(CALL, tool_calls=CALLS[::-1]), RESULT, Message("tool", "Noon.", tool_call_id="call_b")],
            f"<user>Rain?<assistant>{OSLO}<tool>Wet."
            '<assistant><tool_call>{"name": "now", "arguments": {}}</tool_call><tool>Noon.',
        ),
    ],
)
def test_how_a_conversation_is_adapted(template_of, name, messages, expected):
    assert turns(template_of(STRICT[name]), *messages) == expected


def test_a_result_whose_call_was_cut_from_the_history_becomes_the_users(template_of):
    template = template_of(source(refuse="m.role == 'tool' and not loop.previtem.tool_calls"))
    assert turns(template, USER, RESULT) == "<user>Rain?<user><tool_response>\nWet.\n</tool_response>"


@pytest.mark.parametrize(("call_id", "result_id"), [("", ""), ("same", "same"), ("one", "other")])
def test_results_find_their_calls_where_the_template_goes_by_ids(template_of, call_id, result_id):
    called = "messages | map(attribute='tool_calls') | select | map('first') | map(attribute='id') | select"
    template = template_of(
        source(skip=f"m.role == 'tool' and {called} | select('eq', m.tool_call_id) | list | length != 1")
    )
    loop = replace(CALL, tool_calls=(replace(CALLS[0], id=call_id),)), replace(RESULT, tool_call_id=result_id)
    assert turns(template, USER, *loop, *loop) == "<user>Rain?" + f"<assistant>{OSLO}<tool>Wet." * 2


def test_a_history_may_be_cut_so_that_a_result_lacks_its_call(template_of):
    user_first = template_of(source(refuse="loop.first and m.role != 'user'"))
    assert turns(user_first, RESULT, USER) == "<user>...<tool>Wet.<user>Rain?"
    assert "Wet." in turns(template_of(STRICT["alternates around calls"]), USER, ANSWER, RESULT, ANSWER, USER)


def test_a_call_keeps_its_name_where_the_template_writes_only_its_id(template_of):
    template = template_of(
        source(text="{{ m.tool_call_id }}{{ m.content }}", call="{{ c.id }}{{ c.function.arguments | tojson }}")
    )
    assert turns(template, USER, CALL, RESULT).count("functions.weather:0") == 2


def test_a_templates_own_refusal_still_reaches_the_client(template_of):
    with pytest.raises(RequestError, match="refused"):
        turns(template_of(source(refuse="m.content == 'Rain?'")), USER, tools=TOOLS)


@pytest.mark.parametrize("content", [None, "", "I look."])
def test_what_the_template_can_show_gives_transformers_prompt(template_of, tiny_model, content):
    # It prints each key, so none may be added or lost. Only the template for tools knows the developer.
    shown = "{% generation %}{{ m.content | default('null') }} {{ m.name }} {{ m.tool_call_id }}{% endgeneration %}"
    templates = {"default": "other", "tool_use": source(head="{{ eos_token }}{# 'developer' #}", text=shown)}
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Tromsø"}}}
    functions = [{"name": "now"}, {"name": "weather", "description": "<Wet>", "parameters": SCHEMA, "strict": False}]
    tools = [{"type": "function", "function": function} for function in functions]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?", "name": "Ann"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "Wet.", "tool_call_id": "call_1"},
        {"role": "developer", "content": "Be kind."},
    ]
    reference = AutoTokenizer.from_pretrained(tiny_model, chat_template=templates)
    # Older versions of transformers keep a null, and newer ones drop it.
    given = [{key: value for key, value in message.items() if value is not None} for message in messages]
    expected = reference.apply_chat_template(given, tools=tools, add_generation_prompt=True, tokenize=False)
    assert template_of(**templates).render(chat(messages=messages, tools=tools)) == expected


def test_a_tool_is_completed_for_a_template_that_needs_its_keys(template_of):
    head = "{% for t in tools or [] %}{{ 'About:' + t.function.description }}"
    head += "{{ t.function.parameters.properties.keys() | list }}{% endfor %}"
    assert "About:[]|" in template_of(source(head=head)).render(Conversation(messages=[USER], tools=[Tool("now")]))


def test_tools_are_described_when_the_template_fails_on_their_schema(template_of):
    head = "{% for t in tools or [] %}{{ 'Title:' + (t.function.parameters or {}).get('title', '') }}{% endfor %}"
    prompt = turns(template_of(source(head=head)), USER, tools=[Tool("now", "Tells the time.", {"title": 1})])
    assert prompt.startswith("<system>You can call") and "Tells the time." in prompt


def test_tools_are_described_when_the_template_never_finishes_walking_their_schema(template_of):
    head = "{% macro kind(s) %}{{ s.type if s.type is string else kind(s) }}{% endmacro %}"
    head += "{% for t in tools or [] if t.function.parameters %}{{ kind(t.function.parameters) }}{% endfor %}"
    assert "You can call" in turns(template_of(source(head=head)), USER, tools=[Tool("now", "", {"anyOf": [SCHEMA]})])


@pytest.mark.parametrize("sent", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize(
    "text",
    [
        *(
            f"[{{{{ m.{key} }}}}]{{{{ m.content }}}}"
            for key in ("reasoning_content", "reasoning", "thinking", "thought")
        ),
        "{% if m.content is string %}{{ m.content }}{% else %}[{{ m.content[0].thinking }}]{% endif %}",
    ],
)
def test_a_tool_loops_reasoning_is_given_under_the_key_that_the_template_reads(template_of, sent, text):
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [{"role": "user", "content": "Rain?"}, {"role": "assistant", sent: "Hm.", "tool_calls": [call]}]
    assert f"<assistant>[Hm.]{OSLO}" in template_of(source(text=text)).render(chat(messages=messages))


def one_of(name, values, default):
    return (
        f"{{% set v = {name} | default({default!r}) %}}"
        f"{{% if v not in {values} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"
    )


SWITCHES = {
    "enable_thinking": "{{ 'off' if enable_thinking is false else 'on' }}",
    "thinking": "{{ 'on' if thinking else 'off' }}",
    "both": "{{ 'on' if thinking | default(enable_thinking) else 'off' }}",
    "inverted": "{{ 'off' if no_think else 'on' }}",
    "mode": "{{ 'on' if thinking_mode == 'enabled' else 'off' }}",
    "checked mode": one_of("thinking_mode", ["chat", "thinking"], "chat") + "{{ 'off' if v == 'chat' else 'on' }}",
    "effort": one_of("reasoning_effort", ["none", "high"], "none") + "{{ 'off' if v == 'none' else 'on' }}",
    "budget": "{{ 'off' if thinking_budget == 0 else 'on' }}",
    "command": "{{ 'off' if '/no_think' in messages[0].content else 'on' }}",
}


@pytest.mark.parametrize("name", SWITCHES)
def test_each_api_switches_reasoning_whatever_the_template_reads(template_of, name):
    template, messages = template_of(source() + "=" + SWITCHES[name]), [{"role": "user", "content": "Rain?"}]
    for expected, effort, kind in (("on", "medium", "enabled"), ("off", "none", "disabled")):
        for conversation in (
            chat(reasoning_effort=effort),
            msgspec.convert({"input": "Rain?", "reasoning": {"effort": effort}}, ResponsesBody).as_conversation()[0],
            msgspec.convert({"messages": messages, "thinking": {"type": kind}}, CountTokensBody).as_conversation(),
        ):
            assert template.render(conversation).endswith(f"={expected}")


@pytest.mark.parametrize(
    ("name", "effort", "variables", "expected"),
    [
        ("both", "high", {"enable_thinking": False}, "off"),
        ("both", "none", {"thinking": True}, "on"),
        ("thinking", "high", {"enable_thinking": False}, "off"),
        ("mode", "none", {"thinking_mode": "enabled"}, "on"),
        ("effort", "high", {"reasoning_effort": "none"}, "off"),
        ("thinking", None, {}, "off"),
        ("enable_thinking", None, {}, "on"),
    ],
)
def test_explicit_variables_win_and_silence_keeps_the_default(template_of, name, effort, variables, expected):
    conversation = chat(reasoning_effort=effort, chat_template_kwargs=variables)
    assert template_of(source() + "=" + SWITCHES[name]).render(conversation).endswith(f"={expected}")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("{{ reasoning_effort | default('medium') }}", "low low low medium high high high"),
        ("{{ reasoning_strength }}", "low low low medium high high high"),
        (one_of("reasoning_effort", ["low", "xhigh"], "low") + "{{ v }}", "low low low low xhigh xhigh xhigh"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high high max max"),
        ("{{ 'max' if reasoning_effort == 'max' else '-' }}", "- - - - - - max"),
        ("{{ 'low' if low_effort else '-' }}", "- - low - - - -"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(template_of, ending, expected):
    template, efforts = (
        template_of(source() + "=" + ending),
        ["none", "minimal", "low", "medium", "high", "xhigh", "max"],
    )
    assert [template.render(chat(reasoning_effort=one)).rpartition("=")[2] for one in efforts] == expected.split()
