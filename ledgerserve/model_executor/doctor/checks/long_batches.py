"""The cuda back end's fast paths, on batches that are large enough to take them, and experts in a whole model."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ledgerserve.architectures.layers import Routing
from ledgerserve.model_executor.backends.trials import operations
from ledgerserve.model_executor.backends.trials.trial import Operation
from ledgerserve.model_executor.doctor.checks.generation import check_model
from ledgerserve.model_executor.doctor.context import DENSE, HYBRID, DoctorContext, Finding, Setup

LONG_ROW, ROWS = 2000, 64
WIDE = DENSE | {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4096}
_STATES = HYBRID | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "max_position_embeddings": 4096}
# Every token takes every expert, so rounding changes no choice.
_EXPERTS = HYBRID | {"mlp_only_layers": [], "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in doctor.cuda_setups:
        yield crowded_attention(doctor, setup, WIDE)
    for setup in doctor.cuda_setups[:1]:  # They differ only in attention.
        yield from other_layers(doctor, setup, _STATES)
        for finding in check_model(doctor, setup, _EXPERTS):
            yield finding._replace(subject=f"{setup.name}: a model with experts, {finding.subject}")


def crowded_attention(
    doctor: DoctorContext, setup: Setup, model: dict[str, Any], long_row: int = LONG_ROW, rows: int = ROWS
) -> Finding:
    """A prefill, a decode and a verification in graphs, and decodes beside a prefill."""
    ones = (1,) * (rows - 2)
    steps = (long_row, 1, *ones), (1, 1, *ones), (4, 2, *ones), (1, *ones, 40)
    operation = partial(operations.served_attention, steps=steps)
    finding = doctor.compare(setup.but(max_running_requests=rows + 4, max_total_tokens=None), operation, model)
    return finding._replace(subject=f"{setup.name}: attention for {long_row} tokens among {rows} rows")


def other_layers(
    doctor: DoctorContext, setup: Setup, model: dict[str, Any], long_row: int = LONG_ROW
) -> Iterator[Finding]:
    steps = (3, long_row), (1, 70), (1, 1)
    trials: dict[str, Operation] = {
        "Gated DeltaNet": partial(operations.recurrent, delta=True, steps=steps),
        "Mamba2": partial(operations.recurrent, delta=False, steps=steps),
        "experts": partial(operations.experts, routing=Routing(), steps=steps),
    }
    for name, operation in trials.items():
        yield doctor.compare(setup, operation, model)._replace(subject=f"{setup.name}: {name} for {long_row} tokens")
