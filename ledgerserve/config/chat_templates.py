"""The chat templates that SGLang has built in and --chat-template takes by name. They give its prompts."""

import json
from pathlib import Path
from typing import NamedTuple

from ledgerserve.protocol.errors import ConfigError

_BODY = """
{%- set has_system = messages and messages[0].role == "system" -%}
{%- set instructions = messages[0].content if has_system else default_system -%}
{{- system[0] ~ instructions ~ system[1] if instructions or without_system is none else without_system -}}
{%- for message in messages[1 if has_system else 0:] -%}
    {%- if message.role not in ("user", "assistant") -%}
        {{- raise_exception("Only the first message may have another role than user or assistant.") -}}
    {%- endif -%}
    {%- set turn = assistant if message.role == "assistant" else user -%}
    {{- turn[0] if joins_first is false or not loop.first -}}
    {{- (message.content | trim if trims else message.content) ~ turn[1] -}}
{%- endfor -%}
{{- assistant[0].rstrip(" ") if add_generation_prompt -}}
"""


class Builtin(NamedTuple):
    """In each kind of turn, {} stands for its text."""

    system: str
    user: str
    assistant: str
    stops: tuple[str, ...] = ()
    default_system: str = ""
    without_system: str | None = None  # In place of a system turn that would be empty.
    joins_first: bool = False  # The first turn has no opening of its own.
    trims: bool = False

    def jinja(self) -> str:
        turns = {role: getattr(self, role).split("{}") for role in ("system", "user", "assistant")}
        values = {name: json.dumps(value) for name, value in (self._asdict() | turns).items() if name != "stops"}
        lines = (f"{{%- set {name} = {'none' if value == 'null' else value} -%}}" for name, value in values.items())
        return "\n".join(lines) + _BODY


def _with_headers(turn: str, *stops: str) -> Builtin:
    system, user, assistant = (turn.replace("ROLE", role) for role in ("system", "user", "assistant"))
    return Builtin(system, user, assistant, stops)


def _with_inst(system: str, *stops: str) -> Builtin:
    stops = "[INST]", "[/INST]", *stops
    return Builtin(system, "[INST] {} ", "[/INST] {} </s><s>", stops, without_system="[INST] ", joins_first=True)


_HELPFUL = "You are a helpful assistant."
_CHATML = _with_headers("<|im_start|>ROLE\n{}<|im_end|>\n", "<|endoftext|>", "<|im_end|>")._replace(
    default_system=_HELPFUL
)
_LLAMA_3 = _with_headers(
    "<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>", "<|end_of_text|>", "<|eot_id|>"
)._replace(
    default_system="You are a helpful language and vision assistant. You are able to understand the visual content "
    "that the user provides, and assist the user with a variety of tasks using natural language.",
    without_system="",
    trims=True,
)
BUILTINS = {
    "chatml": _CHATML,
    "chatml-llava": _CHATML,
    "qwen2-vl": _CHATML._replace(stops=("<|im_end|>",), without_system=""),
    "llama-2": _with_inst("[INST] <<SYS>>\n{}\n<</SYS>>\n\n", "<<SYS>>", "<</SYS>>"),
    "mistral": _with_inst("[SYSTEM_PROMPT]\n{}\n[/SYSTEM_PROMPT]\n\n", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "llama_3_vision": _LLAMA_3,
    "llava_llama_3": _LLAMA_3,
    "llama-4": _with_headers(
        "<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>", "<|end_of_text|>", "<|eot|>", "<|eom|>"
    )._replace(without_system="", trims=True),
    "gemma-it": Builtin(
        "<start_of_turn>user\n{}\n\n",
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>model\n{}<end_of_turn>\n",
        ("<end_of_turn>",),
        default_system=_HELPFUL,
        joins_first=True,
    ),
    "phi-4-mm": Builtin("{}", "<|user|>{}<|end|>", "<|assistant|>{}<|end|>", ("<|end|>",)),
    "vicuna_v1.1": Builtin(
        "{} ",
        "USER: {} ",
        "ASSISTANT: {}</s>",
        default_system="A chat between a curious user and an artificial intelligence assistant. The assistant gives "
        "helpful, detailed, and polite answers to the user's questions.",
    ),
}


def builtin_template(name: str | None) -> Builtin | None:
    """None for a file, which wins over a name. What could only be a name, and is none, is refused."""
    if name is None or (path := Path(name).expanduser()).exists():
        return None
    if name not in BUILTINS and path.stem == name:
        raise ConfigError(f"--chat-template {name} is no file or built-in name. Choose from {', '.join(BUILTINS)}.")
    return BUILTINS.get(name)
