"""Shrinks the pools in the middle of a generation, then sleeps and wakes. On cuda, the graphs must stay valid."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from ledgerserve.model_executor.doctor.context import DoctorContext, Finding, Setup, same_bits
from ledgerserve.model_executor.doctor.driver import PAGE_SIZE, mixed_jobs, plans
from ledgerserve.model_executor.maintainer import WorkerMaintainer
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.groups import FULL, STATE, PoolSizes
from ledgerserve.protocol.maintenance import PARTS, Job, Outcome, Release, Reshape, Restore
from ledgerserve.protocol.step import StepPlan

_GROWTH_BYTES = 96 << 20
_LOW_PAGES, _LOW_STATES = 8, 3  # What the jobs use.
_MOVED_BEFORE_STEP = 2


def check(doctor: DoctorContext) -> Iterator[Finding]:
    return doctor.each_model(check_model)


def check_model(doctor: DoctorContext, setup: Setup, model: dict[str, Any]) -> Iterator[Finding]:
    worker = doctor.worker(setup, model)
    info, backend, states = worker.info, worker.backend, _LOW_STATES * bool(worker.info.state_slots)
    maintainer = WorkerMaintainer(
        setup.config, doctor.spec(setup, model), doctor.folder(model), worker, PoolSizes(1, states=1)
    )
    steps = list(plans(mixed_jobs(), PAGE_SIZE, states=bool(states)))
    far = _GROWTH_BYTES // (PAGE_SIZE * info.kv_bytes_per_token)

    def do(job: Job) -> Outcome:
        if (outcome := maintainer.maintain(job)).refusal:
            raise RuntimeError(outcome.refusal)
        return outcome

    def spoil() -> None:
        for pool in (*backend.kv_pools(), *backend.state_pools()):
            pool.fill_(0xFF)

    do(Reshape(PoolSizes(far + _LOW_PAGES, states=2 * states)))
    expected = _run(worker, steps)
    spoil()
    begun = _run(worker, [_in_the_tails(steps[0], far, states), *steps[1:_MOVED_BEFORE_STEP]], ends=False)
    free_bytes = backend.available_bytes()
    pages, slots = {far + page: page for page in range(_LOW_PAGES)}, {states + slot: slot for slot in range(states)}
    released = do(Reshape(PoolSizes(_LOW_PAGES, states=states), {FULL: pages, STATE: slots})).released_bytes
    freed = backend.available_bytes() - free_bytes
    rest = [replace(steps[_MOVED_BEFORE_STEP], page_runs=steps[0].page_runs), *steps[_MOVED_BEFORE_STEP + 1 :]]
    yield same_bits("shrunk during generation", begun + _run(worker, rest) == expected)

    seen = [released or 0, *([freed] if backend.dedicated_memory else [])]
    driver = f", and the driver has {freed >> 20} MiB more" if backend.dedicated_memory else ""
    text = f"{seen[0] >> 20} of {_GROWTH_BYTES >> 20} MiB were given back{driver}"
    yield Finding("memory returned", text, min(seen) >= _GROWTH_BYTES // 2)

    asleep = do(Release(PARTS))
    do(Restore(PARTS))
    spoil()
    left, fixed = asleep.resident_bytes, max(rank.fixed_bytes for rank in asleep.footprints)
    yield Finding(
        "asleep", f"{left} bytes stay; the fixed buffers may take {fixed}", left is not None and left <= fixed
    )
    yield same_bits("woken", _run(worker, steps) == expected)


def _in_the_tails(plan: StepPlan, pages: int, states: int) -> StepPlan:
    new_sequences = [new if new.state is None else replace(new, state=new.state + states) for new in plan.new_sequences]
    runs = [replace(run, pages=[page + pages for page in run.pages]) for run in plan.page_runs]
    return replace(plan, new_sequences=new_sequences, page_runs=runs)


def _run(worker: Worker, steps: list[StepPlan], *, ends: bool = True) -> list[object]:
    results = [worker.launch(plan).wait() for plan in steps]
    if ends:
        worker.free_slots(list(range(len(mixed_jobs()))))
    for result in results:
        for failure in result.failures.values():
            raise RuntimeError(failure.message)
    return [result.logprobs for result in results]
