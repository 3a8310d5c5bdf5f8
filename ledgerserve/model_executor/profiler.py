"""Records some of a rank's steps with torch's profiler, as a Chrome trace."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import msgspec
from torch.profiler import ProfilerActivity, profile, record_function

from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.maintenance import Job, Maintainer, Measure, Outcome, Profile
from ledgerserve.protocol.step import StepPlan

logger = logging.getLogger(__name__)


class Profiler:
    """Does the `Profile` jobs, and leaves all others to `maintainer`."""

    def __init__(self, worker: Worker, rank: int, maintainer: Maintainer) -> None:
        self._worker, self._rank, self._maintainer = worker, rank, maintainer
        self._recording: tuple[profile, Path] | None = None
        self._steps = 0  # That it has recorded. Below 0, those that it has yet to skip.

    def maintain(self, job: Job) -> Outcome:
        if not isinstance(job, Profile):
            return self._maintainer.maintain(job)
        refusal = self._stop() or (self._start(job) if job.steps else None)
        return msgspec.structs.replace(self._maintainer.maintain(Measure()), refusal=refusal)

    def _start(self, job: Profile) -> str | None:
        path = Path(f"{job.stem}-rank-{self._rank}.trace.json.gz")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
        except (OSError, ValueError) as error:
            return f"Rank {self._rank} cannot make its trace: {error}. Give another `output_dir` or `profile_id`."
        on_gpu = job.gpu and self._worker.backend.device == "cuda"
        activities = [ProfilerActivity.CPU] * (job.cpu or not on_gpu) + [ProfilerActivity.CUDA] * on_gpu
        recorder = profile(activities=activities, with_stack=job.with_stack, record_shapes=job.record_shapes)
        self._recording, self._steps = (recorder, path), -job.skipped_steps

        @contextmanager
        def around_step(plan: StepPlan) -> Iterator[None]:
            if self._steps == 0:
                recorder.start()
            self._steps += 1
            with record_function(f"step: {len(plan.slots)} rows, {sum(plan.counts)} tokens"):
                yield
            if self._steps == job.steps and (failure := self._stop()):
                logger.error("%s", failure)

        self._worker.around_step = around_step
        return None

    def _stop(self) -> str | None:
        if self._recording is None:
            return None
        (recorder, path), self._recording, self._worker.around_step = self._recording, None, nullcontext
        if self._steps <= 0:
            recorder.start()  # So that the trace is an empty one.
        recorder.stop()
        try:
            recorder.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            return f"Rank {self._rank} cannot write {path}: {error}. Check the folder and its free space."
        return None
