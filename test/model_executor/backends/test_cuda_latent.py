"""Latent attention and its indexer on the cuda back end."""

from functools import partial

import pytest
import torch
from support.cuda import CUDA, assert_passed
from support.operations import batch_of, ints, randn

from ledgerserve.model_executor.backends.cuda import kernels
from ledgerserve.model_executor.backends.cuda.kernels import indexer
from ledgerserve.model_executor.backends.ops import Batch, Indexer, Rotary
from ledgerserve.model_executor.backends.trials import latent
from ledgerserve.model_executor.doctor.checks.latent import INDEXED, LATENT
from ledgerserve.model_executor.doctor.driver import GenerationJob, generate, judged_by
from ledgerserve.protocol.sampling import Sampling

EAGER = CUDA.but(disable_cuda_graph=True)
# Nothing is a power of two.
ODD = INDEXED | {"num_attention_heads": 3, "kv_lora_rank": 40, "qk_nope_head_dim": 20, "qk_rope_head_dim": 6}
ODD |= {"v_head_dim": 24, "index_n_heads": 19, "index_head_dim": 14, "index_topk": 7}


@pytest.mark.parametrize(
    ("settings", "sizes", "options"),
    [
        ({"page_size": 10}, {}, {}),
        ({"dtype": "float16", "enable_deterministic_inference": True}, {}, {"variant": True}),
        ({}, {"num_attention_heads": 17}, {"steps": ((2, 1, 1),)}),
        ({}, {}, {"variant": True, "sparse": True, "steps": ((11, 1, 2), (1, 1, 1))}),
    ],
    ids=["plain", "in 16 bits", "more heads than lanes", "sparse"],
)
def test_against_the_reference(doctor, monkeypatch, settings, sizes, options):
    if sizes:  # As for DeepSeek's rows, which are slow in the interpreter.
        monkeypatch.setattr(kernels.latent, "lanes_of", lambda rank, dtype: 16)
    assert_passed([doctor.compare(EAGER.but(**settings), partial(latent.attention, **options), ODD | sizes)])


def test_fp8_rows(doctor):
    attention = partial(latent.attention, steps=((9, 1, 1),))
    narrow, wide = (
        attention(latent.Trial(doctor.backend(setup, ODD), doctor.spec(setup, ODD)))
        for setup in (EAGER.but(kv_cache_dtype="fp8_e4m3"), EAGER.reference)
    )
    assert 0.005 < (narrow - wide).norm() / wide.norm() < 0.1


def test_choices_over_several_blocks_and_launches(doctor, monkeypatch):
    monkeypatch.setattr(indexer, "_SCANNED", 32)
    monkeypatch.setattr(indexer, "_SCORES_AT_ONCE", 50 * ODD["max_position_embeddings"])
    heads, dim, budget, results = 19, 14, 68, []
    x = randn(73, heads * dim + dim + heads)
    x[70, -heads:], x[71, -heads:] = 0, -x[71, -heads:].abs()  # Scores that all tie, and that are all negative.
    for setup in (EAGER, EAGER.reference):
        ops = doctor.backend(setup, ODD)
        ops.allocate_kv(5)
        norms = {"norm": ops.vector(randn(dim)), "norm_bias": ops.vector(randn(dim, seed=1)), "norm_eps": 0.1}
        rotary = Rotary(ops.vector(0.5 ** torch.arange(3)), 1.1)
        layer = Indexer(layer=2, heads=heads, rotary=rotary, **norms, budget=budget, first_position=1)

        def forward(ops=ops, layer=layer):
            fed = ops.fed(x.shape[1])
            return ops.choose_positions(fed[:, : heads * dim].contiguous(), fed[:, heads * dim :].contiguous(), layer)

        batch = batch_of(ops.upload(x.numpy()))._replace(page_table=ints([[[3, 0, 4, 1, 2]]]))
        results.append(ops.compile(forward)(batch)[budget:].sort().values.tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("model", [LATENT, ODD], ids=["dense", "sparse"])
def test_an_idle_attention_group_has_no_rows(doctor, model):
    none = ints([])
    assert len(doctor.worker(EAGER, model).run_model(Batch(none, none, none, none, none, ints([[[0]]])))) == 0


def test_a_model_whose_second_layer_shares_a_choice_runs_in_graphs(doctor):
    model = ODD | {"architectures": ["GlmMoeDsaForCausalLM"], "index_topk_pattern": "FS", "index_topk": 4}
    setup, jobs = CUDA.but(max_running_requests=1), [GenerationJob([5, 9, 2, 77, 301, 8], 3, Sampling(logprobs=True))]
    answers = generate(doctor.worker(setup, model), jobs)
    assert_passed([judged_by(doctor.worker(setup.reference, model), "", jobs, answers)])
