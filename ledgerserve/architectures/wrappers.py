"""Models that also see images, and may hold a text model of any family. We serve that one.

A wrapper with a text model of its own kind is in that family's `model_types` instead.
"""

from typing import Any, NamedTuple

from ledgerserve.architectures.files import convert, present

_TEXT_TYPE = "text_config.model_type"


class Wrapper(NamedTuple):
    name: str  # For people.
    architecture: str
    text_type: str  # Unless `text_config` names another.
    ties_head: bool = False  # Unless config.json says.


WRAPPERS = {
    "idefics3": Wrapper("Idefics3, SmolVLM", "Idefics3ForConditionalGeneration", "llama"),
    "kimi_k25": Wrapper("Kimi K2.5", "KimiK25ForConditionalGeneration", "deepseek_v3", ties_head=True),
    "mistral3": Wrapper("Mistral 3", "Mistral3ForConditionalGeneration", "mistral", ties_head=True),
    "smolvlm": Wrapper("SmolVLM2", "SmolVLMForConditionalGeneration", "llama"),
}


def text_model(raw: dict[str, Any]) -> dict[str, Any]:
    """Any wrapper nests the keys that we need. They come to the top, under the wrapper's names."""
    text = convert(raw.get("text_config") or {}, dict[str, Any], "`text_config`")
    nested = raw | present(text, *text) | present(raw, "architectures", "model_type")
    # A null is a value: for Mistral's `sliding_window` it means none, and not the default.
    nested |= {key: None for key in text if key not in nested}
    wrapper = wrapper_of(raw)
    if raw.get("tie_word_embeddings", wrapper and wrapper.ties_head) and text:
        nested["tie_word_embeddings"] = True
    return nested | ({_TEXT_TYPE: text["model_type"]} if text.get("model_type") else {})


def wrapper_of(raw: dict[str, Any]) -> Wrapper | None:
    return WRAPPERS.get(str(raw.get("model_type")))


def text_type(raw: dict[str, Any]) -> object:
    """The `model_type` that chooses the family, for what `text_model` gave."""
    kind = raw.get(_TEXT_TYPE, wrapper.text_type) if (wrapper := wrapper_of(raw)) else raw.get("model_type")
    return "deepseek_v3" if kind == "kimi_k2" else kind
