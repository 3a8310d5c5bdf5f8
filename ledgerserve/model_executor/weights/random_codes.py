"""Dummy weights for a quantized config. They have its encodings, so they take the memory and time of real ones."""

import math
import re

import torch

from ledgerserve.architectures.mtp import MTP_LAYER
from ledgerserve.architectures.scheme import ROUTERS, Scheme
from ledgerserve.architectures.spec import DType
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES, RandomWeights
from ledgerserve.model_executor.weights.formats.common import encoding_for, groups_in
from ledgerserve.model_executor.weights.weight import Encoding, Quantized, Weight


class RandomCodes(RandomWeights):
    def __init__(self, dtype: DType, seed: int, scheme: Scheme, layers: int) -> None:
        super().__init__(dtype, seed)
        of_method = {"awq": torch.float16, "gptq": torch.float16, "compressed-tensors": TORCH_DTYPES[dtype]}
        self._scheme, self._scales = scheme, of_method.get(scheme.method, torch.float32)
        self._next_layer = f"model.layers.{layers}"

    def has(self, name: str) -> bool:
        """Quantized experts are asked for one by one."""
        return ".experts." in name and self.encoding(name) is not None

    def encoding(self, name: str) -> Encoding | None:
        module = name.removesuffix(".weight")
        if module == name or re.match(ROUTERS, module):
            return None
        in_wrappers = module.replace("model.", "model.language_model.", 1), f"language_model.{module}"
        storage = self._scheme.storage_of(module, *in_wrappers, module.replace(MTP_LAYER, self._next_layer))
        return encoding_for(storage, self._scales) if storage else None

    def read(self, name: str, shape: tuple[int, ...], *, lazily: bool) -> Weight:
        if len(shape) != 2 or (encoding := self.encoding(name)) is None:
            return super().read(name, shape, lazily=lazily)
        (outputs, inputs), middle = shape, 2 ** (encoding.bits - 1)
        levels = encoding.table() - (middle if encoding.levels == "integer" and not encoding.zero else 0)
        usable = torch.isin(-levels, levels).nonzero()[:, 0]  # So that the mean is 0.
        drawn = torch.randint(len(usable), (min(outputs * inputs, self._BLOCK),), generator=self._generator(name))
        scale = 2 ** round(-math.log2(levels[usable].std() * math.sqrt(inputs)))
        values = {"zero_points": middle, "scales": scale}
        if any(part.role == "super_scales" for part in encoding.parts):
            values = {"scales": 1, "super_scales": scale}
        parts = tuple(
            torch.full((outputs, groups_in(inputs, part.group)), values[part.role], dtype=part.dtype)
            for part in encoding.parts
        )
        groups = None
        if encoding.scattered:  # Alike for the matrices that read one input.
            groups = (torch.randperm(inputs, generator=self._generator("")) // encoding.parts[0].group).int()
        return Quantized(encoding, self._repeated(usable[drawn].byte(), shape), parts, groups)
