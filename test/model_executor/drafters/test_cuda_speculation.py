"""On a GPU if there is one, and else under Triton's interpreter."""

import pytest
from msgspec.structs import replace
from support.checkpoints import tiny_checkpoint
from support.cuda import CUDA, NARROW, assert_passed
from support.eagle3 import WORK, PlainHead
from support.mtp import Oracle, serve_and_listen
from support.speculation import Engine

from ledgerserve.model_executor.doctor.checks.speculation import CASES, check_case
from ledgerserve.protocol.sampling import Sampling

ON_CUDA = {"kernel_backend": "cuda", "attention_backend": "triton", "device": CUDA.config.device}


@pytest.mark.parametrize("case", CASES[:2], ids=lambda case: case.algorithm)
def test_the_doctors_check(doctor, case):
    narrow = case._replace(target=case.target | NARROW, draft=case.draft and case.draft | NARROW)
    assert_passed(check_case(doctor, CUDA.but(disable_cuda_graph=True), narrow))


def test_a_models_own_head_after_overlapped_steps_in_graphs(tmp_path):
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "head_dim": 16}
    folder = tiny_checkpoint(tmp_path, "qwen3_5_moe_text", mtp="random", **layers)
    engine = Engine(folder, "NEXTN", steps=2, in_flight=2, max_running_requests=1, **ON_CUDA)
    engine.scheduler.speculation.policy.choose = lambda decodes, _: {run: 2 for run in decodes if run.scheduled > 15}
    # Greedy, with more rows of logits to verify than there are slots.
    sequence = replace(WORK, tokens=WORK.tokens[:15], max_new_tokens=6, sampling=Sampling())
    Oracle(folder).assert_heard(sequence, *serve_and_listen(engine, sequence))


def test_eagle3_after_overlapped_steps_in_graphs(target, drafts):
    engine = Engine(target, "EAGLE3", drafts["EAGLE3"], steps=2, in_flight=2, max_running_requests=1, **ON_CUDA)
    engine.scheduler.speculation.policy.choose = lambda decodes, _: {run: 2 for run in decodes if run.scheduled > 15}
    sequence = replace(WORK, tokens=WORK.tokens[:14], max_new_tokens=8)
    [reply] = engine.serve(sequence)
    assert reply.tokens == Engine(target, kernel_backend="reference").serve(sequence)[0].tokens
    PlainHead(target, drafts["EAGLE3"], [0, 1, 2]).assert_proposed(sequence, reply)
