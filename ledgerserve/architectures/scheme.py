"""How a checkpoint's weights are quantized, as far as its config files say."""

import re
from typing import Literal

import msgspec

WHOLE = 0  # As a `Storage.group`.
ROUNDED = "rounded at load"  # The method of --quantization fp8.
ROUTERS = r".*\.(gate|shared_expert_gate)$"  # An error in their scores sends a token to another expert.

# Values of --quantization that name a method, and those that name a type of number in it.
_OF_METHODS = {"awq": ("awq_marlin", "moe_wna16"), "gptq": ("gptq_marlin", "moe_wna16")}
_OF_NUMBERS = {
    "int8": ("int8", "w8a8_int8"),
    "fp8": ("fp8", "w8a8_fp8"),
    "mxfp4": ("mxfp4",),
    "modelopt fp8": ("modelopt_fp8",),
    "modelopt nvfp4": ("modelopt_fp4", "petit_nvfp4"),
}


class Storage(msgspec.Struct, frozen=True):
    """Of one matrix."""

    number: Literal["int3", "int4", "int8", "fp8", "nvfp4", "mxfp4"]
    group: int = WHOLE  # How many inputs share a scale.
    rows: int = 1  # How many outputs do, with a `group`. Without one, a scale is a row's or the whole matrix's.
    symmetric: bool = True
    act_order: bool = False

    @property
    def bits(self) -> int:
        return int(self.number[-1])

    def __str__(self) -> str:
        sharing = f"blocks of {self.rows} x {self.group}" if self.rows > 1 else f"groups of {self.group}"
        details = {sharing: self.group, "zero points": not self.symmetric, "act-order": self.act_order}
        return ", ".join([self.number, *(detail for detail, holds in details.items() if holds)])


class Rule(msgspec.Struct, frozen=True):
    pattern: str  # Matched at the start of a module's name.
    storage: Storage | None  # None is unquantized.


class Scheme(msgspec.Struct, frozen=True):
    method: str  # As `quant_method` spells it.
    rules: tuple[Rule, ...] = ()  # The first that matches holds.
    zero_offset: int = 0  # What was taken from the zero points before they were stored.

    @property
    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(rule.storage for rule in self.rules if rule.storage))

    def storage_of(self, *names: str) -> Storage | None:
        """Of the module that has these names."""
        return next((rule.storage for rule in self.rules if any(re.match(rule.pattern, name) for name in names)), None)

    def flag_values(self) -> set[str]:
        """Those of --quantization that name it."""
        numbers = {storage.number for storage in self.storages}
        keys = [*numbers, *(f"{self.method} {number}" for number in numbers)]
        mixed = [f"{self.method}_mixed"] if len(numbers) > 1 else []
        by_number = [value for key in keys for value in _OF_NUMBERS.get(key, ())]
        return {self.method, *_OF_METHODS.get(self.method, ()), *by_number, *mixed}

    def __str__(self) -> str:
        return f"{self.method} ({'; '.join(sorted(map(str, self.storages)))})" if self.storages else self.method


FP8_AT_LOAD = Scheme(ROUNDED, (Rule(ROUTERS, None), Rule(r"(model|mtp)\.layers\.", Storage("fp8"))))
