"""Formats are learnt from chat templates. These templates are made up, so that no known format can stand in."""

import asyncio
import copy
import json
from dataclasses import replace
from typing import get_args

import pytest
from llguidance import LLMatcher, LLTokenizer
from support.replies import QUESTION, TOOLS, check_replies, read
from tokenizers import AddedToken

from ledgerserve.config.parser_names import ReasoningParser, ToolCallParser
from ledgerserve.config.settings import Config
from ledgerserve.frontend.chat.conversation import Conversation, Message
from ledgerserve.frontend.chat.template import ChatTemplate
from ledgerserve.frontend.grammar.builder import GrammarBuilder
from ledgerserve.frontend.parsing import known
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import ConfigError

ASKED = Conversation(messages=[Message("user", QUESTION)], tools=TOOLS)
NOW = [("now", {})]
EACH = "{% for k, v in f.arguments | items %}"
COMMA = "{{ '' if loop.last else ', ' }}"
BARE = "{{ v if v is string else v | tojson }}"
MACROS = (
    "{% macro marked(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ marked(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{{ marked(v[0]) }}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% macro nested(v) %}{% if v is mapping %}"
    "{% for k, x in v | items %}<{{ k }}>{{ nested(x) }}</{{ k }}>{% endfor %}"
    "{% elif v is sequence and v is not string %}{% for x in v %}<li>{{ nested(x) }}</li>{% endfor %}"
    f"{{% else %}}{BARE}{{% endif %}}{{% endmacro %}}"
)


def source(call, begin="", end="", thought="<mull>{{ r }}</mull>", answer="{{ m.content }}", prompt=""):
    """A template that writes the function `f` of each call `c`, and the reasoning `r`."""
    return (
        f"{MACROS}{{{{ tools | tojson }}}}{{% for m in messages %}}<|{{{{ m.role }}}}|>"
        f"{{% set r = m.reasoning_content %}}{{% if r %}}{thought}{{% endif %}}"
        f"{{% if m.role != 'assistant' %}}{{{{ m.content }}}}{{% elif m.content %}}{answer}{{% endif %}}"
        f"{{% if m.tool_calls %}}{begin}{{% for c in m.tool_calls %}}"
        f"{{% set f = c.function %}}{call}{{% endfor %}}{end}"
        f"{{% endif %}}<|over|>{{% endfor %}}{{% if add_generation_prompt %}}<|assistant|>{prompt}{{% endif %}}"
    )


JSON_IN_TAGS = "<do>{{ f | tojson }}</do>"
SOURCES = {
    "JSON in tags": source(JSON_IN_TAGS),
    "a list, with other keys and ids": source(
        '{"input": {{ f.arguments | tojson }}, "tool": "{{ f.name }}", "ref": "{{ c.id }}"}' + COMMA, "[DO][", "]"
    ),
    "a name outside its JSON": source(
        "<c>fn.{{ f.name }}:{{ loop.index }}<a>{{ f.arguments | tojson }}</c>", "<cs>", "</cs>"
    ),
    "arguments as text": source("{{ '<c>' + f.name + '<a>' + f.arguments + '</c>' }}"),
    "the id for a name": source("<c>{{ c.id }}<a>{{ f.arguments | tojson }}</c>"),
    "XML parameters": source('<run name="{{ f.name }}">' + EACH + '<p name="{{ k }}">{{ v }}</p>{% endfor %}</run>'),
    "key and value tags": source("<do>{{ f.name }}" + EACH + "<k>{{ k }}</k><v>" + BARE + "</v>{% endfor %}</do>"),
    "types in tags": source(
        "<do {{ f.name }}>" + EACH + "<arg {{ k }} is={{ 'text' if v is string else 'json' }}>" + BARE + "</arg>"
        "{% endfor %}</do>"
    ),
    "nested tags": source("[RUN]{{ f.name }}[WITH]{{ nested(f.arguments) }}[/RUN]"),
    "Python": source(
        "{{ f.name }}(" + EACH + "{{ k }}={{ v | tojson }}" + COMMA + "{% endfor %})" + COMMA, "<py>[", "]</py>"
    ),
    "a marker for a quote": source("<do>run:{{ f.name }}{{ marked(f.arguments) }}</do>"),
    "reasoning that the prompt opens": source(JSON_IN_TAGS, prompt="<mull>"),
    "text between markers before calls": source(
        "{{ f | tojson }}",
        "{{ '' if m.content else '<say>' }}</say>",
        answer="{{ '<say>' if m.tool_calls }}{{ m.content }}",
    ),
    "an answer in markers": source(JSON_IN_TAGS, answer="<say>{{ m.content }}</say>"),
    "channels": source(
        "<to>{{ f.name }}<body>{{ f.arguments | tojson }}",
        thought="<to>me<body>{{ r }}<|next|><|assistant|>",
        answer="<to>you<body>{{ m.content }}{{ '<|next|><|assistant|>' if m.tool_calls else '' }}",
    ),
}
SHIPPED = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "thinking": {"open": "<hm>", "close": "</hm>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\s*<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}
NO_CALLS = source("", thought="")


@pytest.fixture(scope="module")
def tokenizer_of(tiny_model):
    loaded = Tokenizer(Config(model_path=str(tiny_model)), tiny_model)

    def tokenizer_of(source, tokens=(), response_template=None):
        tokenizer = copy.copy(loaded)  # Loading one takes seconds.
        tokenizer._templates, tokenizer.response_template = {"default": source}, response_template
        if tokens:
            tokenizer.backend = copy.deepcopy(loaded.backend)
            tokenizer.backend.add_special_tokens([AddedToken(token, normalized=False) for token in tokens])
        return tokenizer

    return tokenizer_of


def template_of(tokenizer, **flags):
    return ChatTemplate(Config(model_path="any", **flags), tokenizer)


def parsed(template, text):
    return read(template.reply_structure(ASKED, template.render(ASKED)), text)


@pytest.mark.parametrize("kind", SOURCES)
def test_what_a_template_writes_parses_back_and_fits_the_grammar(tokenizer_of, kind):
    template = template_of(tokenizer := tokenizer_of(SOURCES[kind]))
    assert (template.call_format.name, template.reasoning_parser, template.knows_tools) == ("derived", "derived", True)
    assert check_replies(template, tokenizer) == 8


async def allows_tokens(structure, tokenizer, marker_ids, text):
    grammar = GrammarBuilder("tools", marker_ids)
    lark = await grammar.compile(structure.enforce(grammar, marker_ids))
    matcher = LLMatcher(LLTokenizer(tokenizer.backend.to_str(), eos_token=tokenizer.eos_token_id), lark, log_level=0)
    ids = tokenizer.encode(text, add_special_tokens=False)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("flag", "tokens"),
    [("deepseekv32", ["｜DSML｜"]), ("gemma4", ["<|tool_call>", "<tool_call|>", '<|"|>']), ("glm47", ["</arg_value>"])],
)
def test_special_tokens_in_a_format_are_shown_to_the_parser_and_allowed_by_the_grammar(tokenizer_of, flag, tokens):
    tokenizer = tokenizer_of(source("", thought="[THINK]{{ r }}[/THINK]"), tokens := [*tokens, "[THINK]", "[/THINK]"])
    template = template_of(tokenizer, tool_call_parser=flag)
    structure = template.reply_structure(replace(ASKED, tool_choice="required"), "")
    marker_ids = template.token_ids(structure.patterns)
    assert sorted(marker_ids) == sorted(tokens)
    text = "[THINK]Hm.[/THINK]" + template.call_format.write([("get_forecast", {"city": "a < b", "days": 2})])
    assert asyncio.run(allows_tokens(structure, tokenizer, marker_ids, text))


def test_a_marker_of_several_tokens_may_be_left_out_as_a_whole(tokenizer_of):
    thought, answer = "<|open|>mull{{ r }}<|shut|>mull<|sep|>", "<|open|>say<|sep|>{{ m.content }}<|shut|>say<|sep|>"
    tokenizer = tokenizer_of(
        source(JSON_IN_TAGS, thought=thought.replace("{{", "<|sep|>{{"), answer=answer),
        ["<|open|>", "<|shut|>", "<|sep|>"],
    )
    template = template_of(tokenizer)
    structure = template.reply_structure(replace(ASKED, tool_choice="required"), "")
    text = "<|open|>say<|sep|><|shut|>say<|sep|>" + template.call_format.write(NOW)
    assert asyncio.run(allows_tokens(structure, tokenizer, template.token_ids(structure.patterns), text))


def test_calls_may_lack_the_markers_of_the_text_before_them(tokenizer_of):
    template = template_of(tokenizer_of(SOURCES["text between markers before calls"]))
    assert parsed(template, '{"name": "now", "arguments": {}}') == ("", "", NOW)


def test_python_calls_are_learnt_from_a_template_that_forgets_the_quotes(tokenizer_of):
    call = "{{ f.name }}(" + EACH + "{{ k }}={{ v }}" + COMMA + "{% endfor %})" + COMMA
    template, expected = template_of(tokenizer_of(source(call, "[", "]"))), {"city": "New York, NY", "days": 3}
    for city in ("New York, NY", '"New York, NY"'):
        assert parsed(template, f"[get_forecast(city={city}, days=3)]") == ("", "", [("get_forecast", expected)])


def test_the_end_of_the_turn_is_no_part_of_a_call_where_only_the_last_answer_lacks_it(tokenizer_of):
    ending = "{{ '<|over|>' if m.role == 'user' or m.tool_calls or not loop.last }}"
    template = template_of(tokenizer_of(source(JSON_IN_TAGS).replace("<|over|>", ending)))
    assert template.call_format.write(NOW).endswith("</do>")


def test_reasoning_ends_with_the_tag_that_the_prompt_opened(tokenizer_of):
    template = template_of(tokenizer_of(source(JSON_IN_TAGS, prompt="<mull_fast>\n")))
    assert parsed(template, "Hm.</mull_fast>Yes.") == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(
    ("prompt", "tokens", "name"),
    [
        ("", [], "hermes"),
        ("", ["<|tool_call_start|>", "<|tool_call_end|>"], "lfm2"),
        ("Use <|tool_call|>.", [], "granite"),
    ],
)
def test_a_template_that_writes_no_calls_keeps_its_tool_prompt(tokenizer_of, prompt, tokens, name):
    template = template_of(tokenizer_of(prompt + NO_CALLS, tokens))
    assert template.call_format.name == name
    assert template.render(ASKED).count("Tells the time.") == 1 and "You can call" not in template.render(ASKED)


def test_a_response_template_reads_what_the_chat_template_does_not_show(tokenizer_of):
    template = template_of(tokenizer_of(NO_CALLS, response_template=SHIPPED))
    assert template.reasoning_parser == "response_template"
    assert parsed(template, "<hm>Hm.</hm>Wait.\n<use now>{}</use>") == ("Hm.", "Wait.", NOW)
    for text in ("<use other>{}</use>", *(f'<use now>{{"a": {rest}</use>' for rest in ("", "NaN}", r'"\ud800"}'))):
        assert parsed(template, text) == ("", text, [])
    assert parsed(template, "So." + "<use x></use>" * 31 + "<use now>{}</use>")[2] == NOW
    assert parsed(template, text := "So." + "<use x></use>" * 32 + "<use now>{}</use>") == ("", text, [])


def test_a_response_template_of_json_in_markers_gives_the_whole_format(tokenizer_of):
    calls = {
        "open": "<u>",
        "close": "</u>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    }
    template = template_of(tokenizer_of(NO_CALLS, response_template=SHIPPED | {"fields": {"tool_calls": calls}}))
    assert template.call_format.write(NOW) == '<u>{"name": "now", "arguments": {}}</u>'


def test_a_response_template_that_is_not_valid_is_refused(tokenizer_of):
    with pytest.raises(ConfigError, match=r"response_template.*tokenizer_config\.json"):
        template_of(tokenizer_of(NO_CALLS, response_template={"fields": {}}))


def test_the_flags_offer_exactly_the_names_that_have_a_meaning():
    calls = {one.name for one in known.CALL_FORMATS} | {*known.CALL_ALIASES, *known.DERIVED_CALLS}
    assert set(get_args(ToolCallParser)) == calls | {"auto", "response_template"}
    reasoning = {one.name for one in known.REASONING_FORMATS} | {*known.OPEN_THINK, *known.OTHER_THINK}
    assert set(get_args(ReasoningParser)) == reasoning | {*known.DERIVED_REASONING, "auto", "none", "response_template"}


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (("step3p5", "step3p5"), "Hm.</think><tool_call><function=now></function></tool_call>"),
        (("pythonic", "kimi"), "◁think▷Hm.◁/think▷[now()]"),
        (("glm", "glm45"), "<think>Hm.</think><tool_call>now\n</tool_call>"),
        (("hunyuan", "hunyuan"), f"<mull>Hm.</mull><do>{json.dumps({'name': 'now', 'arguments': {}})}</do>"),
    ],
)
def test_a_flag_names_a_format_or_leaves_it_to_the_template(tokenizer_of, flags, text):
    template = template_of(tokenizer_of(SOURCES["JSON in tags"]), tool_call_parser=flags[0], reasoning_parser=flags[1])
    assert parsed(template, text) == ("Hm.", "", NOW)


def test_a_flag_that_the_template_cannot_honour_gets_a_warning(tokenizer_of, caplog):
    template_of(tokenizer_of(NO_CALLS), tool_call_parser="hunyuan")
    assert "--tool-call-parser hunyuan needs a chat template that writes calls" in caplog.text
