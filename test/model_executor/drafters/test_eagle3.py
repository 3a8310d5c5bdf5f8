"""A random head's proposals, against a plain forward pass that keeps nothing."""

import os

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from support.checkpoints import tiny_checkpoint
from support.eagle3 import WORK, PlainHead
from support.speculation import Engine, tiny_head, totals
from support.workers import random_tokens

from ledgerserve.protocol.errors import ConfigError


@pytest.mark.parametrize(
    ("backend", "options"), [("cpu", {}), ("reference", {"hidden": 48, "own_embedding": True, "pickled": True})]
)
def test_proposals_are_those_of_a_plain_pass(tmp_path, backend, options):
    target, head = tiny_checkpoint(tmp_path / "target", num_hidden_layers=8), tiny_head(tmp_path / "head", **options)
    [reply] = Engine(target, "EAGLE3", head, steps=3, kernel_backend=backend).serve(WORK)
    PlainHead(target, head, [2, 4, 5]).assert_proposed(WORK, reply)
    assert totals([reply])[1] > 5


@pytest.mark.parametrize("architecture", ["llama", "granitemoehybrid"])
def test_proposals_are_the_same_cold_cached_chunked_and_retracted(tmp_path, drafts, architecture):
    target = tiny_checkpoint(tmp_path, architecture, num_hidden_layers=3)
    plain = PlainHead(target, drafts["EAGLE3"], [0, 1, 2])

    def start(**settings):
        states = {} if architecture == "llama" else {"max_mamba_cache_size": 16}
        return Engine(target, "EAGLE3", drafts["EAGLE3"], steps=3, **states, **settings)

    engine = start()
    [cold], [chunked] = engine.serve(WORK), start(chunked_prefill_size=5, in_flight=2).serve(WORK)
    plain.assert_proposed(WORK, cold)
    [cached] = engine.serve(WORK)
    assert cached.cached == 32 and cached.proposals == cold.proposals == chunked.proposals
    # Its first entry pairs a cached hidden state with another token than the one that came next before.
    text = [*WORK.tokens, *cold.tokens]
    for branch in (replace(WORK, tokens=[*text[:32], 7]), replace(WORK, tokens=[*text[:80], 7])):
        [reply] = engine.serve(branch)
        assert reply.cached == len(branch.tokens) - 1
        plain.assert_proposed(branch, reply)
    sequences = [replace(WORK, tokens=random_tokens(9, seed), max_new_tokens=90) for seed in range(3)]
    replies = start(max_total_tokens=224).serve(*sequences)
    sequence, reply = max(zip(sequences, replies, strict=True), key=lambda pair: pair[1].finished.retractions)
    assert reply.finished.retractions
    plain.assert_proposed(sequence, reply)


def test_the_draft_kv_is_written_at_depth_zero_too(target, drafts):
    engine = Engine(target, "EAGLE3", drafts["EAGLE3"], steps=3, in_flight=2)
    policy = engine.scheduler.speculation.policy
    policy.choose = lambda decodes, prompt_tokens: {run: 3 for run in decodes if run.scheduled % 20 < 8}
    [reply] = engine.serve(WORK)
    PlainHead(target, drafts["EAGLE3"], [0, 1, 2]).assert_proposed(WORK, reply)


def test_the_draft_kv_has_all_the_bytes_that_are_planned_for_it(target, drafts):
    worker, alone = Engine(target, "EAGLE3", drafts["EAGLE3"]).worker, Engine(target).worker
    draft_bytes = 16 * (worker.info.kv_bytes_per_token - alone.info.kv_bytes_per_token)
    assert sum(pool[0].numel() for pool, _ in worker.drafter.draft_kv_pools()) == draft_bytes
    assert all(len(pool) >= worker.info.kv_pages for pool, _ in worker.drafter.draft_kv_pools())


@pytest.mark.parametrize(
    ("options", "tensors", "cause"),
    [
        ({"layer_ids": [0, 1]}, {}, "eagle_aux_hidden_state_layer_ids"),
        ({"layer_ids": [0, 1, 2]}, {}, r"layers \[0, 1, 2\], and needs three of the model's 3"),
        ({"vocab_size": 400}, {}, "400 tokens"),
        ({"hidden": 48}, {}, "lacks the tensor embed_tokens.weight"),
        ({"speculators_config": {}}, {}, "speculators"),
        ({}, {"fc.weight": torch.ones(64, 128)}, r"fc.weight has the shape \[64, 128\]"),
        ({}, {"fc.bias": torch.ones(64)}, "no place for, such as fc.bias"),
        ({}, {"d2t": torch.full([250], 100)}, "d2t does not give 250 different ids"),
        ({}, {"d2t": None}, "no d2t"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(target, tmp_path, options, tensors, cause):
    file = tiny_head(tmp_path, **{"layer_ids": [-1, 0, 1]} | options) / "model.safetensors"
    save_file({name: t.clone() for name, t in (load_file(file) | tensors).items() if t is not None}, file)
    with pytest.raises(ConfigError, match=f"--speculative-draft-model-path .*--speculative-algorithm EAGLE3.*{cause}"):
        Engine(target, "EAGLE3", tmp_path)


def test_a_pickle_that_names_code_is_refused(target, tmp_path):
    head = tiny_head(tmp_path, layer_ids=[-1, 0, 1], pickled=True)
    torch.save({"fc.weight": os.getpid}, head / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="weights cannot be read"):
        Engine(target, "EAGLE3", head)


def test_transformers_code_has_no_hidden_state_hooks(target, drafts):
    with pytest.raises(ConfigError, match="--speculative-algorithm EAGLE3 cannot go with --model-impl transformers"):
        Engine(target, "EAGLE3", drafts["EAGLE3"], model_impl="transformers")
