"""The parts of benchmark/ that could publish a wrong figure. Nothing here is timed."""

import json
import math
import re
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support.server import MODEL

from benchmark import gpu
from benchmark.harness import BenchmarkError, Server, checked_rate, load_tokenizer
from benchmark.limits import Machine, limit
from benchmark.random_gguf import SHAPES, random_tensor, write_gguf
from benchmark.results import Row, read_results, write_results
from benchmark.scheduling import SteadyState
from benchmark.simulation import ADMISSIONS, forecast
from benchmark.soak import faults
from benchmark.workloads import DRAFTED, WORKLOADS, Workload
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.bench.traces import TraceRequest
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.model_source import ModelSource

MACHINE = Machine(
    "Test", 2, bytes_per_s=1e3, fp32_ops_per_s=1e6, bf16_ops_per_s=1e6, int16_ops_per_s=2e6, int8_ops_per_s=4e6
)
# 112 weights in the layer and 40 in the head.
CONFIG = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "vocab_size": 10,
}


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_prompts_have_their_length_and_share_only_their_groups_prefix(workload):
    tokenizer = load_tokenizer(MODEL)
    first, second = ([tuple(tokenizer.encode(text)) for text in workload.prompts(tokenizer, seed)] for seed in (1, 2))
    assert {len(ids) for ids in first} == {workload.prompt_tokens} and len(set(first)) == workload.requests
    prefixes = [ids[: workload.shared_tokens] for ids in first]
    assert prefixes == prefixes[: workload.groups] * (workload.requests // workload.groups)
    assert not {ids[:4] for ids in first} & {ids[:4] for ids in second}


def test_prose_prompts_have_their_length_and_differ():
    tokenizer = load_tokenizer(MODEL)
    prompts = [tokenizer.encode(text) for seed in (1, 2) for text in DRAFTED.prompts(tokenizer, seed)]
    assert [len(ids) for ids in prompts] == [DRAFTED.prompt_tokens] * 8 and prompts[:4] != prompts[4:]


def test_an_engine_that_did_other_work_gets_no_rate():
    assert checked_rate(WORKLOADS["single"], [(128, 128)] * 4, duration_s=2) == 256
    assert checked_rate(WORKLOADS["prefill"], [(2048, 8)] * 4, duration_s=2) == 4112
    for lengths in ([(128, 128)] * 3, [(128, 128)] * 3 + [(128, 127)], [(None, None)] * 4):
        with pytest.raises(BenchmarkError, match="the engine counted"):
            checked_rate(WORKLOADS["single"], lengths, duration_s=2)


def test_the_harness_drives_a_real_server_and_stops_at_a_failure(tiny_server):
    server = Server(tiny_server.url, tiny_server.model, tiny_server.process.pid)
    workload = Workload("small", concurrency=2, requests=3, own_tokens=20, output_tokens=4)
    assert server.rate(workload, seed=1) > 0
    with pytest.raises(BenchmarkError, match=r"3 of 3 requests failed.*HTTP 400"):
        server.rate(workload, seed=1, temperature=-1)


@pytest.mark.parametrize(("name", "inputs"), [("output", 256), ("blk.0.attn_q", 256), ("blk.0.attn_k_b", 64)])
def test_random_blocks_keep_activations_near_1(name, inputs):
    values = gguf.dequantize(*random_tensor(np.random.default_rng(0), name, (1024, inputs))) * math.sqrt(inputs)
    assert abs(values.mean()) < 0.02 and values.std() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("name", "layers"), [("experts", 1), ("latent", 2), ("hybrid", 4)])
def test_a_random_model_has_about_1b_parameters_and_we_read_its_file(tmp_path, tiny_model, name, layers):
    assert sum(map(math.prod, SHAPES[name].tensors(49152).values())) == pytest.approx(1e9, rel=0.05)
    write_gguf(path := tmp_path / "model.gguf", SHAPES[name]._replace(layers=layers), tiny_model)
    assert not ModelSource(Config(), read_model_spec(path, Config()), path).warnings


def test_the_limit_is_the_slower_of_reading_and_computing():
    workload = Workload("small", concurrency=2, requests=2, own_tokens=3, output_tokens=2)
    assert limit(MACHINE, CONFIG, 16, workload) == pytest.approx(4 / (2 * 304 / 1e3))
    assert limit(MACHINE, CONFIG, 8, workload) == pytest.approx(4 / (2 * 152 / 1e3))
    assert limit(MACHINE, CONFIG, 4.5, workload) == pytest.approx(4 / (2 * 85.5 / 1e3))
    # A request takes 4 tokens through the layer and 2 through the head, and attends to 1 + 2 + 3 + 4 positions.
    linears, attention, fast_memory = 2 * (4 * 112 + 2 * 40), 10 * 16, replace(MACHINE, bytes_per_s=1e12)
    assert limit(fast_memory, CONFIG, 16, workload) == pytest.approx(2 / ((linears + attention) / 2e6))
    assert limit(fast_memory, CONFIG, 8, workload) == pytest.approx(2 / (linears / 4e6 + attention / 2e6))


def test_the_ratio_is_to_the_peer_with_the_higher_median(tmp_path):
    rates = {"ledgerserve": [300, 330, 240], "llama.cpp": [100, 290, 110], "openvino": [200, 150, 200]}
    assert Row("1.7B", 4, DRAFTED, 1, rates | {"llama.cpp, drafting": [900] * 3}).faster_peer == "openvino"
    rows = [Row("135M", 16, WORKLOADS["batch"], 600, rates)]
    rows.append(Row("135M", 8, WORKLOADS["batch"], 600, {"ledgerserve": [300], "openvino": [100]}))
    write_results(tmp_path, MACHINE, rows)
    cells = "300 (240 to 330) | 110 (100 to 290) | 200 (150 to 200) | 1.50x (1.20 to 2.20) | 600 (50%)"
    assert f"| 135M, 16-bit, batch | {cells} |" in (tmp_path / "compare.md").read_text()
    assert "| 300 (300 to 300) | not run | 100 (100 to 100) | 3.00x" in (tmp_path / "compare.md").read_text()
    assert "135M, 16-bit, batch: 1.50x" in (tmp_path / "compare.svg").read_text()
    assert read_results(tmp_path) == (MACHINE, rows)


def test_the_three_admissions_differ_where_they_should():
    def retractions(trace):
        return [forecast(trace, admission, pool_tokens=4096).retractions for admission in ADMISSIONS]

    # A first chunk fits beside the running request, but the whole prompt does not.
    ledger, first_chunk, strict = retractions([TraceRequest(0, 2000, 40), TraceRequest(0, 3000, 1)])
    assert ledger == strict == 0 < first_chunk
    ledger, _, strict = retractions([TraceRequest(0, 1900, 300)] * 2)
    assert strict == 0 < ledger


def test_the_scheduling_cost_is_that_of_a_full_batch_on_a_full_pool():
    state = SteadyState("fcfs", waiting=20, cached_tokens=20_000)
    state.measure()
    stats = state.scheduler.stats()
    assert min(state.running) >= 248 and stats.waiting == 20 and stats.retractions == 0
    assert stats.pools["kv"].free < 1000 and stats.pools["kv"].cached > 10_000


def test_the_soak_fails_on_a_fault_and_names_it():
    assert faults(0, 0, memory_growth=0.001, idle_core_share=0.002) == []
    assert faults(1, 0, memory_growth=0.05, idle_core_share=0) == ["lost requests", "leaked memory"]
    assert faults(0, 16, memory_growth=0, idle_core_share=1) == ["leaked pages", "spins while idle"]
    assert faults(0, 0, memory_growth=0, idle_core_share=0, changed=1) == ["changed replies"]


def test_the_gpu_benchmark_at_a_small_size_names_what_it_could_not_measure():
    small = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 1, "num_experts": 16}
    ours = [sys.executable, "-m", "ledgerserve.launch_server", "--device", "cpu"]
    engines, sizes = (
        {gpu.OURS: ours, gpu.PEER: [sys.executable, "-c", "exit('no peer')"]},
        gpu.Sizes((1, 3), 8, 200, 64),
    )
    report = gpu.measure({"small": gpu.MODELS["Qwen3-30B-A3B"] | small}, engines, sizes, (1e11, 1e12), 200)
    assert len(re.findall(r"\| small \| (?:decode, . at once|prefill of 64) \| [\d,]+ \| \d+% \|", report)) == 3, report
    assert "sglang on small was not measured" in report and "no peer" in report
    assert "No time was left" in gpu.measure({"small": gpu.MODELS["Qwen3.5-9B"] | small}, engines, sizes, (1, 1), 1)


@pytest.mark.parametrize(
    ("name", "read_gb", "gflop"),
    [("Llama-3.1-8B", 15.0, 16.1), ("Qwen3-30B-A3B", 6.1, 8.7), ("Qwen3.5-9B", 16.0, 14.4)],
)
def test_the_gpu_benchmarks_models_have_their_real_sizes(tmp_path, name, read_gb, gflop):
    (tmp_path / "config.json").write_text(json.dumps(gpu.MODELS[name]))
    one, *_, prefill = gpu.limits(tmp_path, gpu.Sizes(), 1e9, 1e9)
    assert (1 / one, 1 / prefill) == pytest.approx((read_gb, gflop), rel=0.01)
