"""Reads a `Scheme` from config.json and the files beside it, so that one which we lack is refused before a download."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from ledgerserve.architectures.files import Size, convert, present, read_json_object
from ledgerserve.architectures.scheme import WHOLE, Rule, Scheme, Storage
from ledgerserve.protocol.errors import ConfigError

T = TypeVar("T")
Json = dict[str, Any]
Group = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]  # -1 is a whole row.

# Where settings may be, and the method of those that name none.
_CONFIG_KEYS = {
    "quantization": "mlx",
    "quantization_config": "an unnamed method",
    "compression_config": "compressed-tensors",
}
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_METHOD_BY_KEY = {  # Old settings have no `quant_method`.
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "load_in_8bit": "bitsandbytes",
    "desc_act": "gptq",
}
_LINEARS, _IN_LAYERS = "(?!.*embed)", "(?!.*(embed|lm_head))"
_NVFP4, _MXFP4 = Storage("nvfp4", 16), Storage("mxfp4", 32)


class _UnknownError(Exception):
    """Says what the method is used with."""


def read_scheme(folder: Path, raw: Json) -> Scheme | None:
    """`raw` is config.json."""
    if not (declared := _declarations(folder, raw)):
        return None
    file, method, _ = declared[0]
    # A tool may write some of its settings only into a file of its own.
    keys = {key: value for _, named, own in declared[::-1] if named == method for key, value in own.items()}
    if method not in _READERS:
        raise ConfigError(
            f"{folder / file} says that the weights are quantized with {method}, which we cannot read. "
            f"Choose a checkpoint that is unquantized, GGUF or of {', '.join(_READERS)}."
        )
    try:
        scheme = _READERS[method](keys)
        for rule in scheme.rules:
            re.compile(rule.pattern)
    except _UnknownError as error:
        raise ConfigError(
            f"{folder / file} says that the weights are quantized with {method} and {error}, which we cannot read. "
            "Choose another checkpoint of the model."
        ) from error
    except (msgspec.ValidationError, re.error) as error:
        raise ConfigError(f"The {method} settings in {folder / file} cannot be used: {error}. Mend it.") from error
    return scheme


def side_files(folder: Path) -> dict[str, Json]:
    return {name: read_json_object(folder / name) for name in _SIDE_FILES if (folder / name).exists()}


def _declarations(folder: Path, raw: Json) -> list[tuple[str, str, Json]]:
    """Each one's file, method and settings. The first decides."""
    found = [("config.json", method, raw[key], f"`{key}`") for key, method in _CONFIG_KEYS.items() if raw.get(key)]
    found += [(name, _SIDE_FILES[name], keys, name) for name, keys in side_files(folder).items()]
    declared = []
    for file, method, value, where in found:
        keys = convert(value, Json, where)
        for nested in ("quantization", "quantization_config"):
            keys = keys | convert(keys.get(nested) or {}, Json, where)
        implied = next((method for key, method in _METHOD_BY_KEY.items() if key in keys), method)
        named = str(keys.get("quant_method") or keys.get("method") or implied).lower()
        named = "modelopt" if named.startswith("modelopt") else named.replace("compressed_", "compressed-")
        declared.append((file, named, present(keys, *keys)))
    return declared


def _read(keys: Json, kind: type[T]) -> T:
    return msgspec.convert(keys, kind, strict=False)


def _require(keys: Json, key: str, *known: object) -> None:
    """It may also be absent."""
    value = keys.get(key)
    if value and (value.lower() if isinstance(value, str) else value) not in known:
        raise _UnknownError(f"`{key}` {value}" if isinstance(value, str | int) else f"a `{key}`")


def _integers(bits: int, *known: int) -> Literal["int3", "int4", "int8"]:
    if bits not in known:
        raise _UnknownError(f"{bits}-bit integers")
    return "int3" if bits == 3 else "int4" if bits == 4 else "int8"


def _named(names: Iterable[str], storage: Storage | None) -> list[Rule]:
    """For modules and all within them. A name may lack its start, and have * for any text."""
    patterns = [re.escape(name).replace(r"\*", ".*") for name in sorted(names)]
    return [Rule(rf"(.*\.)?({'|'.join(patterns)})(\.|$)", storage)] if patterns else []


class _Awq(msgspec.Struct):
    bits: int
    group_size: Group = 128
    modules_to_not_convert: list[str] = []


def _awq(keys: Json) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        _require(keys, key, "gemm")
    if keys.get("backend") == "llm-awq":
        raise _UnknownError("`backend` llm-awq")
    older = {new: keys[old] for old, new in (("w_bit", "bits"), ("q_group_size", "group_size")) if old in keys}
    awq = _read(older | keys, _Awq)
    storage = Storage(_integers(awq.bits, 4), max(awq.group_size, WHOLE), symmetric=False)
    return Scheme(
        "awq", (*_named(awq.modules_to_not_convert, None), *_dynamic(keys, storage), Rule(_IN_LAYERS, storage))
    )


class _Gptq(msgspec.Struct):
    bits: int
    group_size: Group = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False

    def storage(self) -> Storage:
        group, scatters = max(self.group_size, WHOLE), self.desc_act and not self.static_groups
        return Storage(_integers(self.bits, 3, 4, 8), group, symmetric=self.sym, act_order=scatters and group != WHOLE)


def _gptq(keys: Json) -> Scheme:
    for key in ("format", "checkpoint_format"):
        _require(keys, key, "gptq", "gptq_v2")
    _require(keys, "pack_dtype", "int32")
    _require(keys, "is_marlin_format")
    _require(keys, "rotation")
    storage, v2 = (
        _read(keys, _Gptq).storage(),
        str(keys.get("checkpoint_format") or keys.get("format")).lower() == "gptq_v2",
    )
    rules = [*_dynamic(keys, storage), Rule(_LINEARS if keys.get("lm_head") else _IN_LAYERS, storage)]
    return Scheme("gptq", tuple(rules), zero_offset=0 if v2 else 1)


def _dynamic(keys: Json, usual: Storage) -> list[Rule]:
    """GPTQModel's overrides, by pattern: +: changes settings, and -: leaves a module out."""
    usual_keys = {"bits": usual.bits, "group_size": usual.group, "sym": usual.symmetric, "desc_act": usual.act_order}
    return [
        Rule(pattern[2:], None)
        if pattern.startswith("-:")
        else Rule(pattern.removeprefix("+:"), _read(usual_keys | _read(changes, Json), _Gptq).storage())
        for pattern, changes in _read(keys.get("dynamic", {}), Json).items()
    ]


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: Group | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None

    def storage(self, *, packed: bool) -> Storage:
        rows, group = self.block_structure or (1, max(self.group_size or WHOLE, WHOLE))
        if self.type == "int":
            number, act_order = _integers(self.num_bits, 4, 8), self.actorder in (True, "group", "dynamic")
            return Storage(number if packed else "int8", group, rows, self.symmetric, act_order and group != WHOLE)
        if self.num_bits == 8:
            return Storage("fp8", group, rows)
        if self.num_bits != 4 or group not in (16, 32):
            raise _UnknownError(f"{self.num_bits}-bit floats in groups of {group}")
        return _NVFP4 if group == 16 else _MXFP4


class _ConfigGroup(msgspec.Struct):
    targets: list[str]
    weights: _Weights | None = None
    format: str | None = None


class _Compressed(msgspec.Struct):
    config_groups: dict[str, _ConfigGroup] = {}
    format: str = "mixed-precision"
    ignore: list[str] = []
    sparsity_config: Json = {}


_UNPACKED = "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"
_PACKED = "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"


def _compressed_tensors(keys: Json) -> Scheme:
    config = _read(keys, _Compressed)
    _require(keys, "transform_config")
    if (sparsity := config.sparsity_config.get("format", "dense")) != "dense":  # Dense ones only hold many zeros.
        raise _UnknownError(f"the sparsity {sparsity}")
    rules, of_classes = _targeted(config.ignore, None), []
    for group in config.config_groups.values():
        if group.weights is None:
            continue
        layout = group.format or config.format
        _require({"format": layout}, "format", *_UNPACKED, *_PACKED)
        storage, classes = group.weights.storage(packed=layout in _PACKED), {"Linear": _LINEARS, "Embedding": ".*embed"}
        rules += _targeted([target for target in group.targets if target not in classes], storage)
        of_classes += [Rule(pattern, storage) for name, pattern in classes.items() if name in group.targets]
    return Scheme("compressed-tensors", (*rules, *of_classes))


def _targeted(targets: list[str], storage: Storage | None) -> list[Rule]:
    patterns = [Rule(target[3:], storage) for target in targets if target.startswith("re:")]
    return _named((target for target in targets if not target.startswith("re:")), storage) + patterns


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[Size, Size] | None = None
    modules_to_not_convert: list[str] = []
    ignored_layers: list[str] = []


def _fp8(keys: Json) -> Scheme:
    _require(keys, "fmt", "e4m3", "float8_e4m3fn")
    _require(keys, "weight_scale_semantics")  # GPTQModel divides by a tensor that all others multiply by.
    config = _read(keys, _Fp8)
    rows, group = config.weight_block_size or (1, WHOLE)
    left = _named(config.modules_to_not_convert + config.ignored_layers, None)
    return Scheme("fp8", (*left, Rule(_IN_LAYERS, Storage("fp8", group, rows))))


class _Algorithm(msgspec.Struct):
    quant_algo: str | None = None  # None if only the KV is quantized.
    group_size: Size | None = None

    def storage(self) -> Storage | None:
        match self.quant_algo and self.quant_algo.upper():
            case None:
                return None
            case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
                return Storage("fp8")
            case "FP8_PB_WO":
                return Storage("fp8", self.group_size or 128, self.group_size or 128)
            case "NVFP4" | "W4A16_NVFP4":
                return Storage("nvfp4", self.group_size or _NVFP4.group)
        raise _UnknownError(f"`quant_algo` {self.quant_algo}")


class _ModelOpt(_Algorithm):
    exclude_modules: list[str] = []
    ignore: list[str] = []
    quantized_layers: dict[str, _Algorithm] = {}


def _modelopt(keys: Json) -> Scheme:
    config = _read(keys, _ModelOpt)
    if config.quant_algo != "MIXED_PRECISION":
        return Scheme(
            "modelopt", (*_named(config.exclude_modules + config.ignore, None), Rule(_LINEARS, config.storage()))
        )
    names: dict[Storage | None, list[str]] = {}
    for name, algorithm in config.quantized_layers.items():
        names.setdefault(algorithm.storage(), []).append(name)
    return Scheme("modelopt", tuple(rule for storage in names for rule in _named(names[storage], storage)))


def _mxfp4(keys: Json) -> Scheme:
    return Scheme("mxfp4", (Rule(r".*\.experts\.", _MXFP4),))


_READERS: dict[str, Callable[[Json], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
