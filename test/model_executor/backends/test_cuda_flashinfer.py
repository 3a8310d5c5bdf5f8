"""Our calls to FlashInfer with no GPU, through its real wrappers and planners."""

import shutil
import sys

import numpy as np
import pytest
import torch
from flashinfer import prefill
from msgspec.structs import replace
from support import flashinfer_host
from support.cuda import CUDA, HAS_GPU, backend_on, worker_on
from support.groups import PAGES, attend_in_both, two_groups
from support.operations import assert_near, ints
from support.recording import RecordingDevice

from ledgerserve.model_executor.backends.cuda.backend import CudaBackend
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.cuda.fast_paths import FastPaths
from ledgerserve.model_executor.backends.cuda.kernels import attention
from ledgerserve.model_executor.backends.ops import Attention, Batch, Extent
from ledgerserve.model_executor.backends.reference import ReferenceBackend
from ledgerserve.model_executor.backends.trials import operations
from ledgerserve.model_executor.backends.trials.trial import Trial
from ledgerserve.model_executor.doctor import driver
from ledgerserve.model_executor.doctor.context import DENSE
from ledgerserve.protocol.errors import ConfigError

pytestmark = pytest.mark.skipif(HAS_GPU, reason="with a GPU, the doctor's test runs FlashInfer itself")
FLASHINFER = CUDA.but(attention_backend="flashinfer", dtype="float16", chunked_prefill_size=32)
MODEL = DENSE | {"head_dim": 64, "num_hidden_layers": 1, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("FlashInfer's planner needs nvcc")
    return flashinfer_host.build_planner(tmp_path_factory.mktemp("planner"))


@pytest.fixture
def host(planner, monkeypatch):
    yield flashinfer_host.Host(planner, monkeypatch)
    prefill.get_batch_prefill_module.cache_clear()


def opened(config, spec):
    return backend_on(Device("cpu"), config, spec)[0]


@pytest.mark.parametrize(
    ("variant", "kv_dtype", "limit"), [(False, "auto", 5e-3), (True, "auto", 5e-3), (False, "fp8_e4m3", 0.1)]
)
def test_the_page_tables_give_the_reference_result(doctor, host, monkeypatch, variant, kv_dtype, limit):
    config, spec = FLASHINFER.but(kv_cache_dtype=kv_dtype).config, doctor.spec(FLASHINFER, MODEL)
    backends = backend_on(host.hopper(Device("cpu"), 5), config, spec)[0], doctor.backend(FLASHINFER.reference, MODEL)
    monkeypatch.setattr(attention, "attend", None)
    ours, expected = (operations.attention(Trial(backend, spec), variant=variant) for backend in backends)
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < limit
    assert host.calls["fa3"] == (kv_dtype == "auto") and host.calls["fa2"] > 3  # Only the first step is long enough.


@pytest.mark.parametrize("chunks", [False, True])
def test_it_takes_caps_and_leaves_sinks_and_chunks_to_triton(doctor, host, monkeypatch, chunks):
    spec = doctor.spec(FLASHINFER, MODEL)
    backends = opened(FLASHINFER.config, spec), ReferenceBackend(FLASHINFER.config, spec)
    monkeypatch.setattr(backends[0]._flashinfer if chunks else attention, "attend", None)
    assert_near(*(operations.attention_options(Trial(ops, spec), chunks=chunks) for ops in backends), 2e-2)


@pytest.mark.parametrize(
    ("fields", "lack"), [({"head_dim": 512}, "heads of 512"), ({"sinks": True}, "sinks"), ({"chunk": 8}, "chunks")]
)
def test_the_layers_that_it_cannot_take_are_named(doctor, fields, lack):
    spec = doctor.spec(FLASHINFER, MODEL)
    odd = replace(spec.layers[0], mixer=replace(spec.layers[0].mixer, **fields))
    backend, (warning,) = backend_on(Device("cpu"), FLASHINFER.config, replace(spec, layers=(odd, *spec.layers, odd)))
    assert backend.attention_backend == "flashinfer" and warning.startswith("2 of 3 attention") and lack in warning
    with pytest.raises(ConfigError, match=f"{lack}.* Or give triton"):
        opened(FLASHINFER.config, replace(spec, layers=(odd,)))


def test_layers_of_two_shapes_and_groups_are_handed_no_stale_page(doctor, host, monkeypatch):
    spec = two_groups(doctor.spec(FLASHINFER, MODEL | {"num_key_value_heads": 2}))
    ours, reference = opened(FLASHINFER.config, spec), ReferenceBackend(FLASHINFER.config, spec)
    monkeypatch.setattr(attention, "attend", None)
    assert_near(attend_in_both(ours, spec, stale=PAGES), attend_in_both(reference, spec), 2e-2)


def test_a_model_passes_its_trials_and_each_replay_gets_a_new_plan(doctor, host):
    device, jobs = host.hopper(RecordingDevice(), 4), driver.mixed_jobs()
    worker = worker_on(device, doctor, FLASHINFER, MODEL)
    assert {"flashinfer", "fa3", "decode_graphs", "prefill_graphs"} <= {*worker.info.fast_paths}, worker.info.warnings
    host.calls.clear()
    answers = driver.generate(worker, jobs, depth=2)
    assert driver.disagreement(doctor.worker(FLASHINFER.reference, MODEL), jobs, answers) < 5e-3
    assert host.calls == {"fa2": 3}  # In the two steps with prompts. The second has a long row of padding.


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(32, 8, 128), (16, 2, 256), (32, 1, 64), (28, 4, 128), (8, 8, 64)]
)
def test_any_batch_fits_the_workspace_and_a_graphs_plan_and_is_split_evenly(doctor, host, heads, kv_heads, dim):
    setup = FLASHINFER.but(max_running_requests=256, speculative_algorithm="NGRAM", speculative_num_steps=3)
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
    spec = doctor.spec(setup, MODEL | sizes | {"max_position_embeddings": 2**15})
    backend = CudaBackend(
        setup.config, spec, host.hopper(Device("cpu"), 132), FastPaths({"flashinfer", "fa3", "decode_graphs"})
    )
    ours, rng, host.computes, planned = backend._flashinfer, np.random.default_rng(0), False, {}
    assert ours._workspace.nbytes < 56 * 2**20
    for rows in rng.choice([1, 2, 7, 24, 33, 64, 130, 256], 40).tolist():
        counts, starts = rng.integers(1, rng.choice([2, 2, 5, 17]), rows), rng.integers(0, 2000, rows)
        starts[rng.integers(rows)], counts[-1] = 30_000, rng.choice([counts[-1]] * 3 + [40, 1500])
        window, tokens, table = rng.choice([0, 0, 500]), np.zeros(counts.sum(), np.int32), np.zeros((1, 1, 2**11), "i")
        batch = Batch(tokens, ints([0] * rows), ints(starts), ints(counts), ints([]), table)
        shape = backend.passes.shape_for(Extent.of(batch))
        step = backend._stager.fixed(batch, shape, None) if shape else backend._stager.loose(batch)
        q = torch.empty(len(step.host.tokens), heads, dim, dtype=torch.float16)
        layer = Attention(0, None, None, None, 0.0, 1.0, int(window), heads=heads)
        ours.attend(q, q, backend.kv.layers[0], step, layer)
        if shape:
            (own,) = (one.inner for kind, one in ours._wrappers[shape.tokens].items() if kind.window == window)
            assert planned.setdefault((shape, window), own._plan_info) == own._plan_info
            # No block has more than twice its share, if all ran at once.
            assert window or max(host.blocks) <= max(2.1 * sum(host.blocks) / (264 // kv_heads), 128)
    assert len(planned) > 5 and host.calls["fa3"]


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ({"dtype": "float32"}, {}, "no kernels for --dtype float32"),
        ({}, {"head_dim": 80}, "heads of 80 elements"),
        ({"enable_deterministic_inference": True}, {}, "cannot go with --enable-deterministic-inference"),
        ({"disable_fast_paths": ["flashinfer"]}, {}, "cannot go with --disable-fast-paths flashinfer"),
    ],
)
def test_what_flashinfer_lacks_is_refused(doctor, settings, shape, message):
    with pytest.raises(ConfigError, match=message):
        worker_on(Device("cpu"), doctor, FLASHINFER.but(**settings), MODEL | shape)


def test_a_wrong_fa3_gives_way_to_fa2(doctor, host, monkeypatch):
    def sharper(module, *arguments):
        kernel(module, *arguments[:-1], arguments[-1] * (1 + module._fa3))

    kernel = flashinfer_host.Module._kernel
    monkeypatch.setattr(flashinfer_host.Module, "_kernel", sharper)
    setup = FLASHINFER.but(disable_cuda_graph=True)
    info = worker_on(host.hopper(RecordingDevice(), 4), doctor, setup, MODEL).info
    assert info.attention_backend == "flashinfer" and list(info.failed_fast_paths) == ["fa3"]
    assert any(one.startswith("Prefill runs on FlashAttention 2 and not on 3: a row was off") for one in info.warnings)


@pytest.mark.parametrize("importable", [True, False])
def test_a_flashinfer_that_cannot_start_is_a_clear_error(doctor, monkeypatch, importable):
    """The real one, which has no GPU here."""
    if not importable:
        monkeypatch.setitem(sys.modules, "ledgerserve.model_executor.backends.cuda.flashinfer_attention", None)
    cause = "could not build or run its kernels" if importable else "cannot be imported.* install the cuda extra"
    with pytest.raises(ConfigError, match=f"{cause}.*give triton"):
        worker_on(RecordingDevice(), doctor, FLASHINFER.but(disable_cuda_graph=True), MODEL)


def test_its_build_finds_the_programs_of_an_environment_that_is_not_activated(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    opened(FLASHINFER.config, doctor.spec(FLASHINFER, MODEL))
    assert shutil.which("pytest")
