"""Generates with a worker alone. No sequence stops early, so every plan is known before any result."""

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ledgerserve.model_executor.doctor.context import VOCAB_SIZE, Finding
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import NewSequence, PageRun, PendingStep, StepPlan, StepResult

PAGE_SIZE = 16


class GenerationJob(NamedTuple):
    prompt: list[int]
    new_tokens: int  # With 0, the prompt is scored instead.
    sampling: Sampling = Sampling()


@dataclass
class Generated:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def mixed_jobs() -> list[GenerationJob]:
    """They end one after the other, and between them are greedy, filtered and penalized."""
    samplings = (
        Sampling(logprobs=True),
        Sampling(logprobs=True, temperature=1.0, top_k=20, top_p=0.9, seed=1),
        Sampling(logprobs=True, temperature=0.2, frequency_penalty=-1.0, repetition_penalty=0.7, seed=2),
    )
    sizes = ((14, 4), (3, 5), (19, 2))
    return [
        GenerationJob(random.Random(prompt).choices(range(VOCAB_SIZE), k=prompt), new, sampling)
        for (prompt, new), sampling in zip(sizes, samplings, strict=True)
    ]


def generate(worker: Worker, jobs: list[GenerationJob], *, chunk: int = 16, depth: int = 1) -> list[Generated]:
    """`depth` steps are in flight. Raises RuntimeError if a row fails."""
    answers = [Generated() for _ in jobs]
    in_flight: deque[tuple[StepPlan, PendingStep]] = deque()
    for plan in plans(jobs, chunk, states=worker.info.state_slots > 0):
        in_flight.append((plan, worker.launch(plan)))
        if len(in_flight) == depth:
            oldest, step = in_flight.popleft()
            record(answers, oldest, step.wait())
    for plan, step in in_flight:
        record(answers, plan, step.wait())
    worker.free_slots(list(range(len(jobs))))
    return answers


def judged_by(judge: Worker, subject: str, jobs: list[GenerationJob], answers: list[Generated]) -> Finding:
    distance, limit = disagreement(judge, jobs, answers), 1e-4 if judge.info.dtype == "float32" else 0.05
    return Finding(subject, f"logprobs differ by {distance:.1e} on average; {limit:g} is allowed", distance < limit)


def disagreement(judge: Worker, jobs: list[GenerationJob], answers: list[Generated]) -> float:
    """The mean distance between the answers' logprobs and those that `judge` gives their tokens as a prompt."""
    whole = [GenerationJob(job.prompt + answer.tokens, 0) for job, answer in zip(jobs, answers, strict=True)]
    distances = [
        abs(given - expected)
        for answer, scored in zip(answers, generate(judge, whole, chunk=512), strict=True)
        for given, expected in zip(answer.logprobs, scored.logprobs[-len(answer.tokens) :], strict=True)
    ]
    return sum(distances) / len(distances)


def plans(jobs: list[GenerationJob], chunk: int, *, states: bool) -> Iterator[StepPlan]:
    """Job i has slot and state i. The jobs' pages are interleaved."""
    new_sequences, runs = [], []
    for slot, (prompt, new_tokens, sampling) in enumerate(jobs):
        new_sequences.append(
            NewSequence(slot, prompt, len(prompt), sampling, len(prompt) if new_tokens else 1, slot if states else None)
        )
        pages = (len(prompt) + new_tokens) // PAGE_SIZE + 1
        runs.append(PageRun(slot, 0, [slot + len(jobs) * page for page in reversed(range(pages))]))
    cursors = [0] * len(jobs)
    while slots := [slot for slot, job in enumerate(jobs) if cursors[slot] < len(job.prompt) + job.new_tokens - 1]:
        starts = [cursors[slot] for slot in slots]
        counts = [min(max(len(jobs[slot].prompt) - cursors[slot], 1), chunk) for slot in slots]
        for slot, count in zip(slots, counts, strict=True):
            cursors[slot] += count
        samples = [jobs[slot].new_tokens > 0 and cursors[slot] >= len(jobs[slot].prompt) for slot in slots]
        yield StepPlan(new_sequences, runs, slots, starts, counts, samples)
        new_sequences, runs = [], []


def record(answers: list[Generated], plan: StepPlan, result: StepResult) -> None:
    for row, slot in enumerate(plan.slots):
        if row in result.failures:
            raise RuntimeError(result.failures[row].message)
        answers[slot].logprobs += [scores.logprob for scores in result.prompt_logprobs.get(row, [])]
        if plan.samples[row]:
            answers[slot].tokens.append(result.tokens[row])
        if row in result.logprobs:
            answers[slot].logprobs.append(result.logprobs[row].logprob)
        if verdict := result.verdicts.get(row):
            answers[slot].tokens += verdict.tokens
            answers[slot].logprobs += [scores.logprob for scores in verdict.logprobs]
