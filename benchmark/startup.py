"""The time from launch to the first answer, against importing torch and transformers' tokenizer."""

import subprocess
import sys
import time
from statistics import median

from benchmark.harness import http_server, launch_command, median_and_range, run_script, script_parser

# The interpreter's shutdown is no part of an import.
IMPORTS = "import os, torch; from transformers import AutoTokenizer; os._exit(0)"


def import_s() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", IMPORTS], check=True)
    return time.perf_counter() - started


def first_answer_s(model: str) -> float:
    started = time.perf_counter()
    with http_server(launch_command(model, 16, []), model) as server:
        server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 1})
        return time.perf_counter() - started


def main() -> None:
    args = script_parser("startup", __doc__, rounds=5).parse_args()
    # One round more: the first downloads the model and fills the caches of files and bytecode.
    _, *rounds = [(first_answer_s(args.model), import_s()) for _ in range(args.rounds + 1)]
    launches, imports = zip(*rounds, strict=True)
    print(f"Seconds: launch to first answer {median_and_range(launches, 2)}, imports {median_and_range(imports, 2)}")
    extra_s = median(launches) - median(imports)
    print(f"The launch takes {extra_s:+.2f} s against the imports")


if __name__ == "__main__":
    run_script(main)
