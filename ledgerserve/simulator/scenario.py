"""What a seed stands for: a configuration, a load, and the faults that strike it."""

import itertools
import random
from dataclasses import dataclass

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.messages import Command, Flush, Pause, Resume, Submit, Work
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.scheduler.adder import DECODE_HEADROOM_TOKENS
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.simulator.executor import VOCAB_SIZE, extend_kv, sample

COST = StepCost(per_step=1.0, per_token=0.05, per_context_token=0.001, per_pair=0.0001)


@dataclass(frozen=True)
class Scenario:
    config: Config
    pages: int
    depth: int
    headroom_tokens: int  # Mostly less than the server's, so that short answers already cause retractions.
    abort_rate: float  # These two are chances in each turn.
    failure_rate: float
    calm_from_s: float  # No fault strikes from here on.
    works: list[Work]  # By id.
    script: list[tuple[float, Command]]

    @property
    def capacity(self) -> int:
        return self.pages * self.config.page_size


def make_scenario(rng: random.Random) -> Scenario:
    page_size, cached = rng.choice([1, 2, 3, 4, 8, 16]), rng.random() < 0.9
    config = Config(
        page_size=page_size,
        chunked_prefill_size=rng.choice([-1, 3, 7, 16, 32, 64]) if rng.random() < 0.95 else 1,
        max_running_requests=rng.choice([1, 2, 4, 8, 32, 32]),
        admission=rng.choice(["ledger", "ledger", "ledger", "strict"]),
        schedule_policy="lpm" if cached and rng.random() < 0.4 else "fcfs",
        schedule_aging_timeout=rng.choice([5.0, 50.0, 1e6]),
        disable_radix_cache=not cached,
        target_itl_ms=rng.choice([None, None, 2000.0]),
    )
    pages = max(rng.choice([20, 48, 64, 100, 240]) // page_size, 1)
    works: list[Work] = []
    for _ in range(rng.randint(4, 20)):
        works.append(_make_work(rng, works, pages * page_size))
    span_s = rng.choice([1, 10, 50, 200])
    arrivals = sorted(rng.uniform(0, span_s) for _ in works)
    calm_from_s = span_s + rng.choice([10, 100, 300])
    script: list[tuple[float, Command]] = [(at, Submit(id, works[id])) for id, at in enumerate(arrivals)]
    script += _make_faults(rng, calm_from_s)
    script.sort(key=lambda entry: entry[0])
    return Scenario(
        config=config,
        pages=pages,
        depth=rng.choice([1, 2, 2, 4]),
        headroom_tokens=rng.choice([0, 0, 1, 4, DECODE_HEADROOM_TOKENS]),
        abort_rate=rng.choice([0, 0.03, 0.15]),
        failure_rate=rng.choice([0, 0, 0.01, 0.05]),
        calm_from_s=calm_from_s,
        works=works,
        script=script,
    )


def right_output(work: Work) -> list[int]:
    """What the fake model says with no scheduler, no cache and no company."""
    tokens, kv = list(work.tokens), list[int]()
    for _ in range(work.max_new_tokens):
        extend_kv(kv, tokens, work.sampling)
        tokens.append(sample(kv[-1], work.sampling))
        if tokens[-1] in work.sampling.stop_token_ids:
            break
    return tokens[len(work.tokens) :]


def _make_work(rng: random.Random, earlier: list[Work], capacity: int) -> Work:
    """Most prompts repeat, cut or continue an earlier conversation. A few fill the pool exactly, or can never fit."""
    tokens: list[int] = []
    if earlier and rng.random() < 0.7:
        other = rng.choice(earlier)
        whole = [*other.tokens, *right_output(other)]
        tokens = whole[: rng.choice([len(other.tokens), len(whole), rng.randint(1, len(whole))])]
    if not tokens or rng.random() < 0.6:
        tokens += rng.choices(range(VOCAB_SIZE), k=rng.randint(1, capacity // rng.choice([2, 4, 16])))
    del tokens[capacity:]
    room, kind = capacity - len(tokens), rng.random()
    wanted = rng.choice([0, 1, rng.randint(2, 12), rng.randint(2, 30), rng.randint(20, 40), rng.randint(2, 90)])
    salt = rng.choice([0, 0, 0, 1])
    stops = frozenset([0] if rng.random() < 0.2 else [])
    return Work(
        tokens=tokens,
        max_new_tokens=room + 1 if kind < 0.02 else room if kind < 0.05 else min(wanted, room),
        sampling=Sampling(seed=rng.choice([0, 0, 1, 2]), choice=salt, stop_token_ids=stops),
        score_from=rng.randint(1, len(tokens)) if rng.random() < 0.15 else None,
        cache_salt=str(salt),
        priority=rng.choice([0, 0, 0, 1, -1]),
    )


def _make_faults(rng: random.Random, calm_from_s: float) -> list[tuple[float, Command]]:
    faults: list[tuple[float, Command]] = []
    tickets = itertools.count()
    for _ in range(rng.choice([0, 1, 4])):
        faults.append((rng.uniform(0, calm_from_s), Flush(next(tickets))))
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.uniform(0, calm_from_s)
        until = min(at + rng.choice([0, 2, 20]), calm_from_s)
        faults.append((at, Pause(next(tickets), rng.choice(["abort", *["retract", "in_place"] * 3]))))
        faults += [(rng.uniform(at, until), Flush(next(tickets))), (until, Resume(next(tickets)))]
    return faults
