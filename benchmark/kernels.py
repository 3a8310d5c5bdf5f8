"""Times single steps of the cpu back end, with no server around it, and gives the rates that they amount to.

Compare the rates with the machine's own, from `python -m benchmark.limits`. For quantized weights, give
--model a quantized checkpoint's folder or a GGUF file.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from random import Random
from statistics import median

from benchmark.harness import model_folder, positive, run_script, script_parser
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.model_source import ModelSource
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import NewSequence, PageRun, StepPlan

PAGE = 16
GREEDY = Sampling(temperature=0)


@dataclass(frozen=True)
class Step:
    rows: int
    start: int
    tokens: int = 1  # In each row.
    shared: int = 0  # Positions whose pages the rows have in common.
    sampling: Sampling = GREEDY

    def operations(self, spec: ModelSpec) -> float:
        shapes = ModelSource(Config(load_format="dummy"), spec, Path()).shapes
        body = sum(math.prod(shape) for name, shape in shapes.items() if "_proj" in name)
        attention = 2 * sum(spec.heads(kv.layer) * kv.head_dim for kv in spec.kv) * (self.start + (self.tokens + 1) / 2)
        return 2 * self.rows * (self.tokens * (body + attention) + spec.vocab_size * spec.hidden_size)

    def kv_tokens(self) -> int:
        return self.shared + self.rows * (self.start + self.tokens - self.shared)


STEPS = {
    "decode-1": Step(rows=1, start=192),
    "decode-16": Step(rows=16, start=160),
    "decode-16-top-p": Step(rows=16, start=160, sampling=Sampling(temperature=0.8, top_p=0.9, seed=1)),
    "decode-8-shared": Step(rows=8, start=1072, shared=1024),
    "prefill-128": Step(rows=1, start=0, tokens=128),
    "prefill-512": Step(rows=1, start=0, tokens=512),
    "prefill-512-late": Step(rows=1, start=1536, tokens=512),
}


def prepare(worker: Worker, step: Step, vocab_size: int, slots: Iterator[int], pages: Iterator[int]) -> StepPlan:
    """Computes what comes before the step. Its KV must be real: memory that was never written costs nothing to read."""
    length, rng = step.start + step.tokens, Random(0)
    prefix, prefix_pages = rng.choices(range(vocab_size), k=step.shared), list(islice(pages, step.shared // PAGE))
    own = list(islice(slots, step.rows))
    for slot in own:
        tokens = prefix + rng.choices(range(vocab_size), k=length - step.shared)
        table = prefix_pages + list(islice(pages, (length - step.shared) // PAGE + 1))
        known = 0 if slot == own[0] else step.shared
        new = NewSequence(slot, tokens, length, step.sampling, length)
        worker.launch(StepPlan([new], [PageRun(slot, 0, table)], [], [], [], [])).wait()
        if step.start > known:
            worker.launch(StepPlan([], [], [slot], [known], [step.start - known], [False])).wait()
    return StepPlan([], [], own, [step.start] * step.rows, [step.tokens] * step.rows, [True] * step.rows)


def main() -> None:
    parser = script_parser("kernels", __doc__, rounds=9)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--quantization", choices=["int8", "fp8"])
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32"])
    parser.add_argument("--cpu-isa", default="auto", choices=["auto", "avx512", "avx2", "portable"])
    parser.add_argument("--cpu-threads", type=positive)
    args = vars(parser.parse_args())
    folder, rounds, names = model_folder(args.pop("model")), args.pop("rounds"), args.pop("steps")
    config = Config(kernel_backend="cpu", max_total_tokens=16384, page_size=PAGE, **args)
    spec = read_model_spec(folder, config)
    worker = Worker(config, spec, folder, folder, lambda done, total: None)
    slots, pages = count(), count()
    plans = {name: prepare(worker, STEPS[name], spec.vocab_size, slots, pages) for name in names}
    seconds: dict[str, list[float]] = {name: [] for name in names}
    # In turn, so that a machine that drifts slows all steps alike. Short steps come in runs, as they do in a server.
    for _ in range(rounds):
        for name, plan in plans.items():
            seconds[name] += [worker.launch(plan).wait().seconds for _ in range(5 if plan.counts[0] == 1 else 1)]
    print(f"{worker.info.kernel_detail}\n{'step':18}{'median ms':>10}{'best ms':>10}{'GB/s':>8}{'GOP/s':>8}")
    for name, times in seconds.items():
        step, typical = STEPS[name], median(times)
        read = worker.info.weight_bytes + step.kv_tokens() * worker.info.kv_bytes_per_token
        rates = f"{read / typical / 1e9:8.1f}{step.operations(spec) / typical / 1e9:8.0f}"
        print(f"{name:18}{typical * 1e3:10.2f}{min(times) * 1e3:10.2f}{rates}")


if __name__ == "__main__":
    run_script(main)
