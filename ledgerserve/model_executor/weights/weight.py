"""A weight is a tensor of floats, or a `Quantized` matrix. Every quantized format decodes into that one form."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ledgerserve.protocol.errors import ConfigError

Levels = Literal["integer", "e2m1", "iq4", "e4m3"]
Role = Literal["zero_points", "scales", "super_scales", "mins", "super_mins"]

LEAST_GROUP = 16
WHOLE_ROW = 0  # As a `Part.group`.
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_TABLES = {
    "e2m1": (*_E2M1, *(-level for level in _E2M1)),
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}
_WIDENED_AT_ONCE = 1 << 20


class Part(NamedTuple):
    """Numbers that go with the codes: in each row, one for every `group` inputs. The last group may be short."""

    role: Role
    dtype: torch.dtype
    group: int


@dataclass(frozen=True)
class Encoding:
    """A weight is (level of its code - zero_points) * scales * super_scales - mins * super_mins.

    Only `scales` must be there. Any other factor that is left out is 1, and any other term 0.
    """

    bits: int  # Of a code.
    parts: tuple[Part, ...]
    levels: Levels = "integer"
    zero: int = 0  # The integer code that stands for 0.
    scattered: bool = False  # Whether a table says which group each input is in, as in GPTQ's act-order.
    spread: int = 0  # For some of a row's scattered inputs: how many groups they are spread over.

    def table(self) -> Tensor:
        """The level of each code, in float32."""
        if self.levels == "integer":
            return torch.arange(2**self.bits, dtype=torch.float32) - self.zero
        if self.levels == "e4m3":
            return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        return torch.tensor(_TABLES[self.levels], dtype=torch.float32)

    def for_inputs(self, name: str, ranges: Sequence[range], inputs: int) -> "Encoding":
        """For some of a row's `inputs`. A group that they cut becomes several with the same numbers."""
        if self.scattered:
            return replace(self, spread=self.spread or math.ceil(inputs / (self.parts[0].group or inputs)))
        ends = [span.stop for span in ranges if not (span is ranges[-1] and span.stop == inputs)]
        step = math.gcd(*(span.start for span in ranges), *ends)
        parts = tuple(part._replace(group=part.group and math.gcd(part.group, step)) for part in self.parts)
        for old, new in zip(self.parts, parts, strict=True):
            if new.group != old.group and new.group % LEAST_GROUP:
                remedy = ", or an --ep-size as large, which leaves each expert whole" * (".experts." in name)
                raise ConfigError(
                    f"{name} is quantized in groups of {old.group} inputs, and a rank's share of "
                    f"{sum(map(len, ranges))} would cut them. Give another --tp-size{remedy}."
                )
        return replace(self, parts=parts)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix on its way from a file to a back end, which packs the codes again. Tensors may have any strides."""

    encoding: Encoding
    codes: Tensor  # uint8 [outputs, inputs]
    parts: tuple[Tensor, ...]  # [outputs, groups], as `encoding.parts` lists them.
    groups: Tensor | None = None  # int32 [inputs], if `encoding.scattered`.

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def rows(self, index: Tensor | slice) -> "Quantized":
        return replace(self, codes=self.codes[index], parts=tuple(part[index] for part in self.parts))

    def columns(self, name: str, ranges: Sequence[range]) -> "Quantized":
        encoding, codes = self.encoding.for_inputs(name, ranges, self.shape[1]), _take(self.codes, ranges, 1)
        if self.groups is not None:
            return Quantized(encoding, codes, self.parts, _take(self.groups, ranges, 0))
        kept = _take(torch.arange(self.shape[1]), ranges, 0)
        parts = tuple(
            values[:, kept[:: new.group] // old.group] if old.group else values
            for values, old, new in zip(self.parts, self.encoding.parts, encoding.parts, strict=True)
        )
        return Quantized(encoding, codes, parts)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A few rows at a time, since the arithmetic is in float32."""
        result, count = torch.empty(self.shape, dtype=dtype), max(_WIDENED_AT_ONCE // self.shape[1], 1)
        for first in range(0, len(result), count):
            result[first : first + count] = self.rows(slice(first, first + count))._values()
        return result

    def _values(self) -> Tensor:
        of, levels = dict(self._for_each_input()), self.encoding.table()[self.codes.int()]
        scaled = (levels - of.get("zero_points", 0)) * (of["scales"] * of.get("super_scales", 1))
        return scaled - of["mins"] * of.get("super_mins", 1) if "mins" in of else scaled

    def _for_each_input(self) -> Iterator[tuple[Role, Tensor]]:
        for part, values in zip(self.encoding.parts, self.parts, strict=True):
            if part.group == WHOLE_ROW:
                yield part.role, values.float()
            elif self.groups is not None:
                yield part.role, values.float()[:, self.groups]
            else:
                yield part.role, values.float().repeat_interleave(part.group, 1)[:, : self.shape[1]]


Weight = Tensor | Quantized


def encoding_of(weight: Weight) -> Encoding | None:
    return weight.encoding if isinstance(weight, Quantized) else None


def widen(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.dequantize(dtype) if isinstance(weight, Quantized) else weight.to(dtype)


def sliced(name: str, weight: Weight, ranges: Sequence[range], axis: int) -> Weight:
    """These ranges, joined in their order."""
    if isinstance(weight, Tensor):
        return _take(weight, ranges, axis)
    if axis:
        return weight.columns(name, ranges)
    parts = tuple(_take(part, ranges, 0) for part in weight.parts)
    return replace(weight, codes=_take(weight.codes, ranges, 0), parts=parts)


def can_join(first: Weight, second: Weight) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor) or first.encoding != second.encoding:
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    return first.groups is None or second.groups is None or torch.equal(first.groups, second.groups)


def joined(weights: Sequence[Weight]) -> Weight:
    """The outputs side by side, of weights that `can_join`."""
    if len(weights) == 1:
        return weights[0]
    if not (quantized := [weight for weight in weights if isinstance(weight, Quantized)]):
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    parts = tuple(map(torch.cat, zip(*(weight.parts for weight in quantized), strict=True)))
    return replace(quantized[0], codes=torch.cat([weight.codes for weight in quantized]), parts=parts)


def _take(tensor: Tensor, ranges: Sequence[range], axis: int) -> Tensor:
    return torch.cat([tensor[(slice(None),) * axis + (slice(s.start, s.stop, s.step),)] for s in ranges], axis)
