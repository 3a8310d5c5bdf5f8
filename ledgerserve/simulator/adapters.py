"""Adapters in a scenario, and the audit of their slots."""

import itertools
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ledgerserve.config.settings import Config
from ledgerserve.mem_cache.adapter_slots import AdapterSlots
from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.messages import Command, ForgetAdapter, SequenceRequest
from ledgerserve.scheduler.request import Run
from ledgerserve.simulator.violation import require

_DIGESTS = [bytes([number]) for number in range(1, 6)]


def with_lora(rng: random.Random, config: Config) -> Config:
    return replace(
        config,
        enable_lora=True,
        max_loras_per_batch=rng.choice([1, 1, 2, 3]),
        lora_eviction_policy=rng.choice(["lru", "fifo"]),
        lora_drain_wait_threshold=rng.choice([0.0, 0.0, 10.0]),
    )


def choose_adapters(rng: random.Random, sequences: list[SequenceRequest]) -> None:
    """Names and contents vary apart, and more are pinned than the registry would allow."""
    digests, pin_rate = _DIGESTS[: rng.randint(1, len(_DIGESTS))], rng.choice([0, 0.3, 1])
    for sequence in sequences:
        if rng.random() < 0.8:
            sequence.adapter = AdapterRef(rng.choice("ab"), rng.choice(digests), "", pinned=rng.random() < pin_rate)


def unloads(rng: random.Random, until_s: float) -> list[tuple[float, Command]]:
    return [(rng.uniform(0, until_s), ForgetAdapter(rng.choice(_DIGESTS))) for _ in range(rng.choice([0, 2, 10]))]


def check_adapter_slots(pool: AdapterSlots, runs: Iterable[Run]) -> None:
    leases: Counter[bytes] = Counter()
    for run in runs:
        digest = run.request.inputs.adapter_digest
        require(run.lease.adapter_slot is pool.filled.get(digest), "a run's adapter slot is not that of its adapter")
        require(not digest or digest in pool.filled, "a run's adapter has no slot")
        leases.update([digest] if digest else [])
    ids = itertools.chain(pool.free, (slot.id for slot in pool.filled.values()))
    require(sorted(ids) == list(range(pool.capacity)), "an adapter slot is lost, or has two owners")
    require(len(pool.pinned) < pool.capacity, "pinned adapters have all the slots")
    held, stats = len(leases.keys() | pool.pinned), pool.stats()
    counted = pool.capacity - len(pool.filled), len(pool.filled) - held, held
    claimed = stats.free, stats.cached, stats.held
    require(counted == claimed, f"the adapter pool's accounts are {counted}, but the ledger says {claimed}")
