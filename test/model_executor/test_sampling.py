"""What a worker draws, against the distribution that its own logprobs and the settings call for."""

import math
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace
from support.checkpoints import VOCAB_SIZE
from support.workers import Job, load_worker, random_tokens, run_job, run_jobs

from ledgerserve.model_executor.backends.base import noise_keys, noise_stream
from ledgerserve.model_executor.backends.reference import gumbel_noise
from ledgerserve.protocol.sampling import Sampling, pack_biases

PROMPT = random_tokens(9)
EVERY_TOKEN = {"logprobs": True, "token_ids_logprob": tuple(range(VOCAB_SIZE))}


def generate(worker, new_tokens=24, **settings):
    return run_job(worker, Job(PROMPT, new_tokens, Sampling(**settings))).tokens


def by_sorting(logprobs, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """The textbook way."""
    p = np.exp((np.array(logprobs) - max(logprobs)) / temperature)
    p /= p.sum()
    order = np.argsort(-p)
    dropped = (p[order].cumsum() - p[order] >= top_p) | (p[order] < min_p * p.max())
    dropped[top_k or len(p) :] = True
    p[order[dropped]] = 0
    return p / p.sum()


def assert_drawn_from(tokens, p):
    """A chi-squared test with the rare tokens pooled, at about five standard deviations."""
    seen, expected = np.bincount(tokens, minlength=len(p)), p * len(tokens)
    assert not seen[p == 0].any()
    common = expected >= 8
    assert seen[common].all()
    seen, expected = (np.append(x[common], x[~common].sum()) for x in (seen, expected))
    cells = expected > 0
    freedom = cells.sum() - 1
    assert freedom >= 2
    assert ((seen - expected)[cells] ** 2 / expected[cells]).sum() < freedom + 5 * math.sqrt(2 * freedom) + 5


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.6},
        {"temperature": 3.0, "top_k": 7},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.15},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.5, "min_p": 0.05},
    ],
    ids=str,
)
def test_distribution(worker, settings):
    logprobs = run_job(worker, Job([5], 1, Sampling(**EVERY_TOKEN))).logprobs[0].of_token_ids
    tokens = []
    for seed in range(8):
        jobs = [Job([5], 1, Sampling(seed=seed, choice=choice, **settings)) for choice in range(256)]
        tokens += [outcome.tokens[0] for outcome in run_jobs(worker, jobs)]
    assert_drawn_from(tokens, by_sorting(logprobs, **settings))


def test_each_position_gets_fresh_noise(worker):
    """At this temperature the model has no say, so neighbouring tokens must be independent and uniform."""
    jobs = [Job([5], 129, Sampling(temperature=1e9, seed=seed)) for seed in range(8)]
    tokens = np.array([outcome.tokens for outcome in run_jobs(worker, jobs)]) % 5
    assert_drawn_from((5 * tokens[:, 1::2] + tokens[:, 2::2]).ravel(), np.full(25, 1 / 25))


def test_a_token_follows_from_seed_choice_position_and_logits(worker):
    settings = {"temperature": 0.9, "top_k": 40, "top_p": 0.9}
    outcome = run_job(worker, Job(PROMPT, 24, Sampling(seed=2**64 - 1, choice=3, **settings, **EVERY_TOKEN)))
    positions = np.arange(24, dtype=np.int32) + len(PROMPT)
    keys = noise_keys(np.full(24, noise_stream(2**64 - 1, 3), np.uint64), positions)
    for token, scores, key in zip(outcome.tokens, outcome.logprobs, keys, strict=True):
        odds = by_sorting(scores.of_token_ids, **settings) * np.exp(gumbel_noise(key, VOCAB_SIZE).numpy())
        assert token == odds.argmax()


def test_seeds_and_choices_differ_and_repeat(worker):
    pairs = [(0, 0), (0, 1), (1, 0), (1, 1), (2**32, 0), (2**63, 0)] * 2
    outputs = Counter(tuple(generate(worker, 8, temperature=1, seed=seed, choice=choice)) for seed, choice in pairs)
    assert list(outputs.values()) == [2] * 6


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-12}, {"temperature": 2e-5}, {"top_p": 1e-12}, {"top_k": 1}, {"min_p": 1.0}], ids=str
)
def test_extreme_settings_are_greedy(worker, settings):
    assert generate(worker, **{"temperature": 1.0} | settings) == generate(worker)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e300}, {"top_k": 2**40}, {"repetition_penalty": 1e-300}, {"repetition_penalty": 1e300}],
    ids=str,
)
def test_huge_and_tiny_numbers_still_give_tokens(worker, settings):
    assert len(generate(worker, **{"temperature": 1.0} | settings)) == 24


@pytest.mark.parametrize(("frequency", "presence"), [(0.7, 0), (0, 2.0), (-0.4, 1.0), (0.5, -2.0)])
def test_frequency_and_presence_penalties_count_the_output(worker, frequency, presence):
    bias = dict.fromkeys(PROMPT, 4.0)  # So that tokens repeat, the prompt's among them.
    sampling = Sampling(
        frequency_penalty=frequency, presence_penalty=presence, logit_bias=pack_biases(bias), **EVERY_TOKEN
    )
    outcome = run_job(worker, Job(PROMPT, 40, sampling), resume_after=15)
    for position, scores in enumerate(outcome.logprobs):
        said = Counter(outcome.tokens[:position])
        adjusted = [
            logprob + bias.get(token, 0) - frequency * said[token] - presence * (token in said)
            for token, logprob in enumerate(scores.of_token_ids)
        ]
        assert outcome.tokens[position] == np.argmax(adjusted)
    assert outcome.tokens != generate(worker, 40, logit_bias=pack_biases(bias))


@pytest.mark.parametrize("penalty", [0.7, 1.8])
def test_repetition_penalty_matches_transformers(worker, tiny_model, penalty):
    import torch
    from transformers import AutoModelForCausalLM

    model, prompt = AutoModelForCausalLM.from_pretrained(tiny_model), random_tokens(100)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, repetition_penalty=penalty, eos_token_id=None)
    tokens = run_job(worker, Job(prompt, 20, Sampling(repetition_penalty=penalty)), resume_after=7).tokens
    assert tokens == expected[0, 100:].tolist() != run_job(worker, Job(prompt, 20)).tokens


def test_logit_bias_forces_and_bans(worker):
    assert generate(worker, temperature=1, logit_bias=pack_biases({VOCAB_SIZE - 1: 100})) == [VOCAB_SIZE - 1] * 24
    usual = generate(worker)
    assert not set(usual) & set(generate(worker, logit_bias=pack_biases(dict.fromkeys(usual, -100))))


@pytest.mark.parametrize("least", [0, 1, 6])
def test_min_tokens_holds_off_stop_tokens_for_exactly_that_long(worker, least):
    sampling = Sampling(min_new_tokens=least, stop_token_ids=frozenset({2, 7}), logit_bias=pack_biases({2: 100, 7: 90}))
    assert run_job(worker, Job(PROMPT, 24, sampling), resume_after=3).tokens[least:] == [2]


def neighbours():
    settings = [
        {},
        {"temperature": 1.0, "seed": 1},
        {"temperature": 1.0, "seed": 1, "top_k": 3, "logprobs": True},
        {"temperature": 0.7, "seed": 2, "top_p": 0.5, "logprobs": True, "top_logprobs": 4},
        {"logit_bias": pack_biases({9: 5.0}), "frequency_penalty": 0.5, "logprobs": True, "token_ids_logprob": (9, 4)},
        {"temperature": 2.0, "min_p": 0.2, "repetition_penalty": 1.5},
        {"temperature": 1.0, "grammar": "start: /[a-f]{30}/"},
    ]
    return [Job(random_tokens(3 + 5 * i, seed=i), 16 - i, Sampling(**one)) for i, one in enumerate(settings)]


def test_neighbours_and_earlier_tenants_of_a_slot_change_nothing(worker):
    jobs = neighbours()
    alone = [run_job(worker, job) for job in jobs]
    for together in (run_jobs(worker, jobs, chunk=7), run_jobs(worker, jobs[::-1], resume_after=4)[::-1]):
        for one, other in zip(alone, together, strict=True):
            assert one.tokens == other.tokens
            assert [dict(s.top).keys() for s in one.logprobs] == [dict(s.top).keys() for s in other.logprobs]
            assert [s.logprob for s in one.logprobs] == pytest.approx([s.logprob for s in other.logprobs], abs=1e-4)
        assert together == alone or not worker.info.deterministic


def test_back_ends_draw_the_same_tokens(tiny_model):
    jobs = [Job(job.prompt, job.new_tokens, replace(job.sampling, logprobs=False)) for job in neighbours()]
    assert run_jobs(load_worker(tiny_model, "cpu"), jobs) == run_jobs(load_worker(tiny_model, "reference"), jobs)
