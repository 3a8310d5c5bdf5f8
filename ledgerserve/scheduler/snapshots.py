"""Where a recurrent state is worth keeping. A state cannot rewind, so rows are cut to end there."""

from collections.abc import Iterable

from ledgerserve.mem_cache.ledger import Ledger
from ledgerserve.mem_cache.node import shared_pages
from ledgerserve.protocol.step import StateCopy, StepPlan
from ledgerserve.scheduler.request import Request, Run


def snapshot_positions(request: Request, matched_pages: int, prefilling: Iterable[Run], page_size: int) -> list[int]:
    """Where the prompt leaves those before it, and the last page boundary before its last token, for a repeat."""
    tokens = request.tokens
    last, branch = (len(tokens) - 1) // page_size, matched_pages
    for run in prefilling:
        if run.request.salt == request.salt:
            branch = max(branch, shared_pages(tokens, run.request.tokens, 0, last, page_size))
    return sorted({depth * page_size for depth in (branch, (request.prompt_len - 1) // page_size, last)})


def add_snapshots(plan: StepPlan, runs: list[Run], decodes: int, ledger: Ledger) -> None:
    """Each is optional: with no slot available it is skipped."""
    size = ledger.page_size
    for row, (run, start, count) in enumerate(zip(runs, plan.starts, plan.counts, strict=True)):
        depth, slot = (start + count) // size, None
        if row < decodes and depth * size > start:
            slot = _roll(run, depth, ledger)
        elif row >= decodes and start + count in run.stops:
            slot = ledger.reserve_snapshot(run.lease, depth)
        if slot is not None:
            assert run.lease.state is not None
            plan.snapshots.append(StateCopy(run.lease.state, slot))
            if depth * size < start + count:
                plan.kept[row] = depth * size - start


def _roll(run: Run, depth: int, ledger: Ledger) -> int | None:
    """No one knows where an answer will end, so one slot follows it from boundary to boundary."""
    snapshots, earlier, run.rolling = run.lease.snapshots, run.rolling, depth
    if earlier is not None and earlier in snapshots:
        snapshots[depth] = snapshots.pop(earlier)
        return snapshots[depth]
    return ledger.reserve_snapshot(run.lease, depth)
