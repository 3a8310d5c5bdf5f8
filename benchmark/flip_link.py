"""The phase flip against both fixed layouts, on two nodes with one core each and a throttled link between them.

The nodes are network namespaces, so it needs root, `ip` and `tc`. The weights are random.
"""

import argparse
import ctypes
import json
import os
import random
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from benchmark.harness import BenchmarkError, child, http_server, launch_command, positive, run_script, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Two very wide layers. On a CPU a sum takes milliseconds, and TP gains in decoding only if a layer takes many more.
SHAPE = {"hidden_size": 16384, "intermediate_size": 4096, "num_hidden_layers": 2, "vocab_size": 1024}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64, "max_position_embeddings": 32768}
LAYOUTS = {"TP": ["--tp", "2"], "PP": ["--pp", "2"], "Flip": ["--tp", "2", "--enable-phase-flip"]}
ADDRESSES = "192.0.2.1", "192.0.2.2"
_CLONE_NEWNET = 0x40000000


class Run(NamedTuple):
    first_token_s: float
    seconds: float
    flips: int
    tokens: list[int]


@contextmanager
def throttled_nodes(mbit: int) -> Iterator[list[str]]:
    """Gives two namespaces, and takes this thread into the first."""
    names = [f"ledgerserve-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as stack:
        for name in names:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for line in f"addr add {address}/24 dev wire", "link set wire up", "link set lo up":
                _run(f"ip -n {name} {line}")
            _run(f"tc -n {name} qdisc add dev wire root tbf rate {mbit}mbit burst 128kb latency 200ms")
        home, first = (
            stack.enter_context(open(path)) for path in ("/proc/thread-self/ns/net", f"/run/netns/{names[0]}")
        )
        stack.callback(ctypes.CDLL(None).setns, home.fileno(), _CLONE_NEWNET)
        if ctypes.CDLL(None).setns(first.fileno(), _CLONE_NEWNET):
            raise BenchmarkError("It cannot enter a network namespace. Run it as root.")
        yield names


def measure(names: list[str], flags: Sequence[str], prompt: int, output: int) -> Run:
    """One request."""
    shape = "--load-format", "dummy", "--json-model-override-args", json.dumps(SHAPE), "--cpu-threads", "1"
    nodes = "--nnodes", "2", "--dist-init-addr", f"{ADDRESSES[0]}:25000", "--chunked-prefill-size", "256"
    command = [*launch_command(MODEL, 16, [*flags, *shape, *nodes]), "--node-rank"]
    params = {"temperature": 0, "max_new_tokens": output, "ignore_eos": True}
    body = {"input_ids": random.Random(0).choices(range(100, 1000), k=prompt), "sampling_params": params}
    with child(["ip", "netns", "exec", names[1], *command, "1"]), http_server([*command, "0"], MODEL) as server:
        began_s = time.perf_counter()
        tokens = json.loads(server.call("/generate", body))["output_ids"]
        seconds, flips = time.perf_counter() - began_s, sum(rank["flips"] for rank in server.info()["phase"] or ())
        firsts = re.findall(rb"time_to_first_token_seconds_sum\{.*\} (\S+)", server.call("/metrics"))
        return Run(sum(map(float, firsts)), seconds, flips, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.flip_link", description=__doc__)
    parser.add_argument("--mbit", type=positive, default=700, help="the link's rate each way (default: 700)")
    parser.add_argument("--prompt-tokens", type=positive, default=6000, help="(default: 6000)")
    parser.add_argument("--output-tokens", type=positive, default=2000, help="(default: 2000)")
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # The namespaces reach nothing, so the model must have been fetched before.
    with throttled_nodes(args.mbit) as names:
        found = {name: measure(names, flags, args.prompt_tokens, args.output_tokens) for name, flags in LAYOUTS.items()}
    if found["Flip"].tokens != found["TP"].tokens:
        raise BenchmarkError("The flipping server gave other tokens than the one in TP.")
    rows = [
        [
            name,
            f"{run.first_token_s:.1f}",
            f"{run.seconds:.1f}",
            str(run.flips),
            f"{run.seconds / found['Flip'].seconds:.2f}",
        ]
        for name, run in found.items()
    ]
    print(table(("Layout", "First token (s)", "In all (s)", "Flips", "Time, beside the flip's"), rows))


def _run(line: str) -> None:
    if (done := subprocess.run(line.split(), capture_output=True, text=True, check=False)).returncode:
        raise BenchmarkError(f"`{line}` failed: {done.stderr.strip()}. It needs root.")


if __name__ == "__main__":
    run_script(main)
