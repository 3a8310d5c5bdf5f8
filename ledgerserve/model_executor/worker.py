"""Loads a model, and runs the steps that the scheduler plans."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.model_executor.grammars import Grammars
from ledgerserve.model_executor.host_memory import return_freed_memory
from ledgerserve.model_executor.launched import LaunchedStep
from ledgerserve.model_executor.memory_plan import Needs, logits_slice_rows, plan_pools, step_bytes
from ledgerserve.model_executor.models.source import open_model
from ledgerserve.model_executor.sampler import Sampler
from ledgerserve.model_executor.scoring import Scoring
from ledgerserve.model_executor.slots import Slots
from ledgerserve.model_executor.weights import Progress
from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.messages import WorkerInfo
from ledgerserve.protocol.model_spec import ModelSpec
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import Join, PendingStep, StepPlan


class _PromptToken(NamedTuple):
    """A prompt token to score."""

    row: int
    output: int  # The token of the batch that predicts it.
    token: int
    sampling: Sampling


class Worker:
    def __init__(
        self, config: Config, spec: ModelSpec, model_folder: Path, tokenizer_folder: Path, progress: Progress
    ) -> None:
        backend, warnings = choose_backend(config, spec)
        self.backend, dedicated = backend, backend.dedicated_memory
        self._slice_rows = logits_slice_rows(spec.vocab_size, dedicated=dedicated)
        with _refusing_if_out_of_memory():
            source, available = open_model(config, spec, model_folder), backend.available_bytes()
            step = 0 if dedicated else step_bytes(config, spec)
            state_bytes = 4 * spec.state.slot_floats if spec.state else 0
            needs = Needs(source.weight_bytes(backend), step, backend.kv_bytes_per_token, state_bytes, dedicated)
            pools = plan_pools(config, needs, available, spec.context_length)
            self.grammars = Grammars(tokenizer_folder, spec)
            model = source.load(backend, progress)
            measured = backend.measure_step(model.forward, model.head, self._slice_rows) if model.forward else None
            if measured is not None:
                pools = plan_pools(config, replace(needs, step_bytes=measured), available, spec.context_length)
            backend.allocate_kv(pools.pages)
            if pools.state_slots:
                backend.allocate_states(pools.state_slots)
            self._head, self._run_model = model.head, model.compile()
            longest = min(spec.context_length, pools.pages * config.page_size)
            self._slots = Slots(config.max_running_requests, longest, config.page_size, states=pools.state_slots > 0)
        if refusal := self.grammars.refusal():
            warnings.append(refusal)
        return_freed_memory()
        self._sampler = Sampler(backend, self.grammars, self._slots.tokens, spec.vocab_size)
        self._scored: dict[int, Join] = {}  # By slot: the sequences that want prompt logprobs.
        self._in_flight: deque[LaunchedStep] = deque()
        native = model.forward is not None  # Transformers' code varies with the batch, and cannot read stand-ins.
        self.info = WorkerInfo(
            device=backend.device,
            kernel_backend=backend.name,
            kernel_detail=backend.detail,
            attention_backend=backend.attention_backend,
            deterministic=backend.deterministic and native,
            dtype=spec.dtype,
            kv_cache_dtype=backend.kv_dtype,
            weight_bytes=needs.weight_bytes,
            kv_bytes_per_token=needs.kv_bytes_per_token,
            kv_pages=pools.pages,
            state_bytes=needs.state_bytes,
            state_slots=pools.state_slots,
            steps_in_flight=2 if backend.asynchronous and native and not config.disable_overlap_schedule else 1,
            warnings=[*warnings, *spec.warnings, *source.warnings],
        )

    def launch(self, plan: StepPlan) -> PendingStep:
        """Never waits for this step's own work on the device."""
        step = LaunchedStep(plan, self.backend, self._sampler, self._in_flight)
        self._apply(plan)
        try:
            if plan.slots:
                batch = self._slots.batch(plan)
                self._sample(step, batch, self._forward(step, batch))
            for copy in plan.snapshots:
                self.backend.copy_state(copy.source, copy.target)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            step.failure = (
                f"The server ran out of memory in a step of {sum(plan.counts)} tokens. "
                "Try again, or start it with a lower --chunked-prefill-size or --max-total-tokens."
            )
        step.close()
        return step

    def vacate(self, slots: list[int]) -> None:
        for slot in slots:
            self._sampler.vacate(slot)
            self._scored.pop(slot, None)

    def _apply(self, plan: StepPlan) -> None:
        for join in plan.joins:
            self._slots.fill(join)
            self._sampler.join(join)
            if join.score_from < join.prompt_len:
                self._scored[join.slot] = join
        for run in plan.page_runs:
            self._slots.map_pages(run)
        for copy in plan.restores:
            self.backend.copy_state(copy.source, copy.target)

    def _forward(self, step: LaunchedStep, batch: Batch) -> torch.Tensor:
        """The half that needs no earlier result on the host. Gives a hidden state for each row that samples."""
        prompt_tokens = self._prompt_tokens(step.plan) if self._scored else []
        if not prompt_tokens:
            return self._run_model(batch)
        predictors = np.array([token.output for token in prompt_tokens], np.int32)
        outputs = np.union1d(batch.outputs, predictors)
        hidden = self._run_model(batch._replace(outputs=outputs))
        for first in range(0, len(prompt_tokens), self._slice_rows):
            part = slice(first, first + self._slice_rows)
            rows, _, ids, samplings = zip(*prompt_tokens[part], strict=True)
            logits = self.backend.logits(self._pick(hidden, outputs, predictors[part]), self._head)
            step.scorings.append((rows, Scoring(self.backend, logits, np.array(ids, np.int32), samplings)))
        return self._pick(hidden, outputs, batch.outputs)

    def _sample(self, step: LaunchedStep, batch: Batch, hidden: torch.Tensor) -> None:
        rows = [row for row, samples in enumerate(step.plan.samples) if samples]
        slots, positions = batch.slots, batch.starts + batch.counts
        if len(rows) < len(slots):
            slots, positions = slots[rows], positions[rows]
        # Grammars and penalties need the last token on the host. The device has our forward pass to go on with.
        if self._in_flight and self._sampler.reads_tokens(slots.tolist()):
            self._in_flight[-1].wait()
        for first in range(0, len(rows), self._slice_rows):
            part = slice(first, first + self._slice_rows)
            logits = self.backend.logits(hidden[part], self._head)
            step.drawings.append((rows[part], self._sampler.draw(logits, slots[part], positions[part])))

    def _pick(self, hidden: torch.Tensor, outputs: Ints, wanted: Ints) -> torch.Tensor:
        return hidden[self.backend.upload(np.searchsorted(outputs, wanted))]

    def _prompt_tokens(self, plan: StepPlan) -> list[_PromptToken]:
        found, offset = [], 0
        for row, (slot, start, count) in enumerate(zip(plan.slots, plan.starts, plan.counts, strict=True)):
            if (join := self._scored.get(slot)) is not None:
                found += [
                    _PromptToken(row, offset + position - start - 1, self._slots.tokens[slot, position], join.sampling)
                    for position in range(max(start + 1, join.score_from), min(start + count + 1, join.prompt_len))
                ]
            offset += count
        return found


@contextmanager
def _refusing_if_out_of_memory() -> Iterator[None]:
    """The plan cannot see every limit: there is `ulimit -v`, and other programs may have grown since."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        raise ConfigError(
            "The system refused the memory for the weights, the pools, a step or the sequences' slots. Lower "
            "--max-total-tokens, --chunked-prefill-size or --max-running-requests, free some memory, or check "
            "`ulimit -v`."
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    # Torch's CPU allocator and cuBLAS raise a plain RuntimeError.
    named = "DefaultCPUAllocator" in str(error) or "CUBLAS_STATUS_ALLOC_FAILED" in str(error)
    return named or isinstance(error, MemoryError | torch.OutOfMemoryError)
