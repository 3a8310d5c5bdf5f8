"""Runs the steps that the scheduler plans."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import is_out_of_memory
from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.model_executor.distributed.context import SINGLE_RANK, ParallelContext
from ledgerserve.model_executor.drafters.base import Drafter, Proposals, known_tokens
from ledgerserve.model_executor.launched import LaunchedStep
from ledgerserve.model_executor.loading import load
from ledgerserve.model_executor.model_source import Folders
from ledgerserve.model_executor.sampling.scoring import Scoring
from ledgerserve.model_executor.sampling.verifier import Verifier
from ledgerserve.model_executor.vision.encoder import ImageEncoder
from ledgerserve.model_executor.weights.checkpoint import Progress
from ledgerserve.protocol.errors import Failure
from ledgerserve.protocol.phase import Layout
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import NewSequence, StepPlan, Verdict, advances


class _PromptToken(NamedTuple):
    """A prompt token to score."""

    row: int
    output: int  # The token of the batch that predicts it.
    token: int
    sampling: Sampling


class Worker:
    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        model_folder: Path,
        tokenizer_folder: Path,
        progress: Progress,
        *,
        parallel: ParallelContext = SINGLE_RANK,
        draft_folder: Path | None = None,
    ) -> None:
        loaded = load(config, spec, Folders(model_folder, tokenizer_folder, draft_folder), progress, parallel)
        self.backend, self.backends = loaded.backends[0], loaded.backends
        self.grammars, self.info, self.encodings = loaded.grammars, loaded.info, loaded.encodings
        self.drafter, self.draft_folder, self.flipping = loaded.drafter, draft_folder, loaded.flipping
        self.weight_bytes, self._recurrent = loaded.weight_bytes, spec.is_recurrent
        self._slice_rows, self._own_role = loaded.slice_rows, loaded.role
        self.take_layout("tp")
        self._slots, self._sampler, self._pooler = loaded.slots, loaded.sampler, loaded.pooler
        self.spec, self.images, self._experts = loaded.spec, loaded.images, loaded.experts
        self.load_record = loaded.model.record
        self._verifier = Verifier(self.backend, self._logits, self._sampler, self._slice_rows)
        self._scored: dict[int, NewSequence] = {}  # By slot: the sequences that want prompt logprobs.
        self._in_flight: deque[LaunchedStep] = deque()
        self.around_step: Callable[[StepPlan], AbstractContextManager[object]] = nullcontext  # For the profiler.

    def take_layout(self, layout: Layout) -> None:
        """In either, it knows every sequence whole. As a stage, it learns what was sampled in `end_step`."""
        self._is_flipped = self.backend.is_alone = layout == "pp"
        role = self.flipping.role if self.flipping and self._is_flipped else self._own_role
        self.run_model, self._head, self.capture, self._is_first = role

    def launch(self, plan: StepPlan, proposals: Proposals | None = None) -> LaunchedStep:
        """Waits for this step's own work on the device only if it has drafts. `proposals` are a first stage's."""
        with self.around_step(plan):
            return self._launch(plan, proposals)

    def _launch(self, plan: StepPlan, proposals: Proposals | None) -> LaunchedStep:
        if plan.drafts and self._in_flight:
            self._in_flight[-1].wait()
        step = LaunchedStep(plan, self.backend, self._sampler, self._in_flight)
        step.proposals = proposals or {}
        self._apply(plan)
        try:
            if plan.slots and self._pooler:
                self._pooler.compute(self._slots.batch(plan, {}), step.result)
            elif plan.slots:
                self._compute(step)
            for copy in plan.snapshots:
                self.backend.copy_state(copy.source, copy.target)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            step.failure = (
                f"The server ran out of memory in a step of {sum(plan.counts)} tokens. "
                "Try again, or start it with a lower --chunked-prefill-size or --max-total-tokens."
            )
        if self._slots.adapters:
            step.result.failures |= self._slots.adapters.failures(plan.slots)
        if self.images and plan.encodes:
            self._encode(self.images, step)
        step.close()
        return step

    def free_slots(self, slots: list[int]) -> None:
        for slot in slots:
            self._sampler.free_slot(slot)
            self._scored.pop(slot, None)
            if self._pooler:
                self._pooler.free_slot(slot)
            if self._experts:
                self._experts.free_slot(slot)
            if self._slots.images:
                self._slots.images.free_slot(slot)
            if self.drafter:
                self.drafter.free_slot(slot)

    def end_step(self, step: LaunchedStep, sampled: dict[int, list[int]], captured: torch.Tensor | None) -> None:
        """On a pipeline's stage that has the drafter, with each row's tokens from the last, and the states from all."""
        plan = step.plan
        if self.drafter:
            accepted = {row: len(sampled[row]) - 1 for row in step.proposals}
            self._let_follow(self.drafter, step, self._slots.batch(plan, step.proposals), accepted, captured)
        for row, tokens in sampled.items():
            known = known_tokens(plan, row)
            self._slots.tokens[plan.slots[row], known : known + len(tokens)] = tokens

    def move_states(self, moves: dict[int, int]) -> None:
        """Copies each state to its target. A sequence whose live state it is follows it."""
        for source, target in moves.items():
            self.backend.copy_state(source, target)
        self._slots.move_states(moves)

    def beside_kv(self) -> dict[str, tuple[torch.Tensor, range]]:
        """What a page holds besides the model's KV: each pool and its heads, by a name that is in the storage key."""
        draft = self.drafter.draft_kv_pools() if self.drafter else []
        experts = self._experts.pools() if self._experts else {}
        pools = {f"draft.{at}": pool for at, pool in enumerate(draft)}
        return pools | {name: (pool, range(1)) for name, pool in experts.items()}

    def _apply(self, plan: StepPlan) -> None:
        for new in plan.new_sequences:
            self._slots.fill(new)
            self._sampler.add(new)
            if self._pooler:
                self._pooler.add(new)
            if self._experts:
                self._experts.add(new)
            if new.score_from < new.prompt_len:
                self._scored[new.slot] = new
            if self.drafter:
                self.drafter.add(new)
        if self.images and plan.dropped_images:
            self.images.drop(plan.dropped_images)
        for run in plan.page_runs:
            self._slots.map_pages(run)
        for copy in plan.restores:
            self.backend.copy_state(copy.source, copy.target)

    def _encode(self, images: ImageEncoder, step: LaunchedStep) -> None:
        step.encoding = self.backend.mark()
        try:
            for encode in step.plan.encodes:
                images.encode(encode)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            step.result.encode_failure = Failure(
                "The server ran out of memory for an image. Try again, send a smaller one, or limit their size with "
                "--mm-process-config."
            )

    def _compute(self, step: LaunchedStep) -> None:
        plan, drafter = step.plan, self.drafter
        if drafter and plan.drafts:
            step.proposals = {row: tokens for row, tokens in drafter.propose(plan).items() if tokens}
            step.drafted = self.backend.mark()
            if self._head is None:  # A later stage needs the tokens themselves.
                step.drafted.wait()
                self._sampler.read_guesses(step.proposals.values())
        proposals, verdicts = step.proposals, step.result.verdicts
        verdicts |= {one.row: Verdict(len(proposals.get(one.row, ())), [], []) for one in plan.drafts if one.depth}
        batch = self._slots.batch(plan, proposals)
        rows = [row for row, samples in enumerate(plan.samples) if samples]
        slots, positions = batch.slots, batch.starts + (np.array(plan.counts, np.int32) if proposals else batch.counts)
        if len(rows) < len(slots):
            slots, positions = slots[rows], positions[rows]
        # Grammars and penalties need the last token on the host. A device gets our forward pass to go on with first.
        overlapping = bool(self._in_flight) and self._sampler.reads_tokens(slots.tolist())
        if not overlapping:
            self._sampler.start_masks(slots, positions)
        hidden = self._forward(step, batch)
        if self._experts:
            step.experts = self._experts.after_pass(batch)
        if self._head is None:  # A later stage goes on.
            return
        if overlapping:
            self._in_flight[-1].wait()
            self._sampler.start_masks(slots, positions)
        if proposals:
            step.verified = self._verifier.verify(plan, proposals, hidden, step.result)
        else:
            self._sample(step, rows, slots, positions, hidden)
        if drafter is None or self._is_flipped:
            return
        accepted = {row: len(verdicts[row].tokens) for row in proposals}
        self._let_follow(drafter, step, batch, accepted, self.capture.states(len(batch.tokens)))

    def _let_follow(
        self, drafter: Drafter, step: LaunchedStep, batch: Batch, accepted: dict[int, int], fed: torch.Tensor | None
    ) -> None:
        cursors = ends = batch.starts + batch.counts
        for row, count in accepted.items():
            ends[row] -= len(step.proposals[row]) - count
        if self._recurrent:
            cursors = batch.starts + np.array(advances(step.plan), np.int32)
        drafter.follow(batch._replace(fed=fed, last_seen=None), ends, cursors)

    def _forward(self, step: LaunchedStep, batch: Batch) -> torch.Tensor:
        """The half that needs no earlier result on the host. Gives a hidden state for each of `batch.outputs`."""
        if self.images and self._slots.images and self._is_first:
            batch = self.images.feed(batch, self._slots.images)
        prompt_tokens = self._prompt_tokens(batch) if self._scored and self._head is not None else []
        if not prompt_tokens:
            return self.run_model(batch)
        predictors = np.array([token.output for token in prompt_tokens], np.int32)
        outputs = np.union1d(batch.outputs, predictors)
        hidden = self.run_model(batch._replace(outputs=outputs))
        for first in range(0, len(prompt_tokens), self._slice_rows):
            part = slice(first, first + self._slice_rows)
            rows, _, ids, samplings = zip(*prompt_tokens[part], strict=True)
            logits = self._logits(self._pick(hidden, outputs, predictors[part]), batch.slots[list(rows)])
            step.scorings.append((rows, Scoring(self.backend, logits, np.array(ids, np.int32), samplings)))
            del logits  # Before the next slice is made.
        return self._pick(hidden, outputs, batch.outputs)

    def _sample(self, step: LaunchedStep, rows: list[int], slots: Ints, positions: Ints, hidden: torch.Tensor) -> None:
        for first in range(0, len(rows), self._slice_rows):
            part = slice(first, first + self._slice_rows)
            logits = self._logits(hidden[part], slots[part])
            step.drawings.append((rows[part], self._sampler.draw(logits, slots[part], positions[part])))

    def _logits(self, hidden: torch.Tensor, slots: Ints) -> torch.Tensor:
        return self.backend.logits(hidden, self._head, self._slots.adapters_of(slots))

    def _pick(self, hidden: torch.Tensor, outputs: Ints, wanted: Ints) -> torch.Tensor:
        return hidden[self.backend.upload(np.searchsorted(outputs, wanted))]

    def _prompt_tokens(self, batch: Batch) -> list[_PromptToken]:
        found, offset = [], 0
        for row, (slot, start, count) in enumerate(np.stack([batch.slots, batch.starts, batch.counts], 1).tolist()):
            if (new := self._scored.get(slot)) is not None:
                found += [
                    _PromptToken(row, offset + position - start - 1, self._slots.tokens[slot, position], new.sampling)
                    for position in range(max(start + 1, new.score_from), min(start + count + 1, new.prompt_len))
                ]
            offset += count
        return found
