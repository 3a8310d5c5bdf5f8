"""Makes one answer of those of a group's ranks, and refuses ranks whose answers could not agree."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ledgerserve.model_executor.backends.cpu.native import ISAS
from ledgerserve.protocol.copies import Copy, CopyDone
from ledgerserve.protocol.errors import ConfigError, Failure
from ledgerserve.protocol.groups import Exchange, PoolSizes
from ledgerserve.protocol.messages import WorkerInfo
from ledgerserve.protocol.sampling import ExpertChoices
from ledgerserve.protocol.step import StepPlan, StepResult

DISAGREEMENT = "The tensor-parallel ranks sampled different tokens. Check that their devices and libraries are alike."


def merge_results(plan: StepPlan, results: list[StepResult], stage_size: int) -> StepResult:
    """By rank. Each of the last stage samples for itself. A row fails if it failed anywhere, or if they differ."""
    stages = [results[first : first + stage_size] for first in range(0, len(results), stage_size)]
    main, *others = stages[-1]
    failures = {row: failure for result in reversed(results) for row, failure in result.failures.items()}
    for other in others:
        for row, samples in enumerate(plan.samples):
            if samples and other.drawn(row) != main.drawn(row):
                failures.setdefault(row, Failure(DISAGREEMENT))
    for row in failures:
        for by_row in (main.logprobs, main.prompt_logprobs, main.verdicts, main.pooled):
            by_row.pop(row, None)
    seconds = sum(max(one.seconds for one in stage) for stage in stages)
    return replace(
        main,
        failures=failures,
        seconds=seconds,
        draft_seconds=results[0].draft_seconds,
        encode_seconds=max(one.encode_seconds for one in stages[0]),
        encode_failure=next((one.encode_failure for one in stages[0] if one.encode_failure), None),
        experts={
            row: _join_layers([stage[0].experts[row] for stage in stages])
            for row in main.experts.keys() - failures.keys()
        },
    )


def _join_layers(by_stage: list[ExpertChoices]) -> ExpertChoices:
    ids = np.hstack([np.frombuffer(part.ids, np.int32).reshape(part.tokens, -1) for part in by_stage])
    return replace(by_stage[0], ids=ids.tobytes())


def merge_copies(copy: Copy, parts: list[CopyDone]) -> CopyDone:
    """In the order in which they ended. A page is of use only if every rank has moved its part of it."""
    if failed := [part for part in parts if part.error]:
        return failed[0]  # The later ones were cancelled because of it.
    if copy.units and len({part.pages for part in parts}) > 1:
        return CopyDone(id=copy.id, kind=copy.kind, error="The ranks found different prefixes to go on from.")
    return replace(
        parts[0],
        pages=min(part.pages for part in parts),
        drafted=min(part.drafted for part in parts),
        moved_bytes=sum(part.moved_bytes for part in parts),
        seconds=max(part.seconds for part in parts),
    )


def merge_infos(parts: list[WorkerInfo]) -> WorkerInfo:
    """Capacity is the least among the ranks that have the pool, and sizes are those of all ranks together."""
    with_kv = [part for part in parts if part.has_kv] or parts
    # A stage without windowed layers has a say in their pool only where flags tie it to the KV pool.
    with_windows = [part for part in with_kv if part.window_bytes_per_token or not part.exchange]
    kv_pages = min(part.kv_pages for part in with_kv)
    blindest = next((part for part in parts if part.tower is None), parts[0])
    failed = {path: reason for part in parts for path, reason in part.failed_fast_paths.items()}
    return replace(
        with_kv[0],
        fast_paths=sorted({path for part in parts for path in part.fast_paths} - {*failed}),
        failed_fast_paths=failed,
        deterministic=all(part.deterministic for part in parts),
        weight_bytes=sum(part.weight_bytes for part in parts),
        kv_bytes_per_token=sum(part.kv_bytes_per_token for part in parts),
        kv_pages=kv_pages,
        window_bytes_per_token=sum(part.window_bytes_per_token for part in parts),
        window_pages=min(kv_pages, *(part.window_pages for part in with_windows)),
        exchange=_merge_exchanges([part.exchange for part in with_kv if part.exchange]),
        state_bytes=sum(part.state_bytes for part in parts),
        state_slots=min((part.state_slots for part in parts if part.state_slots), default=0),
        tower=blindest.tower,
        no_tower=blindest.no_tower,
        warnings=list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
    )


def _merge_exchanges(parts: list[Exchange]) -> Exchange | None:
    if not parts:
        return None
    unit_bytes = frozenset(unit for part in parts for unit in part.unit_bytes)
    return Exchange(unit_bytes, reduce(PoolSizes.at_most, (part.most for part in parts)))


class Hardware(NamedTuple):
    """What a rank computes with."""

    device: str
    backend: str
    processor: str
    deterministic: bool


def check_alike(by_rank: list[Hardware], *, sharded: bool) -> None:
    """Replicas that each hold a whole model and promise no bits may differ in anything."""
    first, promised = by_rank[0], any(rank.deterministic for rank in by_rank)
    for rank, other in enumerate(by_rank):
        if (sharded or promised) and (other.device, other.backend) != (first.device, first.backend):
            raise ConfigError(
                f"Rank 0 has the {first.backend} back end on {first.device}, and rank {rank} has {other.backend} on "
                f"{other.device}. Install alike on all nodes, or give --device and --kernel-backend."
            )
        if promised and other.processor != first.processor:
            remedy = "Use one kind of GPU, or drop --enable-deterministic-inference."
            if first.backend == "cpu":
                slowest = max((one.processor for one in by_rank if one.backend == "cpu"), key=ISAS.index)
                remedy = f"Give --cpu-isa {slowest} on every node."
            raise ConfigError(
                f"Rank 0 computes with {first.processor} and rank {rank} with {other.processor}, so the same request "
                f"would not always give the same bits. {remedy}"
            )
