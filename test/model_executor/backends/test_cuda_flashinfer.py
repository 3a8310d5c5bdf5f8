"""Our calls to FlashInfer, with no GPU: bound to the installed package's signatures, and read as it documents them."""

import inspect
import shutil
from functools import partial

import flashinfer
import pytest
import torch
from flashinfer.page import get_seq_lens
from flashinfer.utils import _unpack_paged_kv_cache
from msgspec.structs import replace
from support.cuda import CUDA, HAS_GPU, worker_on
from support.groups import PAGES, attend_in_both, two_groups
from support.operations import assert_near

from ledgerserve.model_executor.backends.cuda.backend import CudaBackend
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.reference import ReferenceBackend
from ledgerserve.model_executor.doctor import driver
from ledgerserve.model_executor.doctor.checks import operations
from ledgerserve.model_executor.doctor.context import DENSE
from ledgerserve.protocol.errors import ConfigError

pytestmark = pytest.mark.skipif(HAS_GPU, reason="with a GPU, the doctor's test runs FlashInfer itself")
REAL = {True: flashinfer.BatchDecodeWithPagedKVCacheWrapper, False: flashinfer.BatchPrefillWithPagedKVCacheWrapper}
FLASHINFER = CUDA.but(attention_backend="flashinfer", dtype="float16")
MODEL = DENSE | {"head_dim": 64, "num_hidden_layers": 1}


def bind(function, *args, **kwargs):
    bound = inspect.signature(function).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return {name.removeprefix("paged_kv_").removesuffix("_qk"): value for name, value in bound.arguments.items()}


class Wrapper:
    """Like the real one under a graph, `run` sees a new batch only through the buffers and the last plan."""

    def __init__(self, decode, *args, **kwargs):
        self._real, self._decode = REAL[decode], decode
        self._made = made = bind(self._real.__init__, *args, **kwargs)
        assert made["float_workspace_buffer"].dtype == torch.uint8 and not made["float_workspace_buffer"].any()
        assert made["backend"] == "fa2" and (not decode or made["use_tensor_cores"])

    def plan(self, *args, **kwargs):
        if self._decode:
            assert not bind(self._real.plan, *args, **kwargs)["deprecated_positional_args"]
        plan = self._plan = bind(self._real._plan_impl if self._decode else self._real.plan, *args, **kwargs)
        rows, names = len(plan["last_page_len"]), ("indptr", "indices", "last_page_len")
        assert all(plan[name].dtype == torch.int32 for name in names)
        assert len(plan["indptr"]) == rows + 1 and (plan["indptr"][0], plan["indptr"][-1]) == (0, len(plan["indices"]))
        assert 1 <= plan["last_page_len"].min() <= plan["last_page_len"].max() <= plan["page_size"]
        self._lengths = get_seq_lens(plan["indptr"], plan["last_page_len"], plan["page_size"]).tolist()
        if self._made["use_cuda_graph"]:
            assert len(self._made["last_page_len_buffer"]) == rows == len(self._made["indptr_buffer"]) - 1
            for name in names:
                self._made[f"{name}_buffer"][: len(plan[name])].copy_(plan[name])
                plan[name] = self._made[f"{name}_buffer"]

    def run(self, *args, **kwargs):
        call, plan = bind(self._real.run, *args, **kwargs), self._plan
        q, out = call["q"], call["out"]
        keys, values = _unpack_paged_kv_cache(call["cache"], self._made["kv_layout"])
        assert (q.dtype, out.dtype, keys.dtype) == (plan["q_data_type"], plan["q_data_type"], plan["kv_data_type"])
        assert q.shape[1:] == (plan["num_qo_heads"], plan["head_dim"]) and out.shape == q.shape and out.is_contiguous()
        assert keys.shape[1:] == (plan["page_size"], plan["num_kv_heads"], plan["head_dim"])
        firsts = range(len(q) + 1) if self._decode else plan["qo_indptr"].tolist()
        assert (firsts[0], firsts[-1], len(firsts)) == (0, len(q), len(self._lengths) + 1)
        for row, length in enumerate(self._lengths):
            own, pages = (
                slice(firsts[row], firsts[row + 1]),
                plan["indices"][plan["indptr"][row] : plan["indptr"][row + 1]],
            )
            k, v = (x[pages].flatten(0, 1)[:length].float().transpose(0, 1) for x in (keys, values))
            age = torch.arange(length - len(q[own]), length)[:, None] - torch.arange(length)
            seen = (age >= 0) | (not self._decode and not plan["causal"])
            seen &= (age <= plan["window_left"]) | (plan["window_left"] < 0)
            k, v = (x.repeat_interleave(q.shape[1] // len(x), 0) for x in (k, v))
            scores, cap = q[own].float().transpose(0, 1) @ k.mT * plan["sm_scale"], plan["logits_soft_cap"]
            scores = cap * torch.tanh(scores / cap) if cap else scores
            out[own] = (scores.masked_fill(~seen, -torch.inf).softmax(2) @ v).transpose(0, 1)


@pytest.fixture(autouse=True)
def wrappers(monkeypatch):
    for decode, real in REAL.items():
        monkeypatch.setattr(flashinfer, real.__name__, partial(Wrapper, decode))


@pytest.mark.parametrize(
    ("variant", "kv_dtype", "limit"), [(False, "auto", 5e-3), (True, "auto", 5e-3), (False, "fp8_e4m3", 0.1)]
)
def test_the_page_tables_give_the_reference_result(doctor, variant, kv_dtype, limit):
    config, spec = FLASHINFER.but(kv_cache_dtype=kv_dtype).config, doctor.spec(FLASHINFER, MODEL)
    backends = CudaBackend(config, spec, Device("cpu")), doctor.backend(FLASHINFER.reference, MODEL)
    backends[0]._triton.attend = None
    ours, expected = (operations.attention(operations.Trial(backend, spec), variant=variant) for backend in backends)
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < limit


@pytest.mark.parametrize("chunks", [False, True])
def test_it_takes_caps_and_leaves_sinks_and_chunks_to_triton(doctor, chunks):
    spec = doctor.spec(FLASHINFER, MODEL | {"num_key_value_heads": 1})
    backends = CudaBackend(FLASHINFER.config, spec, Device("cpu")), ReferenceBackend(FLASHINFER.config, spec)
    (backends[0]._flashinfer if chunks else backends[0]._triton).attend = None
    assert_near(*(operations.attention_options(operations.Trial(ops, spec), chunks=chunks) for ops in backends), 2e-2)


@pytest.mark.parametrize(
    ("fields", "lack"), [({"head_dim": 512}, "heads of 512"), ({"sinks": True}, "sinks"), ({"chunk": 8}, "chunks")]
)
def test_the_layers_that_it_cannot_take_are_named(doctor, fields, lack):
    spec = doctor.spec(FLASHINFER, MODEL)
    odd = replace(spec.layers[0], mixer=replace(spec.layers[0].mixer, **fields))
    backend = CudaBackend(FLASHINFER.config, replace(spec, layers=(odd, *spec.layers, odd)), Device("cpu"))
    (warning,) = backend.warnings
    assert backend.attention_backend == "flashinfer" and warning.startswith("2 of 3 attention") and lack in warning
    with pytest.raises(ConfigError, match=f"{lack}.* Or give triton"):
        CudaBackend(FLASHINFER.config, replace(spec, layers=(odd,)), Device("cpu"))


def test_layers_of_two_shapes_and_groups_are_handed_no_stale_page(doctor):
    spec = two_groups(doctor.spec(FLASHINFER, MODEL))
    ours, reference = CudaBackend(FLASHINFER.config, spec, Device("cpu")), ReferenceBackend(FLASHINFER.config, spec)
    ours._triton.attend = None
    assert_near(attend_in_both(ours, spec, stale=PAGES), attend_in_both(reference, spec), 2e-2)


def test_each_replay_of_a_graph_gets_a_new_plan(doctor):
    worker, jobs = worker_on("cpu", doctor, FLASHINFER, MODEL), driver.mixed_jobs()
    answers = driver.generate(worker, jobs, depth=2)
    assert worker.info.attention_backend == "flashinfer" and worker.backend._step.fixed
    assert driver.disagreement(doctor.worker(FLASHINFER.reference, MODEL), jobs, answers) < 5e-3


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ({"dtype": "float32"}, {}, "no kernels for --dtype float32"),
        ({}, {"head_dim": 80}, "heads of 80 elements"),
        ({"enable_deterministic_inference": True}, {}, "cannot go with --enable-deterministic-inference"),
    ],
)
def test_what_flashinfer_lacks_is_refused(doctor, settings, shape, message):
    with pytest.raises(ConfigError, match=message):
        worker_on("cpu", doctor, FLASHINFER.but(**settings), MODEL | shape)


def test_a_flashinfer_that_cannot_start_is_a_clear_error(doctor, monkeypatch):
    monkeypatch.undo()  # The real one, which has no GPU here.
    with pytest.raises(ConfigError, match=r"could not build or run its kernels.*give triton"):
        worker_on("cpu", doctor, FLASHINFER, MODEL)


def test_its_build_finds_the_programs_of_an_environment_that_is_not_activated(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    CudaBackend(FLASHINFER.config, doctor.spec(FLASHINFER, MODEL), Device("cpu"))
    assert shutil.which("pytest")
