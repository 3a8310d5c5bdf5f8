"""The change in perplexity from `--quantization int8`, scored through the server."""

import json
import platform
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from benchmark.harness import BenchmarkError, ledgerserve, load_tokenizer, positive, run_script, script_parser
from ledgerserve.bench.traces import read_text

WINDOW_TOKENS = 512


def spread_windows(ids: list[int], most: int) -> list[list[int]]:
    """Windows that do not overlap, from all over the text."""
    count = min(most, len(ids) // WINDOW_TOKENS)
    if count < 2:
        raise BenchmarkError(f"This needs 2 windows of {WINDOW_TOKENS} tokens. Give a longer --text or more --windows.")
    return [ids[start : start + WINDOW_TOKENS] for start in (i * len(ids) // count for i in range(count))]


def losses(model: str, bits: int, windows: list[list[int]]) -> NDArray[np.float64]:
    """Each window's mean negative logprob, over all its tokens but the first."""
    with ledgerserve(model, bits) as server:
        body = {"prompt": windows, "max_tokens": 1, "echo": True, "logprobs": 0, "temperature": 0}
        choices = sorted(json.loads(server.call("/v1/completions", body))["choices"], key=lambda one: one["index"])
    return np.array([-np.mean(choice["logprobs"]["token_logprobs"][1:WINDOW_TOKENS]) for choice in choices])


def main() -> None:
    parser = script_parser("perplexity", __doc__)
    parser.add_argument("--text", type=Path, help="a text file (default: the language reference that Python ships)")
    parser.add_argument("--windows", type=positive, default=32, help=f"of {WINDOW_TOKENS} tokens each (default: 32)")
    args = parser.parse_args()
    text = read_text(args.text) if args.text else "\n".join(topics.values())
    windows = spread_windows(load_tokenizer(args.model).encode(text), args.windows)
    wide, narrow = (losses(args.model, bits, windows) for bits in (16, 8))
    source = args.text or f"Python {platform.python_version()}'s pydoc topics"
    print(f"{len(windows)} windows of {WINDOW_TOKENS} tokens from {source}")
    print(f"Perplexity: {np.exp(wide.mean()):.4f} at 16 bits, {np.exp(narrow.mean()):.4f} with int8")
    change, error = np.expm1((narrow - wide).mean()), (narrow - wide).std(ddof=1) / len(windows) ** 0.5
    print(f"int8 changes it by {change:+.2%}, standard error {error:.2%}")


if __name__ == "__main__":
    run_script(main)
