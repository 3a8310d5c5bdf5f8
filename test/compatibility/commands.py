"""The commands: their flags as --help lists them, and the output that programs parse."""

import itertools
import json
import os
import re
import subprocess
import sys

from compatibility.facts import literal, shape

# On so wide a terminal, argparse wraps no line.
_TERMINAL = {"COLUMNS": "2000", "NO_COLOR": "1", "PYTHON_COLORS": "0"}
_ENTRY = re.compile(r"^  (-\S+(?: \S+)*)(?:(?:\n {3,}|  +)(.*))?$", re.MULTILINE)


def run(module, *words):
    command = [sys.executable, "-m", module, *map(str, words)]
    return subprocess.run(command, env=os.environ | _TERMINAL, capture_output=True, text=True, timeout=120)


def version():
    return run("ledgerserve", "--version").stdout.split()[1]


def flags():
    names = re.findall(r"^  ([a-z][\w-]*) ", run("ledgerserve", "--help").stdout, re.MULTILINE)
    modules = [("ledgerserve.launch_server",), ("ledgerserve.bench_serving",)]
    for words in [*(("ledgerserve", name) for name in names), *modules]:
        yield from flags_in(f"command {' '.join(words)}", run(*words, "--help").stdout)
    if re.fullmatch(r"ledgerserve \S+\n", run("ledgerserve", "--version").stdout):
        yield "command ledgerserve --version"
    if run("ledgerserve.simulator.fuzz", 1).returncode == 0:
        yield "command ledgerserve.simulator.fuzz SEED"
    checks = run("ledgerserve", "doctor", "no-such-check").stderr.partition("Choose from")[2]
    yield from (f"command ledgerserve doctor check {name}" for name in re.findall(r"[\w-]+", checks))


def flags_in(command, text):
    positionals = text.partition("positional arguments:\n")[2].partition("\n\n")[0]
    for place, _ in enumerate(re.findall(r"^  \S", positionals, re.MULTILINE), 1):
        yield f"{command} positional {place}"
    for usage, about in _ENTRY.findall(text):
        spellings = sorted(re.findall(r"(?:^|, )(-[\w-]+)", usage))
        yield from (f"{command} {one} same as {other}" for one, other in itertools.combinations(spellings, 2))
        for flag, trait in itertools.product(spellings, list(_traits(usage, about))):
            yield f"{command} {flag} {trait}"


def _traits(usage, about):
    yield "takes a value" if " " in usage.replace(", -", "-") else "takes no value"
    if "...]" in usage:
        yield "takes several values"
    if listed := re.search(r"\{(.*?)\}", usage) or re.match(r"one of ([^(]*)", about):
        yield from (f"choice {choice.strip()}" for choice in listed[1].split(","))
    # A default of several words is prose, which may be reworded.
    if default := re.search(r"\(default: ([^\s,;)]+)[,;)]", about):
        is_number = re.fullmatch(r"\d+\.?\d*", default[1])
        yield f"default {literal(float(default[1])) if is_number else default[1]}"


def simulation(folder):
    trace = folder / "trace.jsonl"
    trace.write_text(json.dumps({"timestamp": 0, "input_length": 40, "output_length": 4, "hash_ids": [0]}))
    report = run("ledgerserve", "simulate", "--trace", trace, "--json").stdout
    yield from shape("output simulate $", json.loads(report or "null"))


def benchmark(server, folder):
    """Keys only: a figure that a fast run could not measure is null."""
    output = folder / "bench.jsonl"
    load = "--num-prompts", 2, "--random-input-len", 16, "--random-output-len", 4, "--output-file", output
    extras = "--output-details", "--cache-report", "--goodput", "ttft:1000", "tpot:1000", "e2el:1000"
    run("ledgerserve.bench_serving", "--base-url", server.url, *load, *extras)
    result = json.loads(output.read_text()) if output.exists() else {}
    for key, value in result.items():
        inside = value if isinstance(value, dict) and key != "server_info" else None
        yield from shape(f"output bench_serving $.{key}", inside, typed=False)
