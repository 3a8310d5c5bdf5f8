"""Whole steps on the cuda back end: graphs, overlap, determinism, and nothing that makes the host wait."""

import numpy as np
import pytest
import torch
from support.adapters import WITH_SLOTS
from support.checkpoints import EOS, tiny_checkpoint
from support.cuda import CUDA, HAS_GPU, NARROW, RandomQuantizedWeights, assert_passed, worker_on
from support.workers import Inbox, Job, load_worker, random_tokens, run_jobs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter, jit

from ledgerserve.config.settings import Config
from ledgerserve.model_executor import model_source
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.cuda.kernels import rows
from ledgerserve.model_executor.doctor import driver
from ledgerserve.model_executor.doctor.checks.generation import check_determinism
from ledgerserve.model_executor.doctor.context import DENSE, HYBRID
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import Abort, Finished, SequenceRequest, Submit, Token
from ledgerserve.protocol.sampling import Sampling, pack_biases
from ledgerserve.protocol.step import StateCopy
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler

THIN = NARROW | {"num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 32, "linear_num_value_heads": 1}
EXPERTS = {"mlp_only_layers": [], "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ON_CUDA = {"device": CUDA.config.device, "attention_backend": "triton", "max_running_requests": 4}


def test_a_served_model_matches_transformers(launch, tiny_model):
    from transformers import AutoModelForCausalLM

    flags = ["--device", CUDA.config.device, "--dtype", "float32", "--attention-backend", "triton"]
    flags += ["--disable-fast-paths", "prefill_graphs"]
    server = launch(*flags, "--max-running-requests", 1, "--chunked-prefill-size", 16, model=tiny_model)
    prompt, sampling = random_tokens(20), {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0}
    meta = server.http.post("/generate", json=body).json()["meta_info"]
    logprobs, tokens, _ = zip(*meta["input_token_logprobs"][1:], *meta["output_token_logprobs"], strict=True)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([[prompt[0], *tokens[:-1]]])).logits[0]
    assert logprobs == pytest.approx(logits.log_softmax(1)[range(22), tokens].tolist(), abs=1e-3)
    assert list(tokens[-3:]) == logits[-3:].argmax(1).tolist()
    info = server.http.get("/server_info").json()
    assert (info["kernel_backend"], info["attention_backend"]) == ("cuda", "triton")
    assert (info["fast_paths"], info["failed_fast_paths"]) == (["decode_graphs", "sized_tiles", "split_attention"], {})
    server.assert_balanced()


def test_a_model_that_runs_on_transformers_code(tiny_model, doctor):
    job = Job(random_tokens(18), 2, Sampling(logprobs=True))
    worker = load_worker(tiny_model, model_impl="transformers", **ON_CUDA)
    (ours,), (expected,) = (run_jobs(one, [job], chunk=16) for one in (worker, load_worker(tiny_model, "reference")))
    assert (worker.info.kernel_backend, worker.info.steps_in_flight, ours.tokens) == ("cuda", 1, expected.tokens)
    assert [s.logprob for s in ours.logprobs] == pytest.approx([s.logprob for s in expected.logprobs], abs=1e-4)


def test_a_quantized_model_generates_as_the_dequantized_one(doctor, monkeypatch):
    monkeypatch.setattr(model_source, "RandomWeights", RandomQuantizedWeights)
    model, jobs = DENSE | THIN | {"num_hidden_layers": 1}, [driver.GenerationJob([5, 6, 7], 2, Sampling(logprobs=True))]
    workers = [doctor.worker(setup, model) for setup in (CUDA.but(max_running_requests=1), CUDA.reference)]
    (ours,), (expected,) = (driver.generate(worker, jobs) for worker in workers)
    assert workers[0].backend.weights.size < 0.4 * workers[1].info.weight_bytes and ours.tokens == expected.tokens
    assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_padding_changes_no_bit_and_writes_only_to_scratch(doctor):
    jobs = [driver.GenerationJob([5 + i] * (i + 1), 2, Sampling(logprobs=True)) for i in range(3)]
    setup, outcomes = CUDA.but(enable_deterministic_inference=True, max_total_tokens=64, max_mamba_cache_size=4), []
    for eager in (False, True):
        worker = doctor.worker(setup.but(disable_cuda_graph=eager), HYBRID | THIN)
        pools = worker.backend.kv_pools() + worker.backend.state_pools()
        for pool in pools:
            pool.fill_(255)
        outcomes.append((driver.generate(worker, jobs), [pool.tolist() for pool in pools]))
        assert all((pool[3] == 255).all() and (pool[:3] != 255).any() for pool in pools)
        step = worker.backend.passes.step
        assert step.whole != eager and len(step.host.tokens) == (3 if eager else 4)
    assert outcomes[0] == outcomes[1]


def test_deterministic_inference(doctor, even_products):
    assert_passed([check_determinism(doctor, CUDA.but(max_running_requests=3), HYBRID | THIN)])


class AbortingInbox(Inbox):
    """Aborts request 3 once its first token is out."""

    def send(self, report):
        super().send(report)
        if any(isinstance(event, Token) and event.id == 3 for event in report.events):
            self.commands = [Abort(3)]


def test_overlap_changes_no_bit_of_grammars_penalties_and_stops(tmp_path, doctor, even_products):
    folder = tiny_checkpoint(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    both = {"logprobs": True, "top_logprobs": 2, "stop_token_ids": frozenset({EOS})}
    samplings = [
        Sampling(grammar="start: /[3-5]x|[6-9]y/", temperature=2.0, **both),
        Sampling(presence_penalty=2.0, logit_bias=pack_biases({50: 101, 51: 100.5, 52: 100}), **both),
        Sampling(min_new_tokens=3, logit_bias=pack_biases({EOS: 100}), temperature=1.0, **both),
        Sampling(**both),
    ]
    worker, events = load_worker(folder, enable_deterministic_inference=True, **ON_CUDA), []
    assert worker.info.steps_in_flight == 2
    for depth in (1, 2):
        sequences = [
            SequenceRequest(tokens=random_tokens(3, i), max_new_tokens=4, sampling=one)
            for i, one in enumerate(samplings)
        ]
        inbox = AbortingInbox([Submit(i, sequence) for i, sequence in enumerate(sequences)])
        loop = StepLoop(
            Scheduler(Config(max_running_requests=4), PoolSizes(8), 4096), worker, inbox, lambda: 0.0, depth
        )
        loop.turn()
        while not loop.idle:
            loop.turn()
        ends = {event.id: event.reason for event in inbox.events if isinstance(event, Finished)}
        assert ends == {0: "stop", 1: "length", 2: "stop", 3: "abort"}
        events.append([event for event in inbox.events if isinstance(event, Token)])
    expected = run_jobs(load_worker(folder, "reference"), [Job(w.tokens, 4, w.sampling) for w in sequences[:3]])
    for index, outcome in enumerate(expected):
        plain, overlapped = ([token for token in one if token.id == index] for one in events)
        assert overlapped == plain and [token.token for token in plain] == outcome.tokens


def test_steps_in_flight_give_the_same_bits_and_survive_running_out_of_memory(doctor, monkeypatch):
    worker, jobs = doctor.worker(CUDA, DENSE | THIN | {"num_hidden_layers": 1}), driver.mixed_jobs()
    expected = driver.generate(worker, jobs)
    first, second, third, *_ = driver.plans(jobs, 16, states=False)
    steps = [worker.launch(first)]
    with monkeypatch.context() as patch:
        patch.setattr(rows, "rms_norm", lambda x, *_: x.new_empty(2**50))
        steps.append(worker.launch(second))
    steps.append(worker.launch(third))
    failures = [step.wait().failures for step in steps]
    assert not failures[0] and list(failures[1]) == [0, 1, 2] and "out of memory" in failures[1][0].message
    worker.free_slots([0, 1, 2])
    assert driver.generate(worker, jobs, depth=2) == expected


def test_overlap_can_be_turned_off(doctor):
    worker = doctor.worker(CUDA.but(disable_overlap_schedule=True, disable_cuda_graph=True), DENSE | THIN)
    assert worker.info.steps_in_flight == 1 and "no graphs" in worker.info.kernel_detail


class NoWaiting(TorchDispatchMode):
    """On the meta device, reading a value raises by itself. This adds operands from the host and copies that block."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        if op is torch.ops.aten.copy_.default:
            assert len(devices) == 1 or args[2:] == (True,), "a blocking copy"
        elif op is torch.ops.aten._to_copy.default:
            assert {kwargs.get("device", args[0].device).type} == devices or kwargs.get("non_blocking"), (
                "a blocking copy"
            )
        else:
            assert len(devices) <= 1, f"{op} has an operand on the host"
        return op(*args, **kwargs)


@pytest.mark.parametrize("quantized", [False, True], ids=["floats", "quantized, with adapter slots"])
@pytest.mark.parametrize("model", [DENSE, HYBRID | EXPERTS], ids=["dense", "hybrid"])
def test_a_step_neither_waits_for_the_device_nor_uses_a_host_tensor(doctor, monkeypatch, model, quantized):
    if quantized:
        monkeypatch.setattr(model_source, "RandomWeights", RandomQuantizedWeights)
    launches = []

    def launch(kernel, *args, **options):
        launches.append(kernel)
        assert all(arg.is_meta for arg in args if isinstance(arg, torch.Tensor)), kernel

    monkeypatch.setattr(jit.JITFunction if HAS_GPU else interpreter.InterpretedFunction, "run", launch)
    worker = worker_on(Device("meta"), doctor, CUDA.but(dtype="bfloat16", **WITH_SLOTS if quantized else {}), model)
    rules = {"logit_bias": pack_biases({3: 1.0}), "min_new_tokens": 2, "stop_token_ids": frozenset({4})}
    jobs = [
        driver.GenerationJob([1] * 20, 4, Sampling(temperature=1.0, top_p=0.5, logprobs=True, top_logprobs=3, **rules)),
        driver.GenerationJob([2] * 40, 0),
        driver.GenerationJob([3] * 2, 6),
        driver.GenerationJob([4] * 2, 1, Sampling(repetition_penalty=1.2, frequency_penalty=0.5)),
    ]
    launches.clear()
    with NoWaiting():
        # Nothing can be read back from this device, so no step here can have waited for an earlier one.
        for plan in driver.plans(jobs, 16, states=model is not DENSE):
            plan.snapshots = [StateCopy(0, 1)] * (model is not DENSE)
            worker.launch(plan)
        assert worker.backend.passes.step.whole and len(launches) > 60
        x = worker.backend.upload(np.zeros(2))
        for mistake in (x.tolist, x.cpu, lambda: x[torch.tensor([0])], lambda: torch.ones(1).to("meta")):
            with pytest.raises((AssertionError, NotImplementedError, RuntimeError)):
                mistake()
