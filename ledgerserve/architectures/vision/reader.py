"""Finds a model's vision tower, or the reason why it takes no images. Without one, a model still serves text."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ledgerserve.architectures.files import convert, read_config, read_json_object
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.architectures.vision import qwen, siglip
from ledgerserve.architectures.vision.spec import VisionSpec
from ledgerserve.architectures.vision.tower import Given, Tower, read_settings
from ledgerserve.architectures.wrappers import text_model
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

_KINDS = (siglip.Idefics3, siglip.SmolVlm, siglip.Gemma3, qwen.Qwen2Vl, qwen.Qwen25Vl, qwen.Qwen3Vl, qwen.Qwen35)
TOWERS: dict[str, type[Tower]] = {name: kind for kind in _KINDS for name in kind.model_types}


def with_vision(spec: ModelSpec, folder: Path, config: Config) -> ModelSpec:
    """For the model that is served. Drafts have none, and new weights go into the tower that is there."""
    raw = {} if is_gguf(folder) else text_model(read_config(folder)) | text_model(config.json_model_override_args or {})
    try:
        return replace(spec, vision=_read(spec, folder, raw, config))
    except ConfigError as error:
        return without_vision(spec, str(error), config, warns="vision_config" in raw and config.most_images > 0)


def without_vision(spec: ModelSpec, why: str, config: Config, *, warns: bool = True) -> ModelSpec:
    if flag := config.image_flag:
        raise ConfigError(f"{flag} is about images, and this server cannot take them as it is set up. {why}")
    warnings = (f"Requests with images will be refused. {why}",) * warns
    return replace(spec, vision=None, no_vision=why, warnings=spec.warnings + warnings)


def _read(spec: ModelSpec, folder: Path, raw: dict[str, Any], config: Config) -> VisionSpec:
    if is_gguf(folder):
        raise ConfigError("A GGUF file holds only a text model, and projector files are not read.")
    if not raw.get("vision_config"):
        raise ConfigError("The model has no vision tower.")
    if spec.pooling:
        raise ConfigError("A model that embeds or classifies takes only text.")
    if not config.most_images:
        raise ConfigError("--limit-mm-data-per-request allows none.")
    if spec.implementation != "native":
        raise ConfigError("The model runs on transformers' code, where only text is served.")
    if (kind := TOWERS.get(spec.model_type)) is None:
        raise ConfigError(f"The vision tower of {spec.architecture} is not supported.")
    asked = config.mm_process_config.image if config.mm_process_config else {}
    if unknown := sorted(asked.keys() - set(kind.tunable)):
        raise ConfigError(
            f"Its image processor has no setting {unknown[0]} here. It takes {', '.join(kind.tunable) or 'none'}."
        )
    vision = convert(raw["vision_config"], kind, "`vision_config`").spec(Given(raw, spec, _processor(folder), asked))
    if vision.width % ((4 if vision.rope_theta else 2) * vision.heads):
        raise ConfigError(f"The vision tower's width {vision.width} does not suit its {vision.heads} heads.")
    if vision.both_ways and config.disaggregation_mode != "null":
        raise ConfigError(
            f"The tokens of an image see each other in {spec.architecture}, so --disaggregation-mode cannot cut a "
            "prompt inside one."
        )
    return vision


def _processor(folder: Path) -> dict[str, Any]:
    """In transformers' order."""
    nested, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    if nested.exists() and (settings := read_json_object(nested).get("image_processor")):
        return read_settings(settings, dict[str, Any])
    if not own.exists():
        raise ConfigError(f"The model has no {own.name}, which says how to prepare images.")
    return read_json_object(own)
