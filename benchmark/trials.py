"""Finds each peer's fastest settings for each workload on this processor. Rates once measured are kept."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchmark.engines import Engine, candidates
from benchmark.harness import MODELS
from benchmark.limits import processor, usable_cpus
from benchmark.peers import LLAMA_CPP_PYTHON, OPENVINO_GENAI, PeerCache
from benchmark.workloads import WORKLOADS

TRIAL_MODEL = MODELS["135M"]


def trials_file(cache: PeerCache) -> Path:
    return cache.root / "trials.json"


def fastest(cache: PeerCache, peer: str, bits: int, workloads: Sequence[str]) -> dict[str, Engine]:
    """By workload, the candidate that won one wave of it on the small model."""
    file = trials_file(cache)
    kept = json.loads(file.read_text()) if file.exists() else {}
    rates = kept.setdefault(f"{processor()}, {usable_cpus()} threads, {LLAMA_CPP_PYTHON}, {OPENVINO_GENAI}", {})
    engines = candidates(peer, bits)
    for engine in engines:
        known = rates.setdefault(repr(engine), {})
        if missing := [name for name in workloads if name not in known]:
            with engine.start(cache, TRIAL_MODEL) as running:
                for name in missing:
                    known[name] = running.measure(WORKLOADS[name].one_wave(), 0)
                    print(f"Trial of {engine}, {name}: {known[name]:.1f} tokens/s", flush=True)
            file.write_text(json.dumps(kept, indent=1))
    return {name: max(engines, key=lambda engine: rates[repr(engine)][name]) for name in workloads}
