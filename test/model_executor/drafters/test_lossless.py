"""No drafter changes a token, a logprob or an ending, however the steps fall."""

import functools

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from support.checkpoints import EOS, tiny_checkpoint
from support.speculation import Engine, totals
from support.workers import random_tokens

from ledgerserve.model_executor import loading
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling, pack_biases

ALGORITHMS = ("NGRAM", "STANDALONE", "EAGLE3")
FEW = dict.fromkeys(range(40, 44), 20.0)  # With so few tokens to choose from, every drafter is often right.
STOPS = frozenset([EOS])
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=4.0, seed=1, top_logprobs=3, token_ids_logprob=(5, 9)),
    Sampling(temperature=2.0, top_k=3, top_p=0.9, seed=2, logit_bias=pack_biases(FEW)),
    Sampling(repetition_penalty=1.3, frequency_penalty=0.2, logit_bias=pack_biases(FEW)),
    Sampling(temperature=3.0, min_p=0.02, presence_penalty=1.0, seed=3, choice=1),
    Sampling(
        temperature=4.0, seed=4, logit_bias=pack_biases(FEW | {EOS: 30.0}), stop_token_ids=STOPS, min_new_tokens=21
    ),
    Sampling(
        temperature=3.0, seed=5, grammar=LLMatcher.grammar_from_regex("([a-c]{3}x[0-1]){7}"), stop_token_ids=STOPS
    ),
]


def make_load():
    shared = random_tokens(70)
    lengths = (0, 1), (70, 5), (70, 26), (37, 20), (0, 32), (64, 1), (0, 9)
    sequences = [
        SequenceRequest(
            tokens=shared[:common] + random_tokens(own, seed=1 + index),
            max_new_tokens=45 + index,
            sampling=replace(sampling, logprobs=index != 4),
        )
        for index, ((common, own), sampling) in enumerate(zip(lengths, SAMPLINGS, strict=True))
    ]
    return [*sequences, replace(sequences[1], score_from=60, max_new_tokens=9), replace(sequences[2], max_new_tokens=0)]


LOAD = make_load()


@functools.cache
def plainly(folder):
    engine = Engine(folder, disable_radix_cache=True, **pools(folder))
    return [engine.serve(sequence)[0] for sequence in LOAD]


def pools(folder, tokens=4096):
    if "mamba2" in folder.name:
        return {"max_mamba_cache_size": 12, "max_total_tokens": None}
    return {"max_total_tokens": tokens} | ({"max_mamba_cache_size": 24} if "hybrid" in folder.name else {})


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 4},
        {"steps": 2, "chunked_prefill_size": 23, "in_flight": 2},
        {"steps": 5, "max_total_tokens": 256, "in_flight": 2},
        {"steps": 32, "page_size": 4},
        {"in_flight": 2},
    ],
    ids=["batched", "chunked", "retracted", "deep", "adaptive"],
)
def test_replies_are_those_without_speculation(target, drafts, algorithm, settings):
    engine = Engine(target, algorithm, drafts[algorithm], **settings)
    cold, warm = engine.serve(*LOAD), engine.serve(*LOAD)
    assert cold == plainly(target) == warm
    assert warm[2].cached or "max_total_tokens" in settings
    proposed, accepted = totals(cold + warm)
    assert 20 < accepted < proposed or "steps" not in settings
    assert (engine.scheduler.stats().retractions > 0) == ("max_total_tokens" in settings)


@pytest.mark.parametrize("kind", ["glm4_moe", "minimax_m2", "gpt_oss", "llama4", "nemotron_h"])
def test_every_routing_gives_the_same_bits_in_a_crowd_with_drafts_and_from_the_cache(tmp_path, kind):
    folder, load = tiny_checkpoint(tmp_path, kind), LOAD[1:4]
    settings = {"quantization": "int8"} | ({"max_mamba_cache_size": 24} if kind == "nemotron_h" else {})
    plain = Engine(folder, disable_radix_cache=True, **settings)
    busy = Engine(folder, "NGRAM", steps=3, chunked_prefill_size=23, **settings)
    cold, warm = busy.serve(*load), busy.serve(*load)
    assert cold == [plain.serve(sequence)[0] for sequence in load] == warm
    assert warm[1].cached and totals(warm)[1]


def test_the_load_ends_in_every_way(target):
    replies = plainly(target)
    assert [reply.ending[0] for reply in replies] == ["length"] * 5 + ["stop"] * 2 + ["length"] * 2
    assert len(replies[5].tokens) > 21 and len(replies[7].prompt_logprobs) == 15


@pytest.fixture(scope="module", params=["qwen3_next", "granitemoehybrid", "mamba2"])
def hybrid(request, tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp(f"hybrid_{request.param}"), request.param, num_hidden_layers=3)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_rejected_proposals_leave_no_trace_in_a_state_or_a_snapshot(hybrid, drafts, algorithm):
    expected, cold = plainly(hybrid), Engine(hybrid, disable_radix_cache=True, **pools(hybrid))
    engine = Engine(hybrid, algorithm, drafts[algorithm], steps=5, chunked_prefill_size=40, **pools(hybrid))
    replies = engine.serve(*LOAD)
    proposed, accepted = totals(replies)
    assert replies == expected and 5 < accepted < proposed
    for sequence in LOAD[1:3]:
        [answer] = engine.serve(sequence)
        next_turn = replace(sequence, tokens=[*sequence.tokens, *answer.tokens, 9, 10], max_new_tokens=12)
        [warm] = engine.serve(next_turn)
        assert warm.cached > len(sequence.tokens) + 16 and [warm] == cold.serve(next_turn)


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    """Only its last layer has KV."""
    return tiny_checkpoint(tmp_path_factory.mktemp("hybrid_with_head"), "qwen3_5_moe_text", mtp="random")


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "NEXTN"])
def test_a_pipeline_proposes_and_replies_as_one_rank_does(target, with_head, drafts, algorithm):
    folder, draft = with_head if algorithm in ("NEXTN", "STANDALONE") else target, drafts.get(algorithm)
    settings = {"steps": 3, "chunked_prefill_size": 23}
    alone = Engine(folder, algorithm, draft, **settings, **pools(folder)).serve(*LOAD)
    with Engine(folder, algorithm, draft, pp_size=3, dist_timeout=60, **settings, **pools(folder, 256)) as engine:
        replies = engine.serve(*LOAD)
    assert replies == alone == plainly(folder) and engine.scheduler.stats().retractions
    proposed, accepted = totals(replies)
    assert 20 < accepted < proposed and engine.most_drafting_steps == 3
    # N-grams also come from the answers that happen to have ended.
    for ours, theirs in zip(replies, alone, strict=True) if algorithm != "NGRAM" else ():
        assert all(chain == theirs.proposals.get(known, chain) for known, chain in ours.proposals.items())


@pytest.mark.parametrize("stage", ["first", "last"])
def test_a_stage_that_runs_out_of_memory_among_proposals_fails_only_that_step(with_head, monkeypatch, stage):
    expected, forward, starved = plainly(with_head)[:2], Worker._forward, []

    def starving(worker, step, batch):
        if step.proposals and not starved and (worker.drafter is not None) == (stage == "first"):
            starved.append(step)
            raise MemoryError
        return forward(worker, step, batch)

    monkeypatch.setattr(Worker, "_forward", starving)
    with Engine(with_head, "NEXTN", steps=3, pp_size=2, dist_timeout=60, **pools(with_head)) as engine:
        replies, again = engine.serve(*LOAD[:2]), engine.serve(*LOAD[:2])
    assert sorted(reply.ending[0] for reply in replies) == ["error", "length"] and again == expected


def test_the_target_as_its_own_draft_is_always_right(target):
    engine = Engine(target, "STANDALONE", target, steps=4, chunked_prefill_size=23, max_total_tokens=320)
    for _ in range(2):
        replies = engine.serve(*LOAD)
        proposed, accepted = totals(replies)
        assert replies == plainly(target) and accepted == proposed > 150


@pytest.mark.parametrize("limit", [3, 4, 5, 9])
def test_a_stop_and_the_limit_inside_one_accepted_run(target, limit):
    free = plainly(target)[1]
    sequence = replace(LOAD[1], max_new_tokens=limit)
    sequence.sampling = replace(sequence.sampling, stop_token_ids=frozenset([free.tokens[3]]))
    engine = Engine(target, "STANDALONE", target, steps=8)
    [reply] = engine.serve(sequence)
    assert reply.finished.acceptance.rows == 1
    assert (reply.tokens, reply.ending[0]) == (free.tokens[: min(limit, 4)], "length" if limit < 4 else "stop")
    assert [reply] == Engine(target).serve(sequence)


def test_a_nan_inside_an_accepted_run_ends_only_its_sequence_and_is_not_cached(target, tmp_path):
    sequence, tokens = LOAD[1], plainly(target)[1].tokens
    fatal = next(token for token in tokens[24:] if token not in [*sequence.tokens, *tokens[:24]])
    broken = tiny_checkpoint(tmp_path, num_hidden_layers=3)
    weights = load_file(broken / "model.safetensors")
    weights["model.embed_tokens.weight"][fatal] = float("nan")
    save_file(weights, broken / "model.safetensors")
    engine = Engine(broken, "STANDALONE", target, steps=16)
    short = replace(sequence, max_new_tokens=24)
    failed, spared = engine.serve(sequence, short)
    # As in a chunk of prefill, a NaN may spoil the earlier positions of its row.
    assert failed.ending[0] == "error" and failed.tokens == tokens[: len(failed.tokens)] and len(failed.tokens) > 16
    assert [spared] == engine.serve(short) == Engine(broken).serve(short)


def test_a_row_is_verified_whole_where_logits_come_in_slices(target, drafts, monkeypatch):
    expected = plainly(target)
    monkeypatch.setattr(loading, "logits_slice_rows", lambda *_, **__: 7)
    assert Engine(target, "STANDALONE", drafts["STANDALONE"], steps=3).serve(*LOAD) == expected
