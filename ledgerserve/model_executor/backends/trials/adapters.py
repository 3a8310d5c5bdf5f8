"""What adapters add to an embedding, to products and to logits, in a batch that mixes them with the base."""

from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ledgerserve.model_executor.backends.low_rank import BASE, SlotMemory
from ledgerserve.model_executor.backends.trials.trial import Trial

_RANKS = 3, 20, 0  # By slot.
SETTINGS = {"enable_lora": True, "max_loras_per_batch": len(_RANKS)}


def adapted_layers(trial: Trial) -> Tensor:
    ops, width, inner, vocab, adapted = trial.ops, 72, 1100, 50, partial(_adapted, trial)
    table = ops.matrix(trial.weight(vocab, width), None)
    embedding, head = adapted(table, vocab, width), adapted(table, width, 7, vocab - 7)
    gated = ops.gated_matrix(trial.weight(inner, width), trial.weight(inner, width), None, None)
    up, down = adapted(gated, width, inner, inner), adapted(ops.matrix(trial.weight(width, inner), None), inner, width)

    def forward() -> Any:
        x = ops.activate(ops.fed(width), up)
        return ops.linear(ops.outputs(x), down, ops.outputs(ops.embed(embedding, 2.0)))

    counts, slots, outputs = [2, 19, 3, 1, 2], np.array([1, 0, BASE, 2, 1], np.int32), np.arange(1, 27, dtype=np.int32)
    hidden = trial.run_whole(forward, width, counts, adapters=slots, outputs=outputs)
    logits = ops.logits(ops.upload(hidden.numpy()), head, slots.repeat(counts)[outputs])
    return torch.cat([hidden, logits.cpu()], dim=1)


def _adapted(trial: Trial, matrix: Any, inputs: int, *outputs: int) -> Any:
    ops, low_ranks = trial.ops, []
    memory = SlotMemory([(count, inputs) for count in outputs], len(_RANKS), max(_RANKS), ops.adapter_dtype)
    memory.allocate(ops.reserve)
    for count, end in zip(outputs, accumulate(outputs), strict=True):
        own = memory.take(end - count, (count, inputs))
        for slot, rank in enumerate(filter(None, _RANKS)):
            own.fill(slot, trial.weight(rank, inputs).float(), trial.weight(count, rank).float(), 0.5 + slot)
        low_ranks.append(own)
    return ops.adapted(matrix, low_ranks)
