"""What a seed stands for: a configuration, a load, and the faults that strike it."""

import copy
import dataclasses
import itertools
import math
import random
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ledgerserve.config.settings import Config, KvEventsConfig
from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.groups import Exchange, PoolSizes, Window
from ledgerserve.protocol.inputs import Image
from ledgerserve.protocol.maintenance import LoadWeights, Measure
from ledgerserve.protocol.messages import (
    Command,
    Flush,
    Maintain,
    Pause,
    PauseMode,
    Resize,
    Resume,
    SequenceRequest,
    Submit,
)
from ledgerserve.protocol.sampling import Pool, Sampling
from ledgerserve.protocol.step import TowerShape
from ledgerserve.scheduler.adder import DECODE_HEADROOM_TOKENS
from ledgerserve.simulator.adapters import choose_adapters, unloads, with_lora
from ledgerserve.simulator.model import VOCAB_SIZE, right_output
from ledgerserve.simulator.testbed import Pools

_PAUSE_MODES: list[PauseMode] = ["abort", "retract", "retract", "retract", "in_place", "in_place", "in_place"]


@dataclass(frozen=True)
class Scenario:
    config: Config
    pools: Pools
    depth: int
    headroom_tokens: int  # Mostly less than the server's, so that short answers already cause retractions.
    abort_rate: float  # These three are chances in each turn.
    failure_rate: float
    flip_rate: float
    refusal_rate: float  # Of flips, to the very end.
    calm_from_s: float  # No fault strikes from here on.
    sequences: list[SequenceRequest]  # By id.
    script: list[tuple[float, Command]]


def make_scenario(rng: random.Random) -> Scenario:
    of_images = random.Random(copy.copy(rng).random())  # Apart, so that they change no other seed's choices.
    of_adapters = random.Random(str(copy.copy(rng).random()))
    of_flips = random.Random(f"flips {copy.copy(rng).random()}")
    config = _make_config(rng)
    pages = max(rng.choice([20, 48, 64, 100, 240]) // config.page_size, 1)
    states = rng.choice([1, 2, 4, 4, 8, 40]) if rng.random() < 0.4 else 0
    window = _make_window(rng) if rng.random() < 0.4 else None
    tower = _make_tower(of_images, config, states) if of_images.random() < 0.25 else None
    if window and tower and tower.whole:
        window = replace(window, longest_row=tower.capacity)
    least = min(window.most_pages(config.decode_lead, config.page_size), pages) if window else 0
    device = PoolSizes(pages, least and rng.choice([least, least + 1, 2 * least, 4 * least, pages]), states)
    tiered = config.uses_radix_cache and rng.random() < 0.3
    sequences: list[SequenceRequest] = []
    for _ in range(rng.randint(4, 20)):
        sequences.append(_make_sequence(rng, sequences, pages * config.page_size))
        if tower:
            sequences[-1].images = _make_images(of_images, sequences, tower)
    for sequence in sequences[::3]:
        sequence.sampling = replace(sequence.sampling, experts_from=len(sequence.tokens) // 3)
    for sequence in sequences if config.disaggregation_mode != "null" else ():
        _with_kv_transfer(rng, sequence, config)
    if config.disaggregation_mode == "null" and not config.speculative_algorithm:
        _perhaps_pooled(sequences, may_be_whole=not (states or window or tiered or config.uses_copies))
    span_s = rng.choice([1, 10, 50, 200])
    arrivals = sorted(rng.uniform(0, span_s) for _ in sequences)
    calm_from_s = span_s + rng.choice([10, 100, 300])
    script: list[tuple[float, Command]] = []
    if of_adapters.random() < 0.25:
        config, script = with_lora(of_adapters, config), unloads(of_adapters, calm_from_s)
        choose_adapters(of_adapters, sequences)
    script += [(at, _submit(id, sequences[id])) for id, at in enumerate(arrivals)]
    script += _make_faults(rng, calm_from_s, device)
    flips = config.topology.stages == 1 and not (tiered or config.uses_copies or any(one.pool for one in sequences))
    if flips := flips and of_flips.random() < 0.3:
        policy: Any = of_flips.choice(["auto", "auto", "manual"])
        config = dataclasses.replace(
            config, tp_size=of_flips.choice([2, 3]), enable_phase_flip=True, phase_flip_policy=policy
        )
    script.sort(key=lambda entry: entry[0])
    host = PoolSizes(*(math.ceil(count * rng.choice([0.5, 2, 4])) for count in device))
    return Scenario(
        config=config,
        pools=Pools(device, host if tiered else None, window, _make_exchange(rng, device) if window else None, tower),
        depth=max(rng.choice([1, 2, 2, 4]), config.topology.stages),
        headroom_tokens=rng.choice([0, 0, 1, 4, DECODE_HEADROOM_TOKENS]),
        abort_rate=rng.choice([0, 0.03, 0.15]),
        failure_rate=rng.choice([0, 0, 0.01, 0.05]),
        flip_rate=of_flips.choice([0, 0.05, 0.5, 1]) * flips,
        refusal_rate=of_flips.choice([0, 0, 0.3, 1]),
        calm_from_s=calm_from_s,
        sequences=sequences,
        script=script,
    )


def other_sizes(rng: random.Random, device: PoolSizes) -> PoolSizes:
    return PoolSizes(*(rng.randint(count // 3, 2 * count) for count in device))


def _make_window(rng: random.Random) -> Window:
    size, chunk = rng.choice([1, 2, 5, 8, 17, 40]), rng.choice([4, 6, 16])
    return rng.choice([Window(size), Window(size), Window(size), Window(0, (chunk,)), Window(size, (chunk,))])


def _make_exchange(rng: random.Random, device: PoolSizes) -> Exchange | None:
    stages = rng.choice([[], [(1, 5)], [(1, 1)], [(3, 1)], [(1, 3), (2, 2)], [(1, 0), (1, 4)]])
    most = PoolSizes(*(count * rng.choice([2, 100]) for count in device))
    return Exchange(frozenset(PoolSizes(*stage) for stage in stages), most) if stages else None


def _make_config(rng: random.Random) -> Config:
    settings: dict[str, Any] = {}
    if rng.random() < 0.35:
        settings["speculative_algorithm"] = algorithm = rng.choice(["NGRAM", "STANDALONE", "STANDALONE"])
        settings["speculative_draft_model_path"] = "draft" if algorithm == "STANDALONE" else None
        settings["speculative_num_steps"] = rng.choice([None, 1, 3, 9])
    if rng.random() < 0.2:
        settings["pp_size"] = rng.choice([2, 3])
    if rng.random() < 0.1:
        settings["disable_radix_cache"] = True
    else:
        if rng.random() < 0.3:
            settings["kv_events_config"] = KvEventsConfig("zmq", format=rng.choice(["default", "dynamo"]))
        if rng.random() < 0.25:
            settings["hicache_storage_backend"] = "file"
        if rng.random() < 0.25:
            settings["disaggregation_mode"] = rng.choice(["prefill", "decode"])
    if settings.get("disaggregation_mode") == "decode":
        settings["disaggregation_decode_enable_radix_cache"] = rng.random() < 0.5
        settings["disaggregation_decode_enable_offload_kvcache"] = "hicache_storage_backend" in settings
    elif "disable_radix_cache" not in settings and rng.random() < 0.4:
        settings["schedule_policy"] = "lpm"
    return Config(
        page_size=rng.choice([1, 2, 3, 4, 8, 16]),
        chunked_prefill_size=rng.choice([-1, 3, 7, 16, 32, 64]) if rng.random() < 0.95 else 1,
        max_running_requests=rng.choice([1, 2, 4, 8, 32, 32]),
        admission=rng.choice(["ledger", "ledger", "ledger", "strict"]),
        schedule_aging_timeout=rng.choice([5.0, 50.0, 1e6]),
        target_itl_ms=rng.choice([None, None, 2000.0]),
        **settings,
    )


def _make_sequence(rng: random.Random, earlier: list[SequenceRequest], capacity: int) -> SequenceRequest:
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
    stops = frozenset([0] if rng.random() < 0.2 else [])
    return SequenceRequest(
        tokens=tokens,
        max_new_tokens=room + 1 if kind < 0.02 else room if kind < 0.05 else min(wanted, room),
        sampling=Sampling(seed=rng.choice([0, 0, 1, 2]), stop_token_ids=stops, grammar=rng.choice([None, None, "any"])),
        score_from=rng.randint(1, len(tokens)) if rng.random() < 0.15 else None,
        cache_salt=rng.choice(["", "", "", "1"]),
        priority=rng.choice([0, 0, 0, 1, -1]),
    )


def _perhaps_pooled(sequences: list[SequenceRequest], *, may_be_whole: bool) -> None:
    """It draws by itself, so the other seeds keep their scenarios."""
    rng = random.Random(bytes(sequences[-1].tokens) + bytes([len(sequences)]))
    whole = may_be_whole and rng.random() < 0.7
    for sequence in sequences if rng.random() < 0.15 else ():
        last = len(sequence.tokens) - 1
        sequence.pool = Pool(rng.choice([0, last, last, rng.randint(0, last)]), whole)
        sequence.max_new_tokens, sequence.score_from, sequence.images, sequence.in_bulk = 0, None, (), last % 2 == 0


def _make_tower(rng: random.Random, config: Config, states: int) -> TowerShape:
    """A snapshot or a KV transfer may need a row to end anywhere, so no model with either takes images whole."""
    whole = config.disaggregation_mode == "null" and not states and rng.random() < 0.4
    return TowerShape(rng.choice([6, 12, 40]), ((1, 0), (4, 1), (8, 0))[: rng.choice([1, 3])], whole)


def _make_images(rng: random.Random, sequences: list[SequenceRequest], tower: TowerShape) -> tuple[Image, ...]:
    """For the last of them: mostly those of a prompt that begins alike. There are few pictures, so that they recur."""
    *earlier, tokens = [sequence.tokens for sequence in sequences]
    alike = [at for at, other in enumerate(earlier) if other[:3] == tokens[:3]]
    inherited = sequences[rng.choice(alike)].images if alike else ()
    images = list(itertools.takewhile(lambda image: image.end <= len(tokens) and rng.random() < 0.8, inherited))
    while rng.random() < 0.7:
        rows, columns = rng.choice([1, 2]), rng.choice([1, 3, tower.capacity // 2])
        position = (images[-1].end if images else 0) + rng.choice([0, 1, 5, 11])
        if position + rows * columns <= len(tokens):
            digest = bytes([rng.randrange(3), rows, columns])
            images.append(Image(position, rows, columns, digest, pixels=digest))
    return tuple(images)


def _with_kv_transfer(rng: random.Random, sequence: SequenceRequest, config: Config) -> None:
    if config.disaggregation_mode == "decode":
        sequence.kv_transfer = KvTransfer(room=0)
        return
    end = (len(sequence.tokens) - 1) // config.page_size
    end = rng.choice([end, end, rng.randint(0, end)])
    sequence.kv_transfer = KvTransfer(
        room=0, asked=True, first_page=rng.choice([0, 0, rng.randint(0, end), end]), end_page=end
    )
    sequence.max_new_tokens = min(sequence.max_new_tokens, 1)


def _submit(id: int, sequence: SequenceRequest) -> Submit:
    """A prefill server learns only later what decode asks for."""
    asked = sequence.kv_transfer and sequence.kv_transfer.asked
    return Submit(id, replace(sequence, kv_transfer=KvTransfer(room=0)) if asked else sequence)


def _make_faults(rng: random.Random, calm_from_s: float, device: PoolSizes) -> list[tuple[float, Command]]:
    faults: list[tuple[float, Command]] = []
    tickets = itertools.count()
    for _ in range(rng.choice([0, 1, 4])):
        faults.append((rng.uniform(0, calm_from_s), Flush(next(tickets))))
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.uniform(0, calm_from_s)
        until = min(at + rng.choice([0, 2, 20]), calm_from_s)
        faults.append((at, Pause(next(tickets), rng.choice(_PAUSE_MODES))))
        faults += [(rng.uniform(at, until), Flush(next(tickets))), (until, Resume(next(tickets)))]
    for _ in range(rng.choice([0, 0, 0, 2, 12])):
        sizes = other_sizes(rng, device)
        faults.append((rng.uniform(0, calm_from_s), Resize(next(tickets), sizes)))
    if rng.random() < 0.2:
        faults.append((rng.uniform(0, calm_from_s), Maintain(next(tickets), Measure())))
    if rng.random() < 0.15:
        faults.append((rng.uniform(0, calm_from_s), Maintain(next(tickets), LoadWeights(""), discard=True)))
    return faults
