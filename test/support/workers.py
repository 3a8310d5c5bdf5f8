"""Drives a real worker without a scheduler."""

import random
from dataclasses import dataclass, field
from pathlib import Path

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.distributed.shares import sharded
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import NewSequence, PageRun, StepPlan

BACKENDS = ("reference", "cpu")


def load_worker(folder, backend="auto", progress=lambda done, total: None, **settings):
    # On a busy machine, torch's spinning threads make tiny operations a hundred times slower.
    config = Config(**{"kernel_backend": backend, "max_total_tokens": 8192, "cpu_threads": 1} | settings)
    return make_worker(folder, config, progress)


def make_worker(folder, config, progress=lambda done, total: None, spec=None):
    draft = config.speculative_draft_model_path and Path(config.speculative_draft_model_path)
    spec, topology = spec or read_model_spec(folder, config), config.topology
    spec = sharded(spec, topology, topology.rank_info(0), (config.tp_shards,)) if config.tp_shards else spec
    return Worker(config, spec, folder, folder, progress, draft_folder=draft)


def random_tokens(count, seed=0, below=300):
    return random.Random(seed).choices(range(3, below), k=count)


@dataclass
class Job:
    prompt: list[int]
    new_tokens: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    score_from: int | None = None
    adapter: dict = field(default_factory=dict)  # The fields of `NewSequence` that choose one.


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    failure: str | None = None
    status: int | None = None


def run_jobs(worker, jobs, *, chunk=512, page_size=16, resume_after=None):
    """Runs all jobs at once on shuffled pages, each row taking at most `chunk` tokens a step.

    With `resume_after`, a job starts again from its tokens once it has that many, as after a retraction.
    """
    pool = min(worker.info.kv_pages, 8192)
    free = random.Random(len(jobs)).sample(range(pool), pool)
    states = list(reversed(range(len(jobs)))) if worker.info.state_slots else [None] * len(jobs)
    outcomes, new_sequences, runs = [Outcome() for _ in jobs], [], []
    for slot, job in enumerate(jobs):
        score_from = job.score_from or len(job.prompt)
        new_sequences.append(
            NewSequence(slot, job.prompt, len(job.prompt), job.sampling, score_from, states[slot], **job.adapter)
        )
        pages = -(-(len(job.prompt) + job.new_tokens) // page_size)
        runs.append(PageRun(slot, 0, [free.pop() for _ in range(pages)]))
    tables, cursors = list(runs), dict.fromkeys(range(len(jobs)), 0)
    while cursors:
        slots, starts = list(cursors), list(cursors.values())
        left = [len(jobs[slot].prompt) + len(outcomes[slot].tokens) - cursors[slot] for slot in slots]
        samples = [n <= chunk and jobs[slot].new_tokens > 0 for slot, n in zip(slots, left, strict=True)]
        plan = StepPlan(new_sequences, runs, slots, starts, [min(n, chunk) for n in left], samples)
        result, new_sequences, runs = worker.launch(plan).wait(), [], []
        for row, slot in enumerate(slots):
            job, outcome = jobs[slot], outcomes[slot]
            cursors[slot] += plan.counts[row]
            _record(outcome, result, row, samples[row])
            stopped = samples[row] and result.tokens[row] in job.sampling.stop_token_ids
            if outcome.failure or stopped or (left[row] <= chunk and len(outcome.tokens) == job.new_tokens):
                worker.free_slots([slot])
                del cursors[slot]
            elif samples[row] and len(outcome.tokens) == resume_after:
                worker.free_slots([slot])
                tokens, prompt_len = job.prompt + outcome.tokens, len(job.prompt)
                new_sequences.append(
                    NewSequence(slot, tokens, prompt_len, job.sampling, prompt_len, states[slot], **job.adapter)
                )
                runs.append(PageRun(slot, 0, tables[slot].pages[::-1]))
                cursors[slot] = 0
    return outcomes


def run_job(worker, job, **options):
    return run_jobs(worker, [job], **options)[0]


def _record(outcome, result, row, sampled):
    outcome.failure, outcome.status = result.failures.get(row, (None, None))
    outcome.prompt_logprobs += result.prompt_logprobs.get(row, [])
    if sampled and not outcome.failure:
        outcome.tokens.append(result.tokens[row])
        if row in result.logprobs:
            outcome.logprobs.append(result.logprobs[row])


class Inbox:
    """Hands over all its commands at once, and keeps the events."""

    def __init__(self, commands):
        self.commands, self.events = commands, []

    def drain(self, timeout_s):
        commands, self.commands = self.commands, []
        return commands

    def send(self, report):
        self.events += report.events
