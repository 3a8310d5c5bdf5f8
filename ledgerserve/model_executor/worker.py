"""Loads a model, and runs the steps that the scheduler plans."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.model_executor.grammars import Grammars
from ledgerserve.model_executor.host_memory import available_bytes, return_freed_memory
from ledgerserve.model_executor.memory_plan import Needs, logits_slice_rows, plan_pages, step_bytes
from ledgerserve.model_executor.models.source import ModelSource
from ledgerserve.model_executor.sampler import Sampler
from ledgerserve.model_executor.scoring import NOT_FINITE, score
from ledgerserve.model_executor.slots import Slots
from ledgerserve.model_executor.weights import Progress
from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.messages import WorkerInfo
from ledgerserve.protocol.model_spec import ModelSpec
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import Join, PendingStep, StepPlan, StepResult


class _Finished(NamedTuple):
    """On a CPU, a step has ended by the time that `launch` returns."""

    result: StepResult

    def wait(self) -> StepResult:
        return self.result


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
        with _refusing_if_out_of_memory():
            source = ModelSource(config, spec, model_folder)
            needs = Needs(source.weight_bytes(backend), step_bytes(config, spec), backend.kv_bytes_per_token)
            pages = plan_pages(config, needs, available_bytes())
            self.grammars = Grammars(tokenizer_folder, spec)
            model = source.load(backend, progress)
            backend.allocate_kv(pages)
            self._backend, self._head, self._forward = backend, model.head, backend.compile(model.forward)
            longest = min(spec.context_length, pages * config.page_size)
            self._slots = Slots(config.max_running_requests, longest, config.page_size)
        if refusal := self.grammars.refusal():
            warnings.append(refusal)
        return_freed_memory()
        self._slice_rows = logits_slice_rows(spec.vocab_size)
        self._sampler = Sampler(backend, self.grammars, self._slots.tokens, spec.vocab_size)
        self._scored: dict[int, Join] = {}  # By slot: the sequences that want prompt logprobs.
        self.info = WorkerInfo(
            device=backend.device,
            kernel_backend=backend.name,
            kernel_detail=backend.detail,
            deterministic=backend.deterministic,
            dtype=spec.dtype,
            kv_cache_dtype=backend.kv_dtype,
            weight_bytes=needs.weight_bytes,
            kv_bytes_per_token=needs.kv_bytes_per_token,
            kv_pages=pages,
            warnings=[*warnings, *spec.warnings, *source.warnings],
        )

    def launch(self, plan: StepPlan) -> PendingStep:
        started = time.perf_counter()
        for join in plan.joins:
            self._slots.fill(join.slot, join.tokens)
            self._sampler.join(join)
            if join.score_from < join.prompt_len:
                self._scored[join.slot] = join
        for run in plan.page_runs:
            self._slots.map_pages(run)
        result = StepResult([0] * len(plan.slots), 0.0)
        try:
            if plan.slots:
                self._run(plan, result)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            message = (
                f"The server ran out of memory in a step of {sum(plan.counts)} tokens. "
                "Try again, or start it with a lower --chunked-prefill-size or --max-total-tokens."
            )
            result = StepResult(result.tokens, 0.0, failures=dict.fromkeys(range(len(plan.slots)), message))
        result.seconds = time.perf_counter() - started
        return _Finished(result)

    def vacate(self, slots: list[int]) -> None:
        for slot in slots:
            self._sampler.vacate(slot)
            self._scored.pop(slot, None)

    def _run(self, plan: StepPlan, result: StepResult) -> None:
        batch = self._slots.batch(plan)
        prompt_tokens = self._prompt_tokens(plan) if self._scored else []
        if not prompt_tokens:
            self._sample(plan, batch, self._forward(batch), result)
            return
        predictors = np.array([token.output for token in prompt_tokens], np.int32)
        outputs = np.union1d(batch.outputs, predictors)
        hidden = self._forward(batch._replace(outputs=outputs))
        self._score_prompts(prompt_tokens, hidden, _find(predictors, outputs), result)
        self._sample(plan, batch, hidden[_find(batch.outputs, outputs)], result)

    def _sample(self, plan: StepPlan, batch: Batch, hidden: torch.Tensor, result: StepResult) -> None:
        """`hidden` has one row for each row of the plan that samples."""
        rows = [row for row, samples in enumerate(plan.samples) if samples]
        slots, positions = batch.slots, batch.starts + batch.counts
        if len(rows) < len(slots):
            slots, positions = slots[rows], positions[rows]
        for first in range(0, len(rows), self._slice_rows):
            part = slice(first, first + self._slice_rows)
            logits = self._backend.logits(hidden[part], self._head)
            sampled = self._sampler.sample(logits, slots[part], positions[part])
            for row, token in zip(rows[part], sampled.tokens.tolist(), strict=True):
                result.tokens[row] = token
            for index, logprobs in sampled.logprobs.items():
                result.logprobs[rows[first + index]] = logprobs
            for index, message in sampled.failures.items():
                result.failures[rows[first + index]] = message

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

    def _score_prompts(
        self, tokens: list[_PromptToken], hidden: torch.Tensor, hidden_rows: torch.Tensor, result: StepResult
    ) -> None:
        for first in range(0, len(tokens), self._slice_rows):
            part = slice(first, first + self._slice_rows)
            rows, _, ids, samplings = zip(*tokens[part], strict=True)
            logits = self._backend.logits(hidden[hidden_rows[part]], self._head)
            for row, logprobs in zip(rows, score(self._backend, logits, ids, samplings), strict=True):
                if logprobs is None:
                    result.failures[row] = NOT_FINITE
                else:
                    result.prompt_logprobs.setdefault(row, []).append(logprobs)
        for row in result.failures:
            result.prompt_logprobs.pop(row, None)


def _find(wanted: Ints, ascending: Ints) -> torch.Tensor:
    return torch.from_numpy(np.searchsorted(ascending, wanted))


@contextmanager
def _refusing_if_out_of_memory() -> Iterator[None]:
    """The plan cannot see every limit: there is `ulimit -v`, and other programs may have grown since."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        raise ConfigError(
            "The system refused the memory for the weights, the KV pool or the sequences' slots. "
            "Lower --max-total-tokens or --max-running-requests, free some memory, or check `ulimit -v`."
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    # Torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
