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
        if len(run.rolling) == 2 and run.computed >= run.rolling[1] * size + size // 2:
            ledger.drop_snapshot(run.lease, run.rolling.pop(0))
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
    """No one knows where an answer will end, so a snapshot follows it from boundary to boundary.

    The next turn may lack the answer's last tokens (a stop string, trimmed space, other tokenizing), and with them the
    latest snapshot. So the one before is kept for half a page more, if there is a slot for both.
    """
    snapshots, rolling = run.lease.snapshots, run.rolling
    if len(rolling) == 2 or ledger.reserve_snapshot(run.lease, depth) is None:
        if not rolling:
            return None
        snapshots[depth] = snapshots.pop(rolling.pop(0))
    rolling.append(depth)
    return snapshots[depth]
