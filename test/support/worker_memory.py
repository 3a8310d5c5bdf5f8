"""A script that prints, as JSON, what workers hold and what they do when memory runs out. Linux only."""

import json
import re
import resource
import sys
from pathlib import Path

from support.workers import Job, load_worker, random_tokens, run_job

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.memory_plan import step_bytes
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.sampling import Sampling


def status(key):
    return int(re.search(key + r":\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def resident(folder, backend):
    before = status("VmRSS")
    worker = load_worker(folder, backend, max_total_tokens=40_000)
    run_job(worker, Job(random_tokens(12), 2))
    return {"beyond_weights": status("VmRSS") - before - (folder / "model.safetensors").stat().st_size}


def scoring(worker, folder):
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    scored = len(run_job(worker, Job(random_tokens(600), 1, Sampling(top_logprobs=2), 1)).prompt_logprobs)
    planned = step_bytes(Config(), read_model_spec(folder, Config()))
    return {"scored": scored, "scoring_peak": status("VmHWM") - before, "planned_peak": planned}


def starved(worker, large_model, backend):
    expected = run_job(worker, Job([5, 6], 3))
    greedy = Job(random_tokens(100), 1, Sampling(token_ids_logprob=(7,) * 2**21), 1)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 2**25, limits[1]))
    found = {"step_failure": run_job(worker, greedy).failure}
    try:
        load_worker(large_model, backend)
    except ConfigError as error:
        found["load_failure"] = str(error)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    return found | {"recovered": run_job(worker, Job([5, 6], 3)) == expected}


def main(backend, real, wide):
    found = resident(real, backend)
    worker = load_worker(wide, backend)
    print(json.dumps(found | scoring(worker, wide) | starved(worker, real, backend)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
