"""The memory plan, container limits, and what a worker really holds."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from support.checkpoints import real_checkpoint, tiny_checkpoint
from support.workers import BACKENDS, load_worker

from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.host_store import Arena
from ledgerserve.model_executor.host_memory import cgroup_room
from ledgerserve.model_executor.loading import constant_bytes
from ledgerserve.model_executor.memory_plan import Needs, plan_pools
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import PoolSizes

MIB = 2**20
NEEDS = Needs(weight_bytes=300 * MIB, step_bytes=100 * MIB, kv_bytes_per_token=MIB // 16)  # A page is 1 MiB.
HYBRID = replace(NEEDS, state_bytes=10 * MIB)
NO_KV = replace(HYBRID, kv_bytes_per_token=0)
V1, V2 = "5:cpu,cpuacct:/other\n4:memory:/pod/box\n0::/\n", "0::/pod/box\n"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize(
    ("settings", "available_mib", "pages"),
    [
        ({}, 4000, 1000),
        ({}, 450, 50),
        ({"memory_budget": 301 * MIB}, 4000, 1),
        ({"memory_budget": 3900 * MIB}, 4000, 3600),
        ({"mem_fraction_static": 0.5}, 4000, 1700),
        ({"mem_fraction_static": 1.0}, 4000, 3600),
        ({"max_total_tokens": 1030}, 4000, 64),
        ({"max_total_tokens": 1024, "memory_budget": 364 * MIB}, 4000, 64),
    ],
    ids=str,
)
def test_pool_size(settings, available_mib, pages):
    assert plan_pools(Config(**settings), NEEDS, available_mib * MIB, 4096) == PoolSizes(pages)


@pytest.mark.parametrize(
    ("settings", "available_mib", "message"),
    [
        ({}, 400, "does not fit: 400 MiB .* weights take 300 MiB .* step up to 100 MiB.*--quantization int8"),
        ({"memory_budget": 300 * MIB}, 4000, "weights need 300 MiB .* budget is 300 MiB. Raise --memory-budget"),
        ({"memory_budget": 4}, 4000, "is in bytes. Give it a unit, as in 4GiB"),
        ({"mem_fraction_static": 0.05}, 4000, "budget is 200 MiB .* Raise --mem-fraction-static"),
        ({"memory_budget": 3901 * MIB}, 4000, "Lower it to 3900MiB"),
        ({"max_total_tokens": 10**6}, 4000, "Lower it to 57600 or less"),
        ({"max_total_tokens": 1024, "memory_budget": 363 * MIB}, 4000, "1008 or less, or raise --memory-budget"),
    ],
    ids=str,
)
def test_what_cannot_fit_is_refused_with_numbers_and_a_remedy(settings, available_mib, message):
    with pytest.raises(ConfigError, match=message):
        plan_pools(Config(**settings), NEEDS, available_mib * MIB, 4096)


@pytest.mark.parametrize(
    ("needs", "settings", "pools"),
    [
        (replace(NEEDS, dedicated=True), {}, (3240, 0)),
        (replace(NEEDS, dedicated=True), {"mem_fraction_static": 0.5}, (1700, 0)),
        (HYBRID, {}, (530, 47)),
        (HYBRID, {"mamba_full_memory_ratio": 3.0}, (250, 75)),
        (HYBRID, {"mamba_full_memory_ratio": 1000.0, "memory_budget": 400 * MIB}, (10, 9)),
        (HYBRID, {"max_mamba_cache_size": 4}, (960, 4)),
        (HYBRID, {"max_mamba_cache_size": 200}, (526, 200)),
        (HYBRID, {"max_mamba_cache_size": 9, "memory_budget": 400 * MIB}, (10, 9)),
        (HYBRID, {"max_total_tokens": 1600}, (100, 9)),
        (HYBRID, {"max_total_tokens": 1600, "memory_budget": 430 * MIB}, (100, 3)),
        (HYBRID, {"max_total_tokens": 16}, (1, 1)),
        (NO_KV, {}, (100 * 256, 100)),
        (NO_KV, {"max_mamba_cache_size": 4}, (4 * 256, 4)),
    ],
)
def test_devices_and_states(needs, settings, pools):
    assert plan_pools(Config(**settings), needs, 4000 * MIB, 4096) == PoolSizes(pools[0], states=pools[1])


@pytest.mark.parametrize(
    ("needs", "settings", "message"),
    [
        (NEEDS, {"max_mamba_cache_size": 4}, "--max-mamba-cache-size .* has none"),
        (NEEDS, {"mamba_full_memory_ratio": 0.9}, "--mamba-full-memory-ratio .* has none"),
        (NO_KV, {"mamba_full_memory_ratio": 0.9}, "--mamba-full-memory-ratio .* has none"),
        (NO_KV, {"max_total_tokens": 64}, "--max-total-tokens .* has none"),
        (HYBRID, {"max_mamba_cache_size": 4, "mamba_full_memory_ratio": 0.9}, "Give only one"),
        (HYBRID, {"max_mamba_cache_size": 360}, "needs 3600 MiB .* Lower it to 359 or less"),
        (HYBRID, {"max_mamba_cache_size": 350, "max_total_tokens": 2000}, "states 3500 MiB.* Lower it to 1600"),
        (HYBRID, {"memory_budget": 310 * MIB}, "shortest sequence 11 MiB"),
    ],
)
def test_states_that_cannot_be_had_are_refused(needs, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan_pools(Config(**settings), needs, 4000 * MIB, 4096)


def test_a_worker_keeps_within_its_budget_or_refuses_before_loading(tiny_model):
    worker = load_worker(tiny_model, memory_budget=MIB, max_total_tokens=None)
    info = worker.info
    page_bytes = 16 * info.kv_bytes_per_token
    assert MIB - page_bytes < constant_bytes(worker.backends) + info.kv_pages * page_bytes <= MIB
    no_buffers = info.weight_bytes + page_bytes
    with pytest.raises(ConfigError, match=r"fixed buffers.*Raise --memory-budget"):
        load_worker(tiny_model, progress=lambda *_: pytest.fail("loading began"), memory_budget=no_buffers)


@pytest.mark.parametrize(
    ("settings", "pools"),
    [
        ({"memory_budget": 331 * MIB}, (1, 1)),
        ({"mem_fraction_static": 0.1}, (50, 3)),
        ({"memory_budget": 400 * MIB, "max_mamba_cache_size": 7}, (10, 7)),
        ({"memory_budget": 330 * MIB}, "300 MiB, fixed buffers 20 MiB and the shortest sequence 11 MiB.* Raise --mem"),
        ({"memory_budget": 400 * MIB, "max_mamba_cache_size": 8}, "fixed buffers 20 MiB.* Lower it to 7 or less"),
        ({"memory_budget": 400 * MIB, "max_total_tokens": 1200}, "fixed buffers 20 MiB.* Lower it to 1120 or less"),
    ],
    ids=str,
)
def test_fixed_buffers_are_part_of_the_budget(settings, pools):
    plan = partial(plan_pools, Config(**settings), replace(HYBRID, fixed_bytes=20 * MIB), 4000 * MIB, 4096)
    if isinstance(pools, str):
        with pytest.raises(ConfigError, match=pools):
            plan()
    else:
        assert plan() == PoolSizes(pools[0], states=pools[1])


def v2_group(path, limit, usage=0, cache=0):
    stat = f"anon 5\nactive_file {cache // 2}\ninactive_file {cache // 2}\n"
    return {f"{path}/memory.max": limit, f"{path}/memory.current": usage, f"{path}/memory.stat": stat}


def v1_group(path, limit, usage=0, cache=0):
    files = {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": f"inactive_file 1\ntotal_inactive_file {cache}"}
    return {f"memory/{path}/memory.{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "room"),
    [
        (V2, v2_group("pod/box", 1000, 600, cache=200), 600),
        (V2, v2_group("pod/box", "max") | v2_group("pod", 1000, 300), 700),
        (V2, v2_group("pod/box", 900) | v2_group("pod", 1000, 300), 700),
        (V2, v2_group("pod/box", 1000, 1200), 0),
        (V2, v2_group("pod/box", "max"), None),
        (V2, v2_group("pod/box", "max", 100) | {"pod/box/memory.high": 800}, 700),
        (V2, v2_group("pod/box", 500, 100) | {"pod/box/memory.high": 800}, 400),
        (V2, v2_group("pod/box", 900) | v2_group("pod", 1000, 300) | {"pod/memory.high": 600}, 300),
        (V2, v2_group("pod/box", 900) | {"pod/box/memory.high": "max"}, 900),
        (V1, v1_group("box", 500) | v1_group(".", 1000), 500),
        (V1, v1_group(".", 2**63 - 4096, 100) | {"memory/memory.stat": "hierarchical_memory_limit 700"}, 600),
        ("0::/\n", v2_group(".", 1000, 100), 900),
        (V1, v1_group("pod/box", 1000, 600, cache=200) | v1_group(".", 2**63 - 4096), 600),
        (V1, v1_group(".", 1000, 100), 900),
        (V1, v1_group("other", 1000), None),
        ("", {}, None),
    ],
)
def test_container_limits(tmp_path, membership, files, room):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}".rstrip() + "\n" if content != "" else "")
    assert min(cgroup_room(tmp_path / "membership", tmp_path), default=None) == room


@pytest.fixture(scope="module", params=BACKENDS)
def measured(request, tmp_path_factory):
    """From a fresh process, whose heap no other test has grown."""
    shape = {"vocab_size": 150_000, "hidden_size": 32, "intermediate_size": 1024}
    wide = tiny_checkpoint(tmp_path_factory.mktemp("wide"), tie_word_embeddings=True, **shape)
    command = [sys.executable, "-m", "support.worker_memory", request.param, real_checkpoint(), wide]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


@linux_only
def test_one_copy_of_the_weights_and_none_of_the_unused_pool_is_resident(measured):
    """The weights are 257 MiB, and the pool is about 900 MiB."""
    assert measured["beyond_weights"] < 100 * MIB


@linux_only
def test_memory_that_is_touched_ahead_keeps_what_is_written_and_is_given_back_if_unused():
    full, short = Arena(), Arena()
    full.expect(130 * MIB)
    last = full.take(130 * MIB)[-MIB:]
    last[:] = 1
    full.trim()
    assert last.all() and full.resident_bytes() >= 65 * MIB
    short.expect(130 * MIB)
    short.take(MIB)[:] = 1
    short.trim()
    assert short.resident_bytes() == MIB


@linux_only
def test_scoring_a_long_prompt_stays_within_the_plan(measured):
    assert measured["scored"] == 599
    assert measured["scoring_peak"] < measured["planned_peak"] < 512 * 150_000 * 4  # The logits of one chunk.


@linux_only
def test_running_out_of_memory_fails_the_step_and_not_the_worker(measured):
    assert re.search("out of memory in a step of 100 tokens.*--chunked-prefill-size", measured["step_failure"])
    assert measured["recovered"]


@linux_only
def test_running_out_of_memory_while_loading_is_a_clear_error(measured):
    assert "ulimit -v" in measured["load_failure"]
