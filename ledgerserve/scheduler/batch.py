"""Writes the rows that the scheduler chose into a plan, and moves the runs' cursors past them."""

from collections.abc import Sequence
from typing import NamedTuple

from ledgerserve.mem_cache.ledger import Ledger
from ledgerserve.protocol.inputs import without_pixels
from ledgerserve.protocol.step import Draft, Encode, NewSequence, PageRun, StepPlan, advances
from ledgerserve.scheduler.request import Run


class Rows(NamedTuple):
    """Their pages have been taken."""

    decodes: list[Run]
    chunks: dict[Run, int]
    drafts: list[Draft]
    encodes: Sequence[Encode] = ()


class Step(NamedTuple):
    number: int
    plan: StepPlan
    runs: list[Run]  # By row.
    decodes: int  # The rows after these are prefill chunks.

    @property
    def foreseeable(self) -> bool:
        """Whether the next step can be planned without its result."""
        return not (self.plan.drafts or self.plan.kept)


def make_step(number: int, rows: Rows, ledger: Ledger) -> Step:
    decodes, chunks, size = rows.decodes, rows.chunks, ledger.page_size
    runs = [*decodes, *chunks]
    counts = [1] * len(decodes) if ledger.rewinds else [run.decode_end - run.scheduled for run in decodes]
    plan = StepPlan(
        new_sequences=[_new_sequence(run) for run in chunks if run.last_step < 0],
        page_runs=[_map_pages(run, size) for run in runs if run.mapped < len(run.lease.pages) * size],
        slots=[run.slot for run in runs],
        starts=[run.scheduled for run in runs],
        counts=counts + list(chunks.values()),
        samples=[True] * len(decodes) + [_samples(run, count) for run, count in chunks.items()],
        drafts=rows.drafts,
        encodes=list(rows.encodes),
    )
    for key, group in ledger.groups.items():
        group.begin_step(plan)
        for row, run in enumerate(runs):
            run.lease.holds[key].add_row(plan, row, run.computed, decoding=row < len(decodes))
    for run, count in zip(runs, advances(plan), strict=True):
        run.scheduled += count
        run.last_step = number
    return Step(number, plan, runs, len(decodes))


def _new_sequence(run: Run) -> NewSequence:
    request, lease = run.request, run.lease
    tokens = request.tokens[:] if len(request.tokens) > request.prompt_len else request.tokens  # A prompt never grows.
    new = NewSequence(run.slot, tokens, request.prompt_len, request.sampling, request.score_from, pool=request.pool)
    new.salt, new.images = request.inputs.salt, without_pixels(request.inputs.images)
    if lease.adapter_slot:
        new.adapter, new.adapter_slot = request.inputs.adapter, lease.adapter_slot.id
    for hold in lease.holds.values():
        hold.introduce(new)
    return new


def _map_pages(run: Run, page_size: int) -> PageRun:
    """The part of the page table that the worker has not seen."""
    index, run.mapped = run.mapped // page_size, len(run.lease.pages) * page_size
    return PageRun(run.slot, index, run.lease.pages[index:])


def _samples(run: Run, count: int) -> bool:
    return run.scheduled + count == run.prefill_end < run.request.limit
