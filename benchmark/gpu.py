"""Decode and prefill on one GPU, as shares of what the card can do, and beside SGLang if it is installed.

The weights are random, in the shapes of real models, so it needs no network.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmark.harness import BenchmarkError, Server, http_server, positive, run_script, table
from ledgerserve.architectures.layers import ExpertsSpec
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.doctor.checks import speed
from ledgerserve.model_executor.model_source import ModelSource
from ledgerserve.model_executor.weights.checkpoint import EMBEDDING, HEAD

_COMMON = {"dtype": "bfloat16", "max_position_embeddings": 16384, "tie_word_embeddings": False, "eos_token_id": 0}
MODELS: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": speed.LLAMA_8B | _COMMON | {"model_type": "llama"},
    "Qwen3-30B-A3B": _COMMON
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048}
    | {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "Qwen3.5-9B": _COMMON
    | {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 4096}
    | {"num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
    | {"intermediate_size": 12288, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
}
OURS, PEER = "ledgerserve", "sglang"
_LEAST_START_S, _MEASURING_S = 20, 25


class Sizes(NamedTuple):
    streams: tuple[int, ...] = (1, 32, 256)
    prompt: int = 128  # Of each stream.
    decoded: int = 192
    prefill: int = 8192

    @property
    def names(self) -> list[str]:
        return [*(f"decode, {count} at once" for count in self.streams), f"prefill of {self.prefill}"]


def write_model(folder: Path, config: dict[str, Any]) -> None:
    """No weights, and a tokenizer whose tokens are the bytes and then numbers."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    texts = [*pre_tokenizers.ByteLevel.alphabet(), *map(str, range(256, config["vocab_size"]))]
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(texts)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def limits(folder: Path, sizes: Sizes, bandwidth: float, flops: float) -> list[float]:
    """Tokens/s if a decode took only the reading of its bytes, and a prefill only its products. Routing is even."""
    config = Config(load_format="dummy")
    spec = read_model_spec(folder, config)
    counts = {name: math.prod(shape) for name, shape in ModelSource(config, spec, folder).shapes.items()}
    routed = sum(count for name, count in counts.items() if ".experts." in name)
    dense = sum(count for name, count in counts.items() if name not in (EMBEDDING, HEAD)) - routed
    chosen = next((one.mlp.chosen / one.mlp.count for one in spec.layers if isinstance(one.mlp, ExpertsSpec)), 0.0)
    kv = sum(2 * shape.kv_heads * shape.head_dim for shape in spec.kv) * (sizes.prompt + sizes.decoded / 2)
    each = 2 * kv + 8 * (spec.state.slot_floats if spec.state else 0)  # A state is read and written.

    def decode(streams: int) -> float:
        weights = dense + counts[EMBEDDING] + routed * (1 - (1 - chosen) ** streams)
        return float(streams * bandwidth / (2 * weights + streams * each))

    attention = sum(spec.heads(shape.layer) * shape.head_dim for shape in spec.kv) * sizes.prefill
    return [*map(decode, sizes.streams), flops / (2 * (dense + routed * chosen + attention))]


def rates(server: Server, sizes: Sizes, vocab_size: int) -> list[float]:
    """A decode's time is what a batch takes beyond the same batch with one new token. No prompt is in a cache."""
    rng = np.random.default_rng(0)

    def seconds(streams: int, prompt: int, new: int) -> float:
        sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        body = {"input_ids": rng.integers(1, vocab_size, (streams, prompt)).tolist(), "sampling_params": sampling}
        started = time.perf_counter()
        replies = json.loads(server.call("/generate", body))
        if [reply["meta_info"]["completion_tokens"] for reply in replies] != [new] * streams:
            raise BenchmarkError(f"{streams} streams did not all get {new} tokens.")
        return time.perf_counter() - started

    def decode(streams: int) -> float:
        first = min(seconds(streams, sizes.prompt, 1) for _ in range(2))
        return streams * sizes.decoded / (seconds(streams, sizes.prompt, 1 + sizes.decoded) - first)

    seconds(max(sizes.streams), sizes.prompt, 2)
    return [*map(decode, sizes.streams), sizes.prefill / median(seconds(1, sizes.prefill, 1) for _ in range(3))]


def measure(
    configs: dict[str, dict[str, Any]], engines: dict[str, Sequence[str]], sizes: Sizes, card: tuple[float, float],
    seconds: float,
) -> str:  # fmt: skip
    """All models on ours come first. What fails or finds no time left is named below the table."""
    give_up_s, found, notes, body = time.monotonic() + seconds, {}, [], []
    with tempfile.TemporaryDirectory() as root:
        for name, config in configs.items():
            write_model(Path(root, name), config)
        for engine, name in ((engine, name) for engine in engines for name in configs):
            flags = "--model-path", f"{root}/{name}", "--load-format", "dummy"
            try:
                if (left_s := give_up_s - time.monotonic() - _MEASURING_S) < _LEAST_START_S:
                    raise BenchmarkError("No time was left. Raise --minutes, or name fewer --models.")
                with http_server([*engines[engine], *flags], name, left_s) as server:
                    found[engine, name] = rates(server, sizes, configs[name]["vocab_size"])
                    failed = server.info().get("failed_fast_paths", {})
                notes += [f"{engine} on {name} ran without {path}: {reason}." for path, reason in failed.items()]
            except (BenchmarkError, OSError) as error:
                notes.append(f"{engine} on {name} was not measured: {error}")
        for name in (name for name in configs if (OURS, name) in found):
            peers = found.get((PEER, name), [math.nan] * len(sizes.names))
            columns = sizes.names, found[OURS, name], limits(Path(root, name), sizes, *card), peers
            for work, ours, limit, theirs in zip(*columns, strict=True):
                beside = ["", ""] if math.isnan(theirs) else [f"{theirs:,.0f}", f"{ours / theirs:.2f}"]
                body.append([name, work, f"{ours:,.0f}", f"{ours / limit:.0%}", *beside])
    header = "Model", "Work", "Tokens/s", "Of the card's bandwidth or FLOP/s", "SGLang", "Ratio"
    return "\n".join([table(header, body), *notes])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="(default: all)")
    parser.add_argument(
        "--minutes", type=positive, default=8, help="it starts nothing that would end later (default: 8)"
    )
    parser.add_argument("--sglang-python", help="that of SGLang's environment (default: this one, if it has SGLang)")
    args, started = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        raise BenchmarkError("PyTorch finds no NVIDIA GPU. On a CPU, run `python -m benchmark.compare`.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    bandwidth, flops = card = speed.measure_limits(speed.Sizes(), torch.bfloat16, torch.device("cuda"))
    torch.cuda.empty_cache()
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e9:,.0f} GB/s, {flops / 1e12:,.0f} TFLOP/s\n", flush=True)
    engines: dict[str, Sequence[str]] = {OURS: [sys.executable, "-m", "ledgerserve.launch_server", "--device", "cuda"]}
    if python := args.sglang_python or (find_spec(PEER) and sys.executable):
        engines[PEER] = [python, "-m", "sglang.launch_server"]
    seconds = 60 * args.minutes - (time.monotonic() - started)
    print(measure({name: MODELS[name] for name in args.models}, engines, Sizes(), card, seconds))


if __name__ == "__main__":
    run_script(main)
