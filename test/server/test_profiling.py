import gzip
import json

import pytest
from support.workers import random_tokens

from ledgerserve.bench.cli import main as bench


def steps_in(folder):
    (trace,) = folder.glob("*-rank-0.trace.json.gz")
    events = sorted(
        json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"], key=lambda event: event.get("ts", 0)
    )
    return [event["name"] for event in events if event.get("name", "").startswith("step: ")]


def test_a_profile_skips_steps_and_ends_by_itself(tiny_server, tmp_path):
    asked = {"output_dir": str(tmp_path), "start_step": "1", "num_steps": 3, "with_stack": True}
    tiny_server.http.post("/start_profile", json=asked).raise_for_status()
    tiny_server.generate(random_tokens(30), max_new_tokens=9, ignore_eos=True)
    assert steps_in(tmp_path) == ["step: 1 rows, 1 tokens"] * 3
    assert tiny_server.http.post("/stop_profile").status_code == 200


def test_a_profile_without_steps_is_empty_and_no_file_is_overwritten(tiny_server, tmp_path):
    asked = {"output_dir": str(tmp_path), "profile_id": "same"}
    tiny_server.http.post("/start_profile", json=asked).raise_for_status()
    refusal = tiny_server.http.post("/start_profile", json=asked)
    assert refusal.status_code == 400 and "File exists" in refusal.text and steps_in(tmp_path) == []


@pytest.mark.parametrize(
    "body", [{"profile_prefix": "../up"}, {"num_steps": 10_001}, {"profile_by_stage": True}, {"activities": ["MEM"]}]
)
def test_what_cannot_be_recorded_is_refused(tiny_server, body):
    refusal = tiny_server.http.post("/start_profile", json=body)
    assert refusal.status_code == 400 and refusal.json()["error"]["param"].startswith(next(iter(body)))


def test_the_load_generator_profiles_only_the_timed_run(tiny_server, tmp_path):
    flags = (
        "--num-prompts 1 --random-input-len 11 --random-output-len 2 --random-range-ratio 1 --tokenize-prompt --profile"
    )
    flags += f" --profile-output-dir {tmp_path} --base-url {tiny_server.url} --output-file {tmp_path}/result"
    assert bench(flags.split()) == 0
    assert steps_in(tmp_path) == ["step: 1 rows, 11 tokens", "step: 1 rows, 1 tokens"]
