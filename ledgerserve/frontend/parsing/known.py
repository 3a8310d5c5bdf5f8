"""Formats by name, for the two parser flags and for templates that do not show how their model writes.

A format that is derived from a template takes the name, spellings and variants of the first one here that reads it.
"""

from dataclasses import replace

from ledgerserve.frontend.parsing.formats import Pairs, ReasoningFormat, ToolCallFormat

_OBJECT = '{"name": "$name", "arguments": '
_ARG_TAGS = Pairs("<arg_key>$key</arg_key><arg_value>", "</arg_value>")
_PARAMETERS = Pairs('<parameter name="$key">', "</parameter>\n")
_PYTHON = Pairs("$key=", separator=", ", quote='"', inner_quote="'")


def _objects(name: str, opener: str, closer: str = "") -> ToolCallFormat:
    return ToolCallFormat(name=name, head=opener + _OBJECT, tail="}" + closer, separator="\n")


def _list(name: str, opener: str, closer: str = "", head: str = _OBJECT) -> ToolCallFormat:
    return ToolCallFormat(name=name, begin=opener + "[", head=head, tail="}", separator=", ", end="]" + closer)


def _invokes(name: str, section: str, prefix: str = "", pairs: Pairs = _PARAMETERS) -> ToolCallFormat:
    head, tail = f'<{prefix}invoke name="$name">\n', f"</{prefix}invoke>\n"
    return ToolCallFormat(name=name, begin=f"<{section}>\n", head=head, pairs=pairs, tail=tail, end=f"</{section}>")


def _dsml(name: str, prefix: str, section: str) -> ToolCallFormat:
    words = dict.fromkeys(("integer", "number", "boolean", "null", "array", "object"), "false") | {"string": "true"}
    pairs = Pairs(f'<{prefix}parameter name="$key" string="$type">', f"</{prefix}parameter>\n", type_words=words)
    return _invokes(name, prefix + section, prefix, pairs)


def _deepseek(name: str, head: str, tail: str, separator: str) -> ToolCallFormat:
    begin, end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    head, tail = f"<｜tool▁call▁begin｜>{head}", f"{tail}<｜tool▁call▁end｜>"
    return ToolCallFormat(name=name, begin=begin, head=head, tail=tail, separator=separator, end=end)


def _harmony(head: str) -> ToolCallFormat:
    separator = "<|end|><|start|>assistant"
    return ToolCallFormat(name="gpt-oss", head=head, separator=separator, turn_end="<|call|>")


HERMES = _objects("hermes", "<tool_call>\n", "\n</tool_call>")
_LLAMA3 = ToolCallFormat(
    name="llama3", head='{"name": "$name", "parameters": ', tail="}", separator="; ", one_call_per_message=True
)
_MISTRAL = ToolCallFormat(name="mistral", head="[TOOL_CALLS]$name[ARGS]", has_short_ids=True)
_MISTRAL_ID = replace(_MISTRAL, head="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]")
_MISTRAL_BARE = replace(_MISTRAL, head="[TOOL_CALLS]$name")
_MISTRAL_LIST = replace(_list("mistral", "[TOOL_CALLS]"), has_short_ids=True)
_KIMI = ToolCallFormat(
    name="kimi_k2",
    begin="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    end="<|tool_calls_section_end|>",
)
_GLM47 = ToolCallFormat(name="glm47", head="<tool_call>$name", pairs=_ARG_TAGS, tail="</tool_call>", variants=(HERMES,))
_PYTHONIC = ToolCallFormat(name="pythonic", begin="[", head="$name(", pairs=_PYTHON, tail=")", separator=", ", end="]")

CALL_FORMATS = (
    HERMES,
    ToolCallFormat(
        name="qwen3_coder",
        head="<tool_call>\n<function=$name>\n",
        pairs=Pairs("<parameter=$key>\n", "\n</parameter>\n"),
        tail="</function>\n</tool_call>",
        separator="\n",
        variants=(HERMES,),
    ),
    replace(_LLAMA3, spellings=(replace(_LLAMA3, begin="<|python_tag|>"),)),
    replace(_MISTRAL, spellings=(_MISTRAL_ID,), variants=(_MISTRAL_LIST, _MISTRAL_BARE)),
    replace(_MISTRAL_ID, spellings=(_MISTRAL,), variants=(_MISTRAL_LIST, _MISTRAL_BARE)),
    replace(
        _MISTRAL_LIST,
        spellings=(replace(_MISTRAL_LIST, begin="[TOOL_CALLS] ["),),
        variants=(_MISTRAL, _MISTRAL_ID, _MISTRAL_BARE),
    ),
    replace(
        _GLM47,
        name="glm45",
        head="<tool_call>$name\n",
        pairs=Pairs("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n"),
        separator="\n",
    ),
    _GLM47,
    replace(_GLM47, name="iquest_q1", head="<iquest_tool_call>$name", tail="</iquest_tool_call>", variants=()),
    _deepseek("deepseekv3", "function<｜tool▁sep｜>$name\n```json\n", "\n```", "\n"),
    _deepseek("deepseekv31", "$name<｜tool▁sep｜>", "", ""),
    _dsml("deepseekv32", "｜DSML｜", "function_calls"),
    _dsml("deepseekv4", "｜DSML｜", "tool_calls"),
    _dsml("deepseekv41", "｜DSML｜ ", "calls"),
    _dsml("gigachat35", "｜GCML｜", "tool_calls"),
    replace(_KIMI, variants=(replace(_KIMI, head=_KIMI.head.replace("functions.", "")),)),
    _invokes("minimax-m2", "minimax:tool_call"),
    _invokes("dots", "dots_function_call"),
    # The template puts the recipient before the channel, and the model after it.
    replace(
        _harmony(" to=functions.$name<|channel|>commentary json<|message|>"),
        spellings=(_harmony("<|channel|>commentary to=functions.$name <|constrain|>json<|message|>"),),
        variants=(
            _harmony("to=functions.$name$any<|message|>"),
            _harmony("<|channel|>$type to=functions.$name$any<|message|>"),
        ),
    ),
    ToolCallFormat(
        name="gemma4",
        head="<|tool_call>call:$name{",
        pairs=Pairs("$key:", separator=",", quote='<|"|>', inner_quote='<|"|>', is_sorted=True),
        tail="}<tool_call|>",
    ),
    replace(_PYTHONIC, name="lfm2", begin="<|tool_call_start|>[", end="]<|tool_call_end|>"),
    replace(_PYTHONIC, spellings=(replace(_PYTHONIC, begin="<|python_start|>[", end="]<|python_end|>"),)),
    _list("apertus2509", "<|tools_prefix|>", "<|tools_suffix|>", '{"$name": '),
    _list(
        "cohere_command4",
        "<|START_ACTION|>",
        "<|END_ACTION|>",
        '{"tool_call_id": "$index", "tool_name": "$name", "parameters": ',
    ),
    _list("granite", "<|tool_call|>"),
    _list("phi4", "<|tool_call|>", "<|/tool_call|>"),
    _objects("interns1", "<|action_start|> <|plugin|>\n", "<|action_end|>"),
    _objects("gigachat3", "<|function_call|>"),
    ToolCallFormat(
        name="minicpm5",
        head='<function name="$name">',
        pairs=Pairs('<param name="$key">', "</param>", inner_quote="'", has_cdata=True),
        tail="</function>",
        separator="\n",
    ),
    ToolCallFormat(
        name="step3",
        begin="<｜tool_calls_begin｜>\n",
        head='<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="$name">\n',
        pairs=Pairs('<steptml:parameter name="$key">', "</steptml:parameter>\n"),
        tail="</steptml:invoke><｜tool_call_end｜>\n",
        end="<｜tool_calls_end｜>",
    ),
)
CALL_ALIASES = (
    dict.fromkeys(("qwen", "qwen25", "trinity"), "hermes")
    | dict.fromkeys(("mimo", "nanbeige", "step3p5"), "qwen3_coder")
    | dict.fromkeys(("glm", "ling3", "poolside_v1"), "glm45")
    | {"spark25": "glm47"}
)
# Their markers change between releases of the model, or are learnt well enough: these names mean what `auto` does.
DERIVED_CALLS = ("beam", "hunyuan", "inkling", "k2_horizon", "kimi_k3", "minimax-m3", "muse")

THINK = ReasoningFormat("qwen3", "<think>", "</think>")
REASONING_FORMATS = (
    THINK,
    ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
    ReasoningFormat("kimi", "◁think▷", "◁/think▷"),
    ReasoningFormat("gemma4", "<|channel>thought", "<channel|>"),
    ReasoningFormat("minimax-m3", "<mm:think>", "</mm:think>"),
    ReasoningFormat("apertus2509", "<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningFormat("k2_horizon", "<ifm|think>", "</ifm|think>"),
    ReasoningFormat("cohere_command4", "<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningFormat("kimi_k3", "<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ReasoningFormat(
        "gpt-oss",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_starts=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",  # What the model tells the user before a call.
        ),
        answer_end="<|return|>",
    ),
)
# `<think>` under other names. With the first group, a reply begins inside the reasoning unless the prompt closed it.
OPEN_THINK = ("deepseek-r1", "qwen3-thinking", "minimax", "minimax-append-think", "step3", "step3p5", "gigachat35")
OTHER_THINK = (
    *("deepseek-v3", "deepseek-v4", "deepseek-v41", "dots", "glm45", "granite_thinking_parser", "interns1"),
    *("iquest_q1", "kimi_k2", "ling3", "mimo", "nanbeige", "nemotron_3", "poolside_v1"),
)
DERIVED_REASONING = ("beam", "hunyuan", "inkling", "muse")
