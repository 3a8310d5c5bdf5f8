"""The three engines behind one face: a function from a workload and a seed to tokens/s, with a cold cache."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from benchmark.harness import MODELS, checked_rate, child, http_server, ledgerserve, load_tokenizer
from benchmark.limits import has_bf16, usable_cpus
from benchmark.peers import GGUF_TYPES, LLAMA_CPP_PYTHON, OPENVINO_GENAI, PeerCache, gguf_type
from benchmark.workloads import WARM_UP, Workload

OURS, DRAFTING_PEER = "ledgerserve", "llama.cpp, drafting"
DRAFT_MODEL = MODELS["135M"]


class Running(NamedTuple):
    measure: Callable[[Workload, int], float]
    description: str


class Engine(Protocol):
    """An engine with one choice of settings. Its repr names that choice."""

    def start(self, cache: PeerCache, model: str) -> AbstractContextManager[Running]: ...


@dataclass(frozen=True)
class Ledgerserve:
    bits: int
    drafts: bool = False
    file: Path | None = None  # A GGUF file to serve in place of the model, which then gives only the tokenizer.

    @contextmanager
    def start(self, cache: PeerCache, model: str) -> Iterator[Running]:
        file = self.file or (cache.gguf_model(model, "q4") if self.bits == 4 else None)
        draft = cache.gguf_model(DRAFT_MODEL, "q4") if self.bits == 4 and self.drafts else None
        flags = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", str(draft or DRAFT_MODEL)]
        with ledgerserve(model, self.bits, flags if self.drafts else (), file) as server:

            def measure(workload: Workload, seed: int) -> float:
                server.call("/flush_cache", {})
                return server.rate(workload, seed)

            info = server.info()
            weights, kv = info["weight_format"], info["kv_cache_dtype"]
            yield Running(measure, f"{info['version']}, {weights} weights, {kv} KV, {info['kernel_detail']}")


@dataclass(frozen=True)
class LlamaCpp:
    weights: str
    unified_kv: bool = False
    drafts: bool = False
    file: Path | None = field(default=None, repr=False)  # As ours.

    @contextmanager
    def start(self, cache: PeerCache, model: str) -> Iterator[Running]:
        file = self.file or cache.gguf_model(model, self.weights)
        command: list[str | Path] = [cache.llama_program("llama-server"), "-m", file]
        flags = ["-fa", "on", "-kvu" if self.unified_kv else "-no-kvu"]
        if self.drafts:
            command += ["-md", cache.gguf_model(DRAFT_MODEL, self.weights)]
            flags += ["--spec-type", "draft-simple"]
        command += ["-t", str(usable_cpus()), *flags]

        def measure(workload: Workload, seed: int) -> float:
            # It starts in a second, so each workload gets a server with slots of just its size.
            slot_tokens = -(-(workload.prompt_tokens + workload.output_tokens + 1) // 256) * 256
            slots = ["-np", str(workload.concurrency), "-c", str(workload.concurrency * slot_tokens)]
            with http_server([*command, *slots], model) as server:
                server.rate(WARM_UP, seed=0)
                return server.rate(workload, seed)

        # ggml converts the activations of a linear to the type of its weights.
        products = {"f16": "f16 activations", "bf16": "bf16 products"}.get(self.weights, "int8 products")
        settings = f"{gguf_type(model, self.weights)} weights, {products}, f16 KV, {' '.join(flags)}"
        yield Running(measure, f"from llama-cpp-python {LLAMA_CPP_PYTHON}, {settings}")


@dataclass(frozen=True)
class OpenVino:
    bits: int
    precision: str
    narrow_kv: bool = False
    group_size: int = 32  # With integer weights, this many activations are quantized with one scale; 0 for none.

    @contextmanager
    def start(self, cache: PeerCache, model: str) -> Iterator[Running]:
        kv_precision = "u8" if self.narrow_kv else {"f32": "f16", "bf16": "bf16"}[self.precision]
        properties = {
            "INFERENCE_PRECISION_HINT": self.precision,
            "KV_CACHE_PRECISION": kv_precision,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": self.group_size,
            "INFERENCE_NUM_THREADS": usable_cpus(),
        }
        script, folder = Path(__file__).with_name("openvino_worker.py"), cache.openvino_model(model, self.bits)
        with child([cache.python(), script, folder, json.dumps(properties)], piped=True) as worker:

            def measure(workload: Workload, seed: int) -> float:
                assert worker.process.stdin and worker.process.stdout
                prompts = workload.prompts(load_tokenizer(model), seed)
                job = {"prompts": prompts, "output_tokens": workload.output_tokens, "concurrency": workload.concurrency}
                worker.process.stdin.write(json.dumps(job).encode() + b"\n")
                worker.process.stdin.flush()
                if not (line := worker.process.stdout.readline()):
                    raise worker.failure("OpenVINO stopped")
                return checked_rate(workload, **json.loads(line))

            measure(WARM_UP, 0)
            quantized = self.bits <= 8 and self.group_size
            products = f"int8 products in groups of {self.group_size}" if quantized else f"{self.precision} products"
            settings = f"{self.bits}-bit weights, {self.precision} activations, {products}, {kv_precision} KV"
            yield Running(measure, f"GenAI {OPENVINO_GENAI} in-process, {settings}")


Peer = LlamaCpp | OpenVino


def settings_to_try(peer: str, bits: int) -> tuple[Peer, list[dict[str, Any]]]:
    """A first guess, and changes that may be faster. Only the weights' width is fixed, not their exactness."""
    if peer == "llama.cpp":
        *others, weights = GGUF_TYPES[bits]
        return LlamaCpp(weights), [*({"weights": other} for other in others), {"unified_kv": True}]
    first = OpenVino(bits, "bf16" if has_bf16() else "f32")
    changes: list[dict[str, Any]] = [{"precision": "f32"}] if has_bf16() else []
    changes.append({"narrow_kv": True})
    if bits <= 8:
        changes += [{"group_size": 128 if bits == 8 else 64}, {"group_size": 0, "precision": first.precision}]
    return first, changes
