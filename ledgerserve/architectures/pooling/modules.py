"""The files that sentence-transformers saves beside a model. What would change its result is honoured or refused."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from ledgerserve.architectures.files import Size, read_json_object
from ledgerserve.architectures.layers import SILU, TANH, Activation
from ledgerserve.architectures.pooling.spec import Dense, Mode, Normalize, Pooling
from ledgerserve.protocol.errors import ConfigError

T = TypeVar("T")

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
_ANOTHER = "Choose a model without it."
# The older form of a pooling's config has a switch for each mode. Their results stand in this order.
_SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": None, "Tanh": TANH, "GELU": Activation("gelu"), "SiLU": SILU}
_NO_EFFECT = "unpad_inputs", "module_output_name"


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The library has moved its classes from package to package."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Transformer(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, Any] = {}


class _Pooling(msgspec.Struct):
    pooling_mode: Mode | list[Mode] | None = None
    include_prompt: bool = True


class _OnVectors(msgspec.Struct, kw_only=True):
    module_input_name: str = "sentence_embedding"
    module_output_name: str | None = None


class _Dense(_OnVectors):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class Settings(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None


def read_settings(folder: Path) -> Settings:
    return _read(folder / SETTINGS, Settings)


def with_modules(folder: Path, pooling: Pooling, hidden_size: int) -> Pooling:
    """`pooling` is what holds without the files."""
    transformer, *later = _list_modules(folder)
    if transformer.kind != "Transformer" or transformer.path not in ("", "."):
        raise ConfigError(
            f"{folder / MODULES} begins with {transformer.type} in {transformer.path or '.'}, and only a Transformer "
            "in the model's own folder is supported. Choose another model."
        )
    pooling = _with_transformer(folder, pooling)
    if not pooling.labels:
        if not later or later[0].kind != "Pooling":
            raise _unknown(folder, later[0].type) if later else ConfigError(f"{folder / MODULES} lists no Pooling.")
        modes, pools_prompt = _read_modes(folder / later.pop(0).path / "config.json")
        width = hidden_size * len(modes)
        pooling = replace(pooling, modes=modes, width=width, pools_prompt=pools_prompt, normalizes=False)
    for module in later:
        pooling = _with_stage(folder, pooling, module)
    return pooling


def _list_modules(folder: Path) -> list[_Module]:
    path = folder / MODULES
    try:
        modules = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=list[_Module])
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} cannot be used: {error}. Mend it, or download the model again.") from error
    if not modules or any(Path(one.path).is_absolute() or ".." in Path(one.path).parts for one in modules):
        raise ConfigError(f"{path} must list stages, each inside the model's folder. Mend it.")
    return modules


def _with_transformer(folder: Path, pooling: Pooling) -> Pooling:
    path = next(iter(sorted(folder.glob("sentence_*_config.json"))), folder / "sentence_bert_config.json")
    saved, given = _read(path, _Transformer), _read(path, dict[str, Any])
    others = [key for key in given if given[key] and key not in (*_Transformer.__struct_fields__, *_NO_EFFECT)]
    if saved.transformer_task != ("sequence-classification" if pooling.labels else "feature-extraction"):
        others += ["transformer_task"] * ("transformer_task" in given)
    if "message" in saved.modality_config:  # Every text would first pass the chat template.
        others.append("modality_config.message")
    if others:
        raise ConfigError(f"`{others[0]}` in {path} is not supported. {_ANOTHER}")
    return replace(pooling, longest_input=saved.max_seq_length, lowercases=saved.do_lower_case)


def _read_modes(path: Path) -> tuple[tuple[Mode, ...], bool]:
    given, saved = read_json_object(path), _read(path, _Pooling)
    if unknown := [key for key in given if key.startswith("pooling_mode_") and given[key] and key not in _SWITCHES]:
        raise ConfigError(f"`{unknown[0]}` in {path} is not supported. {_ANOTHER}")
    named = [saved.pooling_mode] if isinstance(saved.pooling_mode, str) else saved.pooling_mode
    return tuple(named or [mode for key, mode in _SWITCHES.items() if given.get(key)] or ["mean"]), saved.include_prompt


def _with_stage(folder: Path, pooling: Pooling, module: _Module) -> Pooling:
    if module.kind == "Dropout":
        return pooling
    path = folder / module.path / "config.json"
    if pooling.labels or module.kind not in ("Dense", "Normalize"):
        raise _unknown(folder, module.type)
    names = _read(path, _OnVectors) if module.path else _OnVectors()
    if {names.module_input_name, names.module_output_name} - {"sentence_embedding", None}:
        raise ConfigError(f"{path} works on something other than the pooled vector, which is not supported. {_ANOTHER}")
    if module.kind == "Normalize":
        return replace(pooling, normalizes=True)
    saved = _convert(path, read_json_object(path), _Dense)
    if saved.in_features != pooling.width:
        raise ConfigError(f"{path} takes {saved.in_features} numbers, and gets {pooling.width}. Mend it.")
    if (function := saved.activation_function.rpartition(".")[2]) not in _ACTIVATIONS:
        raise ConfigError(f"The activation {saved.activation_function} in {path} is not supported. {_ANOTHER}")
    sizes, activation = (saved.in_features, saved.out_features), _ACTIVATIONS[function]
    dense = Dense(f"{module.path}/linear", *sizes, saved.bias, activation, saved.use_residual, module.path)
    stages = (*pooling.stages, *[Normalize(pooling.width)] * pooling.normalizes, dense)
    return replace(pooling, stages=stages, width=dense.outputs, normalizes=False)


def _unknown(folder: Path, stage: str) -> ConfigError:
    return ConfigError(
        f"The stage {stage} in {folder / MODULES} is not supported. Choose a model with one Pooling, "
        "and then only Dense and Normalize."
    )


def _read(path: Path, kind: type[T]) -> T:
    """A file that is missing has the defaults."""
    return _convert(path, read_json_object(path) if path.exists() else {}, kind)


def _convert(path: Path, value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} cannot be used: {error}. Mend it, or choose another model.") from error
