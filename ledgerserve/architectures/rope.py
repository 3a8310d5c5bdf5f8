"""Rotary embeddings, as config.json describes them."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from ledgerserve.architectures.files import OVERRIDE, Positive, Size, convert, present
from ledgerserve.protocol.errors import ConfigError

_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}
_OTHER_TYPES = {"mrope": "default"}  # Its three axes differ only within an image.
_KEPT = ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta")  # When an override replaces the scaling.
_FORMS = "rope_scaling", "rope_parameters"

Json = dict[str, Any]


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """Rotary embedding parameters, under the names that config.json gives them."""

    rope_type: str = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 10000.0
    original_max_position_embeddings: Size
    partial_rotary_factor: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0  # The share of a head that turns.
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    paired: bool = False  # Neighbouring elements turn together, and not those half the turning part apart.
    frequency_divisors: tuple[Positive, ...] = ()  # For each pair. GGUF files hold Llama 3's scaling in this form.
    short_factor: tuple[Positive, ...] = ()  # Longrope's divisors within the original length,
    long_factor: tuple[Positive, ...] = ()  # and those for a context beyond it,
    long: bool = False  # which then hold at every position.
    llama_4_scaling_beta: Annotated[float, msgspec.Meta(ge=0, le=1e30)] = 0.0  # For a family's `QueryScaling`.

    def for_context(self, length: int | None) -> "Rope":
        """Longrope cannot change its factors when a sequence grows, since keys are cached. So the context decides."""
        is_long = self.rope_type == "longrope" and (length or 0) > self.original_max_position_embeddings
        return msgspec.structs.replace(self, long=is_long)


def read_rope(
    sources: list[Json],
    max_positions: int,
    theta: float,
    head_dim: int,
    turning: float,
    *,
    any_share: bool = False,
    other_types: Mapping[str, str] = {},
) -> Rope:
    """Reads `rope_scaling` beside `rope_theta`, or `rope_parameters`. A later source may use the other form.

    `theta` and `turning` are the family's `rope_theta` and `partial_rotary_factor`. If `turning` is 0 or 1, the
    family's code knows no other, unless `any_share`. `other_types` are its own names for types.
    """
    if not turning:
        return Rope(original_max_position_embeddings=max_positions, partial_rotary_factor=0)
    given = _merged(sources, {"rope_theta": theta, "partial_rotary_factor": turning})
    kind = str(given.get("rope_type", given.get("type", "default")))
    if (kind := {**_OTHER_TYPES, **other_types}.get(kind, kind)) not in _NEEDS:
        raise ConfigError(f"The rope type {kind} is not supported. Choose a model with {', '.join(_NEEDS)}.")
    if any(isinstance(value, dict) for value in given.values()):
        raise ConfigError("This family has no rotary embeddings by layer type. Mend config.json.")
    if given["partial_rotary_factor"] != 1 and turning == 1 and not any_share and kind != "proportional":
        raise ConfigError("This family has no rotary embeddings on part of a head. Choose another model.")
    if missing := [key for key in _NEEDS[kind] if key not in given]:
        raise ConfigError(f"The rope type {kind} needs {', '.join(missing)}. Mend config.json, or use {OVERRIDE}.")
    rope = convert({"original_max_position_embeddings": max_positions} | given | {"rope_type": kind}, Rope, "rope")
    _check_sizes(rope, head_dim)
    if kind in ("yarn", "longrope") and "factor" not in given:
        return msgspec.structs.replace(rope, factor=max_positions / rope.original_max_position_embeddings)
    return rope


def with_default(sources: list[Json], parameters: Json) -> list[Json]:
    """For a family whose `rope_parameters` default as a whole."""
    saved, *later = sources
    if any(saved.get(form) for form in _FORMS):
        return sources
    return [{"rope_parameters": parameters}, {key: saved[key] for key in saved if key not in _FORMS}, *later]


def of_layer_type(source: Json, kind: str) -> Json:
    """Where the parameters are given by layer type, keeps those of one. They are null for a type that it lacks."""
    by_type = (form for form in _FORMS if isinstance(one := source.get(form), dict) and _is_by_type(one))
    return source | {form: source[form].get(kind) for form in by_type}


def _is_by_type(parameters: Json) -> bool:
    return any(key.endswith("_attention") for key in parameters)


def _merged(sources: list[Json], given: Json) -> Json:
    for source in sources:
        if any(form in source for form in _FORMS):
            given = {key: given[key] for key in _KEPT if key in given}
        given |= present(source, *_KEPT)
        given |= present(convert(source.get("rope_parameters") or {}, Json), *_KEPT)
        scaling = convert(source.get("rope_scaling") or source.get("rope_parameters") or {}, Json)
        given |= present(scaling, *scaling) | present(source, "original_max_position_embeddings")
    return given


def _check_sizes(rope: Rope, head_dim: int) -> None:
    turned = head_dim if rope.rope_type == "proportional" else int(head_dim * rope.partial_rotary_factor)
    if turned % 2:
        raise ConfigError(f"Rotary embeddings need an even head size, not {turned}. Mend head_dim in config.json.")
    if (divisors := len(rope.frequency_divisors)) not in (0, turned // 2):
        raise ConfigError(f"The rope has {divisors} factors for {turned // 2} frequencies. Convert the model again.")
    if rope.rope_type == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {turned // 2}:
        raise ConfigError(f"`short_factor` and `long_factor` must have {turned // 2} numbers each. Mend config.json.")
