"""adapter_config.json. An option is honoured, matters only in training, or is refused by name."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import regex

from ledgerserve.architectures.files import Size, read_json_object
from ledgerserve.protocol.errors import ConfigError

CONFIG = "adapter_config.json"
MERGE = "Merge it into the model with PEFT's merge_and_unload, and serve that."

_Alpha = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
_MATCH_TIMEOUT_S = 1.0
# They change nothing in a trained adapter's results, or only together with an option or a tensor that is refused.
_INERT = {
    *("auto_mapping", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("lora_dropout", "velora_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    "bias",  # Trained biases are tensors of the file.
    "fan_in_fan_out",  # PEFT overrules it for the layers that we adapt.
}
# The others change the base's weights, and the adapter is then of no use without that change.
_PLAIN_INITIALIZATIONS = "true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"


class Options(msgspec.Struct, kw_only=True, frozen=True):
    """Those that are honoured, with PEFT's defaults. A `module` is named as in the adapter's file."""

    peft_type: str = "LORA"
    task_type: str = "CAUSAL_LM"
    base_model_name_or_path: str = ""
    init_lora_weights: bool | str = True
    r: Size = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Size] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    target_modules: str | list[str] = "all-linear"
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return self.rank_pattern.get(_first_match(self.rank_pattern, module), self.r)

    def scale(self, module: str) -> float:
        alpha, rank = (
            self.alpha_pattern.get(_first_match(self.alpha_pattern, module), self.lora_alpha),
            self.rank(module),
        )
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def excluding(self, module: str) -> str | None:
        """The option by which PEFT would leave this module without an adapter."""
        targets, layers = self.target_modules, self.layers_to_transform
        if _names(self.exclude_modules, module):
            return "exclude_modules"
        if targets != "all-linear" and not _names(targets, module):
            return "target_modules"
        if isinstance(targets, str) or module in targets or layers == []:
            return None
        return (
            None if self._layer(module) in ([layers] if isinstance(layers, int) else layers) else "layers_to_transform"
        )

    def _layer(self, module: str) -> int | None:
        given = self.layers_pattern or "[^.]*"
        patterns = [given] if isinstance(given, str) else given
        found = (_match(rf"(?:.*?\.)??{pattern}\.(?P<layer>\d+)\..*", module) for pattern in patterns)
        return next((int(match["layer"]) for match in found if match), None)


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def read_options(folder: Path) -> Options:
    path = folder / CONFIG
    if not is_adapter(folder):
        raise ConfigError(f"There is no {path}. Name the folder that PEFT's save_pretrained wrote.")
    given = {name: value for name, value in read_json_object(path).items() if value is not None}
    if (kind := given.get("peft_type", "LORA")) != "LORA":
        raise ConfigError(f"`peft_type` is {kind} in {path}, and only LORA is supported. {MERGE}")
    try:
        options = msgspec.convert(given, Options, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} cannot be used: {error}. Mend it.") from error
    _refuse_others(given, path)
    if options.task_type not in ("CAUSAL_LM", "FEATURE_EXTRACTION"):
        raise ConfigError(f"`task_type` {options.task_type} in {path} is not supported. {MERGE}")
    if str(options.init_lora_weights).lower() not in _PLAIN_INITIALIZATIONS:
        raise ConfigError(
            f"`init_lora_weights` {options.init_lora_weights} in {path} is not supported: it changes the base's "
            "weights. Save the adapter with `path_initial_model_for_weight_conversion`, or merge it into the model."
        )
    return options


def base_model(folder: Path) -> str:
    """The path or the hub's name of the model that it was trained on."""
    if not (name := read_options(folder).base_model_name_or_path):
        raise ConfigError(
            f"{folder / CONFIG} has no `base_model_name_or_path`. Serve the base model, with --lora-paths {folder}."
        )
    return name


def _refuse_others(given: dict[str, Any], path: Path) -> None:
    """Every variant of LoRA is off when its option is false or empty, so this covers those of later releases too."""
    for name, value in given.items():
        if value and name not in _INERT and name not in Options.__struct_fields__:
            raise ConfigError(f"`{name}` in {path} is not supported. {MERGE}")


def _names(modules: str | list[str], module: str) -> bool:
    if isinstance(modules, str):
        return bool(_match(modules, module))
    return any(f".{module}".endswith(f".{name}") for name in modules)


def _first_match(patterns: Iterable[str], module: str) -> str:
    return next((pattern for pattern in patterns if _match(rf"(.*\.)?({pattern})", module)), module)


def _match(pattern: str, module: str) -> regex.Match[str] | None:
    try:
        return regex.fullmatch(pattern, module, timeout=_MATCH_TIMEOUT_S)
    except (regex.error, TimeoutError) as error:
        raise ConfigError(f"{CONFIG} has a pattern that cannot be used, {pattern[:200]}: {error}. Mend it.") from error
