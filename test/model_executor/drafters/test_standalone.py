"""A broken draft cache changes no output, so these look at the proposals themselves."""

import json
import shutil

import pytest
from msgspec.structs import replace
from support.checkpoints import VOCAB_SIZE, tiny_checkpoint
from support.speculation import Engine, blurred_copy, totals
from support.workers import Job, load_worker, random_tokens, run_jobs

from ledgerserve.config.rules import check_config
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.loading import constant_bytes
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling, pack_biases

WORK = SequenceRequest(tokens=random_tokens(100), max_new_tokens=40, sampling=Sampling(temperature=0.7, seed=1))


def assert_proposed_as_if_alone(draft, sequence, reply):
    """Each chain is what the draft model says when it is served by itself."""
    text = [*sequence.tokens, *reply.tokens]
    jobs = [Job(text[:known], len(chain), sequence.sampling) for known, chain in reply.proposals.items()]
    assert len(jobs) > 5
    assert [outcome.tokens for outcome in run_jobs(load_worker(draft), jobs)] == list(reply.proposals.values())


def test_proposals_are_the_same_cold_cached_and_chunked(target, drafts):
    def start(**settings):
        return Engine(target, "STANDALONE", drafts["STANDALONE"], steps=3, **settings)

    engine = start()
    [cold], [cached], [chunked] = engine.serve(WORK), engine.serve(WORK), start(chunked_prefill_size=99).serve(WORK)
    assert_proposed_as_if_alone(drafts["STANDALONE"], WORK, cold)
    assert cached.cached == 96 and cached.proposals == cold.proposals == chunked.proposals
    [caught_up_slowly] = start(chunked_prefill_size=13).serve(WORK)
    assert_proposed_as_if_alone(drafts["STANDALONE"], WORK, caught_up_slowly)


def test_proposals_when_the_targets_cached_prefix_is_longer_than_the_drafts(target, drafts):
    engine = Engine(target, "STANDALONE", drafts["STANDALONE"], steps=3)
    engine.serve(replace(WORK, tokens=WORK.tokens[:40]))
    engine.serve(replace(WORK, max_new_tokens=1))  # It ends before the draft has computed anything.
    twins = engine.serve(WORK, replace(WORK, tokens=[*WORK.tokens, 5]))
    assert [reply.cached for reply in twins] == [96, 96]
    assert_proposed_as_if_alone(drafts["STANDALONE"], WORK, twins[0])


def test_proposals_across_retractions(target, drafts):
    sequences = [replace(WORK, tokens=random_tokens(30, seed), max_new_tokens=100) for seed in range(4)]
    replies = Engine(target, "STANDALONE", drafts["STANDALONE"], steps=3, max_total_tokens=320).serve(*sequences)
    sequence, reply = max(zip(sequences, replies, strict=True), key=lambda pair: pair[1].finished.retractions)
    assert reply.finished.retractions
    assert_proposed_as_if_alone(drafts["STANDALONE"], sequence, reply)


@pytest.mark.parametrize("vocab_size", [321, 384])
def test_a_draft_with_other_padding_and_a_shorter_context_works(target, tmp_path, vocab_size):
    draft = blurred_copy(target, tmp_path, vocab_size=vocab_size, max_position_embeddings=64)
    sampling = Sampling(temperature=1.0, repetition_penalty=1.1, logit_bias=pack_biases({VOCAB_SIZE - 1: 4.0}))
    sequence = replace(WORK, tokens=[VOCAB_SIZE - 2, *WORK.tokens], sampling=sampling)
    engine = Engine(target, "STANDALONE", draft, steps=3)
    replies = engine.serve(sequence)
    assert replies == Engine(target).serve(sequence) and totals(replies)[1] > 5
    assert any("made for 64 tokens" in warning for warning in engine.worker.info.warnings)


def test_the_drafts_weights_and_kv_are_in_the_plan(target):
    alone = load_worker(target).info
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(target)}
    worker = load_worker(target, memory_budget=4 * 2**20, max_total_tokens=None, **flags)
    both, page_bytes = worker.info, 16 * worker.info.kv_bytes_per_token
    assert (both.weight_bytes, both.kv_bytes_per_token) == (2 * alone.weight_bytes, 2 * alone.kv_bytes_per_token)
    assert 0 <= 4 * 2**20 - constant_bytes(worker.backends) - both.kv_pages * page_bytes < page_bytes
    assert sum(pool[0].numel() for pool, _ in worker.drafter.draft_kv_pools()) == page_bytes // 2


def test_a_draft_that_cannot_work_is_refused(target, tmp_path):
    other = shutil.copytree(target, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    bare = shutil.copytree(target, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*"))
    for draft, cause in (
        (other, "tokenizer is not that of --model-path: 2 ids differ.*'a' for the model and 'b' for the draft"),
        (bare, "cannot be compared without .*tokenizer.json"),
        (tiny_checkpoint(tmp_path / "hybrid", "qwen3_next"), "recurrent layers"),
    ):
        with pytest.raises(ConfigError, match=f"--speculative-draft-model-path .*--speculative-algorithm .*{cause}"):
            Engine(target, "STANDALONE", draft)


@pytest.mark.parametrize(
    ("settings", "other_flag"),
    [
        ({"speculative_draft_model_path": "draft"}, "--speculative-draft-model-path"),
        ({"speculative_algorithm": "NGRAM", "speculative_draft_model_path": "draft"}, "--speculative-draft-model-path"),
        ({"speculative_algorithm": "STANDALONE"}, "--speculative-draft-model-path"),
        ({"speculative_algorithm": "EAGLE3"}, "--speculative-draft-model-path"),
        ({"speculative_num_steps": 3}, "--speculative-num-steps"),
    ],
)
def test_flags_that_cannot_go_together(settings, other_flag):
    with pytest.raises(ConfigError) as refusal:
        check_config(Config(**settings))
    assert "--speculative-algorithm" in str(refusal.value) and other_flag in str(refusal.value)
