"""The cuda back end's packed weights against the same weights dequantized."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ledgerserve.model_executor.doctor.checks.operations import Trial, compare
from ledgerserve.model_executor.doctor.context import DoctorContext, Finding
from ledgerserve.model_executor.weights.weight import WHOLE_ROW, Encoding, Part, Quantized

_WIDTH = 96
_ENCODINGS = {
    "5-bit weights": Encoding(5, (Part("scales", torch.float16, 32), Part("mins", torch.float16, 32)), zero=16),
    "FP4 weights": Encoding(4, (Part("scales", torch.float8_e4m3fn, 16),), "e2m1"),
    "FP8 weights": Encoding(8, (Part("scales", torch.float32, WHOLE_ROW),), "e4m3"),
}


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in doctor.cuda_setups[:1]:  # They differ only in attention.
        for name, encoding in _ENCODINGS.items():
            finding = compare(doctor, setup, partial(_embed_and_multiply, encoding=encoding))
            yield finding._replace(subject=f"{setup.name}: {name}")


def _embed_and_multiply(trial: Trial, encoding: Encoding) -> Tensor:
    ops, levels = trial.ops, encoding.table()
    codes = torch.randint(len(levels), (_WIDTH, _WIDTH), generator=torch.Generator().manual_seed(0))
    codes[levels[codes].isnan()] = 0
    parts = (trial.randn(_WIDTH, _WIDTH // (part.group or _WIDTH)).to(part.dtype) for part in encoding.parts)
    matrix = ops.matrix(Quantized(encoding, codes.to(torch.uint8), tuple(parts)), None)
    return trial.run(lambda: ops.linear(ops.fed(_WIDTH), matrix, ops.embed(matrix)), _WIDTH, ((5, 1, 2),))
