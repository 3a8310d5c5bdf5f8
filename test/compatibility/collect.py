"""Everything that this version offers, seen from outside: commands, HTTP, sockets and `ledgerserve.__all__`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from compatibility import commands, generation, inputs, operations, python_api, telemetry
from support.checkpoints import tiny_checkpoint
from support.ranks import free_ports
from support.scripted import scripted_checkpoint

import ledgerserve

PLAIN_FLAGS = "--max-total-tokens", "64k", "--cpu-threads", 1  # As the `tiny_server` fixture has them.
_SMALL = "--device", "cpu", "--cpu-threads", 1, "--enable-hierarchical-cache"


def collect(plain, launch, folder):
    """`plain` serves a tiny model with `PLAIN_FLAGS`, and is left as it was. `launch` starts two more servers."""
    port = free_ports(4)
    several, featured = _launch_several(launch, plain.model, folder), _launch_featured(launch, port, folder)
    parts = _several_models(several), _every_feature(featured, port), _defaults(plain, folder)
    with ThreadPoolExecutor(len(parts)) as pool:
        return set().union(*pool.map(set, parts), python_api.exports(ledgerserve))


def _launch_several(launch, dense, folder):
    hybrid = tiny_checkpoint(folder / "hybrid", "qwen3_5")
    command = sys.executable, "-m", "ledgerserve", "serve", str(hybrid), dense
    return launch(*_SMALL, "--memory-budget", "64MiB", model=hybrid, command=command, wait=False)


def _launch_featured(launch, port, folder):
    events = {"endpoint": f"tcp://127.0.0.1:{port}", "replay_endpoint": f"tcp://127.0.0.1:{port + 2}"}
    return launch(
        *(*_SMALL, "--max-total-tokens", telemetry.POOL_TOKENS, "--dp-size", 2, "--api-key", "key"),
        *("--kv-events-config", json.dumps({"publisher": "zmq", **events})),
        *("--speculative-algorithm", "NGRAM", "--speculative-num-steps", 2),
        # The host tier is so large that it never evicts.
        *("--hicache-ratio", 16, "--hicache-storage-backend", "file", "--hicache-storage-dir", folder / "kv"),
        model=scripted_checkpoint(folder / "scripted"),
        wait=False,
    )


def _defaults(server, folder):
    yield from commands.flags()
    yield from commands.simulation(folder)
    yield from commands.benchmark(server, folder)
    yield from inputs.routes(server)
    yield from inputs.defaults(server)
    yield from telemetry.metrics(server, "defaults")


def _every_feature(server, port, case="every feature"):
    server.wait_for_start()
    yield from generation.answers(server)
    yield from generation.errors(server)
    yield from operations.reads(server, case)
    yield from operations.older_names(server, case)
    yield from operations.without_a_key(server)
    yield from telemetry.metrics(server, case, copies=True)
    yield from telemetry.kv_events(server, port, port + 2)
    yield from operations.controls(server, case)


def _several_models(server, case="several models"):
    server.wait_for_start()
    yield from operations.naming(server)
    yield from operations.reads(server, case)
    yield from telemetry.metrics(server, case, copies=True)
    yield from operations.controls(server, case, model=server.model)
