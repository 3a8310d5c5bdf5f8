"""Measures the machine's bandwidth and arithmetic rates, and works out the most that they allow on a workload."""

import json
import math
import os
import platform
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.harness import BenchmarkError, run_script
from benchmark.workloads import Workload

_CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Machine:
    processor: str
    threads: int
    bytes_per_s: float
    fp32_ops_per_s: float
    bf16_ops_per_s: float
    int16_ops_per_s: float
    int8_ops_per_s: float

    def describe(self) -> str:
        return (
            f"{self.processor}, {self.threads} threads: reads {self.bytes_per_s / 1e9:.1f} GB/s, "
            f"{self.fp32_ops_per_s / 1e9:.0f} GFLOP/s in fp32, {self.bf16_ops_per_s / 1e9:.0f} in bf16, "
            f"{self.int16_ops_per_s / 1e9:.0f} GOP/s in int16, {self.int8_ops_per_s / 1e9:.0f} in int8"
        )


def usable_cpus() -> int:
    """The affinity mask and the container's quota count: a peer with more threads than that would be crippled."""
    cpus = len(os.sched_getaffinity(0))
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return cpus if quota == "max" else min(cpus, math.ceil(int(quota) / int(period)))


def processor() -> str:
    """With family and model, because a virtual machine often has one name for all generations."""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", _CPU_INFO.read_text(), re.MULTILINE))
    if len(fields) < 3:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def has_bf16() -> bool:
    return re.search(r"\b(avx512_)?bf16\b", _CPU_INFO.read_text()) is not None


def measure_machine() -> Machine:
    native = "-mcpu=native" if platform.machine() == "aarch64" else "-march=native"
    with tempfile.TemporaryDirectory() as folder:
        source, probe = Path(__file__).with_name("probe.c"), Path(folder) / "probe"
        try:
            subprocess.run(["cc", "-O2", native, "-ffp-contract=fast", "-pthread", source, "-o", probe], check=True)
            rates = json.loads(subprocess.check_output([probe, str(usable_cpus())]))
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchmarkError(f"The probe failed: {error}. It needs a C compiler and 1 GiB of memory.") from None
    return Machine(processor(), usable_cpus(), **rates)


def weight_counts(config: dict[str, Any]) -> tuple[int, int]:
    """Of the layers, and of the head."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    attention = 2 * (heads + config["num_key_value_heads"]) * (config.get("head_dim") or hidden // heads)
    body = config["num_hidden_layers"] * hidden * (attention + 3 * config["intermediate_size"])
    return body, hidden * config["vocab_size"]


def limit(machine: Machine, config: dict[str, Any], bits: float, workload: Workload) -> float:
    """Tokens/s if a shared prefix is computed once, and every step takes the longer of its reads and its arithmetic.

    `config` is a Llama-like model's config.json, and `bits` what a weight takes. Attention runs at the fastest 16-bit
    rate; reading KV is left out.
    """
    hidden, heads, layers = config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]
    head_dim = config.get("head_dim") or hidden // heads
    body, head = weight_counts(config)
    wide_ops_per_s = max(machine.fp32_ops_per_s, machine.bf16_ops_per_s, machine.int16_ops_per_s)
    seconds_per_weight = 2 / (machine.int8_ops_per_s if bits <= 8 else wide_ops_per_s)
    read_s = (body + head) * bits / 8 / machine.bytes_per_s

    def compute_s(start: int, end: int) -> float:
        attended = (start + 1 + end) * (end - start) / 2
        attention_s = attended * 4 * layers * heads * head_dim / wide_ops_per_s
        return float((end - start) * body * seconds_per_weight + attention_s)

    prompt, at_once, logits_s = workload.prompt_tokens, workload.concurrency, head * seconds_per_weight
    steps_s = [compute_s(workload.shared_tokens, prompt)]
    steps_s += [compute_s(position, position + 1) for position in range(prompt, prompt + workload.output_tokens - 1)]
    wave_s = sum(max(read_s, at_once * (step_s + logits_s)) for step_s in steps_s)
    total_s = workload.groups * compute_s(0, workload.shared_tokens) + wave_s * workload.requests / at_once
    return float(workload.counted_tokens / total_s)


if __name__ == "__main__":
    run_script(lambda: print(measure_machine().describe()))
