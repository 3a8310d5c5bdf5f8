"""The cuda back end's packed weights against the same weights dequantized."""

from collections.abc import Iterator
from functools import partial

import torch

from ledgerserve.model_executor.backends.trials.operations import packed
from ledgerserve.model_executor.backends.trials.trial import Steps
from ledgerserve.model_executor.doctor.context import DoctorContext, Finding
from ledgerserve.model_executor.weights.weight import WHOLE_ROW, Encoding, Part

_ENCODINGS = {
    "5-bit weights": Encoding(5, (Part("scales", torch.float16, 32), Part("mins", torch.float16, 32)), zero=16),
    "FP4 weights": Encoding(4, (Part("scales", torch.float8_e4m3fn, 16),), "e2m1"),
    "FP8 weights": Encoding(8, (Part("scales", torch.float32, WHOLE_ROW),), "e4m3"),
}


def check(doctor: DoctorContext, steps: Steps = ((5, 1, 2), (40, 1, 1), (600, 1, 1))) -> Iterator[Finding]:
    """The steps reach each size of tile."""
    for setup in doctor.cuda_setups[:1]:  # They differ only in attention.
        for name, encoding in _ENCODINGS.items():
            finding = doctor.compare(setup, partial(packed, encoding=encoding, steps=steps))
            yield finding._replace(subject=f"{setup.name}: {name}")
