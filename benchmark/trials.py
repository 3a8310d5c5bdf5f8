"""Finds each peer's fastest settings for each workload on this processor. Rates once measured are kept."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmark.engines import Engine, settings_to_try
from benchmark.harness import MODELS
from benchmark.limits import processor, usable_cpus
from benchmark.peers import LLAMA_CPP_PYTHON, OPENVINO_GENAI, PeerCache
from benchmark.workloads import TRIAL_WORKLOADS

TRIAL_MODEL = MODELS["135M"]


def trials_file(cache: PeerCache) -> Path:
    return cache.root / "trials.json"


def fastest(cache: PeerCache, peer: str, bits: int, workloads: Sequence[str]) -> dict[str, Engine]:
    """Tries one change at a time on the small model, and keeps it for the workloads that it makes faster."""
    file = trials_file(cache)
    kept = json.loads(file.read_text()) if file.exists() else {}
    rates = kept.setdefault(f"{processor()}, {usable_cpus()} threads, {LLAMA_CPP_PYTHON}, {OPENVINO_GENAI}", {})
    first, changes = settings_to_try(peer, bits)
    best = dict.fromkeys(workloads, first)
    for change in [{}, *changes]:
        tried = {name: replace(engine, **change) for name, engine in best.items()}
        for engine in dict.fromkeys(tried.values()):
            known = rates.setdefault(repr(engine), {})
            if missing := [name for name in workloads if tried[name] == engine and name not in known]:
                known |= _trial(cache, engine, missing)
                file.write_text(json.dumps(kept, indent=1))
        best = {name: max(best[name], tried[name], key=lambda engine: rates[repr(engine)][name]) for name in workloads}
    return dict(best)


def _trial(cache: PeerCache, engine: Engine, workloads: Sequence[str]) -> dict[str, float]:
    with engine.start(cache, TRIAL_MODEL) as running:
        rates = {name: running.measure(TRIAL_WORKLOADS[name], 0) for name in workloads}
    print(f"Trial of {engine}: {', '.join(f'{name} {rate:.1f}' for name, rate in rates.items())}", flush=True)
    return rates
