"""Graphs that are really captured and replayed, on the CPU, and what each kind of step asks of the host."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import tiny_checkpoint
from support.cuda import CUDA, HAS_GPU, NARROW, assert_passed, running_on, worker_on
from support.recording import RecordingDevice, launch
from support.workers import load_worker

from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.cuda import device as devices
from ledgerserve.model_executor.backends.cuda import proving
from ledgerserve.model_executor.backends.cuda.graphs import graph_shapes
from ledgerserve.model_executor.backends.ops import Extent
from ledgerserve.model_executor.doctor import driver
from ledgerserve.model_executor.doctor.checks import collectives, speculation
from ledgerserve.model_executor.doctor.checks.latent import INDEXED
from ledgerserve.model_executor.doctor.checks.speed import LLAMA_8B
from ledgerserve.model_executor.doctor.context import DENSE, HYBRID
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.protocol.sampling import Sampling, pack_biases
from ledgerserve.protocol.step import Draft, StepPlan

pytestmark = pytest.mark.skipif(HAS_GPU, reason="with a GPU, the doctor's test captures its graphs")
THIN = NARROW | {"num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 32, "linear_num_value_heads": 1}
EXPERTS = {"mlp_only_layers": [], "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SPARSE = INDEXED | {"num_hidden_layers": 1, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "index_head_dim": 16}
SMALL = CUDA.but(chunked_prefill_size=28)
BOTH = {"decode_graphs", "prefill_graphs"}


@pytest.fixture
def device(monkeypatch):
    """The trials of kernels have tests of their own."""
    monkeypatch.setattr(proving._Prover, "prove_kernels", lambda prover: None)
    return RecordingDevice()


@pytest.mark.parametrize("model", [HYBRID | THIN | EXPERTS, SPARSE], ids=["hybrid", "sparse"])
def test_every_step_replays_and_agrees_with_the_reference(doctor, device, monkeypatch, model):
    worker, jobs = (
        worker_on(device, doctor, SMALL, model),
        [driver.GenerationJob([*range(9, 30)], 2, Sampling(logprobs=True))],
    )
    jobs += driver.mixed_jobs()[1:2]
    assert {*worker.info.fast_paths} >= BOTH and not worker.info.failed_fast_paths
    monkeypatch.setattr(worker.backend, "rms_norm", None)  # So no step runs the model's code.
    answers = driver.generate(worker, jobs, chunk=19, depth=2)
    assert_passed([driver.judged_by(doctor.worker(SMALL.reference, model), "", jobs, answers)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_graph_that_misses_a_kernel_is_given_up_and_the_answers_are_right(doctor, device, monkeypatch):
    def forgetful(graph, call):
        return None if "_rotate_and_store" in call.args[0].fn.__name__ else graph.calls.append(call)

    monkeypatch.setattr("support.recording._Graph.launch", forgetful)
    worker, jobs = worker_on(device, doctor, SMALL, DENSE | THIN), driver.mixed_jobs()[1:2]
    assert {*worker.info.failed_fast_paths} == BOTH and "no graphs" in worker.info.kernel_detail
    assert any(one.startswith("Prefill runs without graphs: the graph for 32 tokens") for one in worker.info.warnings)
    judge = doctor.worker(SMALL.reference, DENSE | THIN)
    assert_passed([driver.judged_by(judge, "", jobs, driver.generate(worker, jobs))])


def counted(device, worker, plan):
    """Replays, other launches, allocations and waits."""
    with device.counting() as counts:
        result = worker.launch(plan).wait()
    assert not result.failures
    return tuple(counts[name] for name in ("replays", "launches", "allocations", "waits"))


@pytest.mark.parametrize("layers", [1, 3])
def test_what_a_plain_step_asks_of_the_host(doctor, device, layers):
    worker = worker_on(device, doctor, SMALL, DENSE | THIN | {"num_hidden_layers": layers})
    prefill, decode = driver.plans([driver.GenerationJob([7] * 28, 2)], 32, states=False)
    assert counted(device, worker, prefill) == (layers + 1, layers + 6, 4, 1)
    assert counted(device, worker, decode) == (1, 5, 3, 1)


def test_rules_and_masks_cost_the_same_for_any_number_of_rows(tmp_path, device):
    with running_on(device):
        folder = tiny_checkpoint(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
        worker = load_worker(folder, "cuda", device="cpu", max_running_requests=4, chunked_prefill_size=4)
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "logit_bias": pack_biases({50: 1})}
    sampling, counts = Sampling(grammar="start: /[3-9]+/", **penalties), []
    for rows in (1, 4):
        first, second = driver.plans([driver.GenerationJob([5], 2, sampling)] * rows, 16, states=False)
        worker.launch(first).wait()
        counts.append(counted(device, worker, second))
        worker.free_slots([*range(rows)])
    assert counts == [(1, 23, 15, 1)] * 2


@pytest.mark.parametrize(
    ("case", "replays"),
    list(zip(speculation.CASES, (1, 3, 5, 4), strict=True)),
    ids=lambda one: getattr(one, "algorithm", ""),
)
def test_a_verification_is_one_replay_beside_the_drafts_and_one_wait(doctor, device, case, replays):
    setup = SMALL.but(max_running_requests=1, chunked_prefill_size=8, disable_fast_paths=["prefill_graphs"])
    target = case.target | THIN | EXPERTS
    thin = case._replace(target=target, draft=target if case.draft == case.target else case.draft and case.draft | THIN)
    with running_on(device):
        worker = speculation.drafting_worker(doctor, setup, thin)
    job = driver.GenerationJob([7] * 5, 9, Sampling(logit_bias=pack_biases({7: 99})))
    worker.launch(next(driver.plans([job], 16, states=worker.info.state_slots > 0))).wait()
    catches_up = case.algorithm == "STANDALONE"
    plan = StepPlan([], [], [0], [5], [1], [True], drafts=[Draft(0, 0, 6 * catches_up, 2)])
    with device.counting() as counts:
        result = worker.launch(plan).wait()
    assert result.verdicts[0].tokens == [7, 7] and worker.backend.passes.step.whole
    assert (counts["replays"] + catches_up, counts["waits"]) == (replays, 1)  # Its long first pass has no graph here.


@pytest.mark.parametrize(
    "settings", [{"max_running_requests": 3}, {}, {"speculative_algorithm": "NGRAM", "speculative_num_steps": 3}]
)
def test_every_batch_that_launches_would_slow_has_a_graph_not_much_larger(doctor, settings):
    config = Config(chunked_prefill_size=8192, **settings)
    shapes = graph_shapes(config, doctor.spec(CUDA, LLAMA_8B | {"hidden_size": 1024}))
    for tokens in range(1, min(config.max_running_requests + config.most_proposals, 512) + 1):
        shape = shapes.holding(Extent(tokens, min(tokens, 4), tokens, 0), BOTH)
        assert shape.whole and tokens <= shape.tokens <= 1.6 * tokens
    for tokens in range(65, 4097):
        shape = shapes.holding(Extent(tokens, tokens, 1, 0), BOTH)
        assert not shape.whole and tokens <= shape.tokens <= 1.25 * tokens
    assert shapes.holding(Extent(4097, 4097, 1, 0), BOTH) is shapes.holding(Extent(1, 1, 1, 1), BOTH) is None


def test_the_doctors_collectives_in_a_graph():
    class Recorded:
        def __init__(self, *arguments):
            self._group = dist.ProcessGroupGloo(*arguments)

        def __getattr__(self, name):
            call = getattr(self._group, name)
            return call if name == "shutdown" else partial(self._queue, call)

        def _queue(self, call, *tensors):
            launch(lambda: call(*tensors).wait())
            return SimpleNamespace(wait=lambda: None)

    assert_passed([collectives.in_a_graph(RecordingDevice(), Recorded)])


def test_a_step_that_another_rank_holds_up_ends_at_the_timeout(monkeypatch):
    answers = iter([False, False, True])
    event = SimpleNamespace(record=lambda: None, query=lambda: next(answers, False))
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    devices._Event(60).wait()
    with pytest.raises(UnavailableError, match=r"silent past --dist-timeout 0\.01"):
        devices._Event(0.01).wait()
