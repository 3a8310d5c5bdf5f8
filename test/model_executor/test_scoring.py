"""Top and prompt logprobs, and steps in which something fails."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import VOCAB_SIZE, tiny_checkpoint
from support.workers import BACKENDS, Job, load_worker, random_tokens, run_job, run_jobs

from ledgerserve.model_executor.memory_plan import logits_slice_rows
from ledgerserve.model_executor.sampling.scoring import LOGPROB_FLOOR
from ledgerserve.protocol.sampling import Sampling, pack_biases

PROMPT = random_tokens(40)


def values(scores):
    return [one.logprob for one in scores]


def edited_checkpoint(folder, name, edit):
    path = tiny_checkpoint(folder) / "model.safetensors"
    weights = load_file(path, backend="pread")
    edit(weights[name])
    save_file(weights, path)
    return folder


@pytest.mark.parametrize("count", [1, 20, VOCAB_SIZE])
def test_top_logprobs_are_the_likeliest_in_order(worker, count):
    sampling = Sampling(temperature=1, logprobs=True, top_logprobs=count, token_ids_logprob=tuple(range(VOCAB_SIZE)))
    outcome = run_job(worker, Job(PROMPT[:5], 4, sampling, score_from=1))
    for token, scores in zip(PROMPT[1:5] + outcome.tokens, outcome.prompt_logprobs + outcome.logprobs, strict=True):
        assert scores.top == sorted(enumerate(scores.of_token_ids), key=lambda pair: -pair[1])[:count]
        assert scores.logprob == scores.of_token_ids[token]
        assert sum(map(math.exp, scores.of_token_ids)) == pytest.approx(1, abs=1e-5)


def test_logprobs_are_the_models_own_whatever_the_settings(worker):
    settings = {"temperature": 0.1, "top_k": 2, "logit_bias": pack_biases({70: 9.0}), "repetition_penalty": 2.0}
    sampling = Sampling(logprobs=True, grammar="start: /[a-z]{40}/", **settings)
    outcome = run_job(worker, Job(PROMPT, 10, sampling))
    rescored = run_job(worker, Job(PROMPT + outcome.tokens, 0, score_from=len(PROMPT)))
    assert values(outcome.logprobs) == pytest.approx(values(rescored.prompt_logprobs), abs=1e-4)


def test_logprobs_after_temperature_have_the_same_bits_in_company_and_change_no_token(tiny_model):
    worker = load_worker(tiny_model, logprobs_after_temperature=True)
    job = Job(PROMPT, 10, Sampling(temperature=0.7, top_p=0.9, logprobs=True, top_logprobs=2))
    masked = Job(PROMPT, 10, Sampling(temperature=1e-5, logprobs=True, grammar="start: /[a-z]{40}/"))
    alone, (*_, in_company, certain) = run_job(worker, job), run_jobs(worker, [Job(PROMPT[:9], 10), job, masked])
    plain = run_job(load_worker(tiny_model), job)
    assert alone == in_company and alone.tokens == plain.tokens and alone.logprobs != plain.logprobs
    assert values(certain.logprobs) == [0.0] * 10


@pytest.mark.parametrize("chunk", [1, 13, 39])
def test_each_prompt_token_is_scored_once(worker, chunk):
    whole = values(run_job(worker, Job(PROMPT, 0, score_from=1)).prompt_logprobs)
    assert len(whole) == 39
    firsts = [1, 13, 14, 39, 40]
    outcomes = run_jobs(worker, [Job(PROMPT, first % 3, score_from=first) for first in firsts], chunk=chunk)
    for first, outcome in zip(firsts, outcomes, strict=True):
        assert values(outcome.prompt_logprobs) == pytest.approx(whole[first - 1 :], abs=1e-4)
        assert len(outcome.tokens) == first % 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_more_rows_than_one_slice_of_logits(tmp_path, backend):
    folder = tiny_checkpoint(tmp_path, vocab_size=300_000, hidden_size=16, tie_word_embeddings=True)
    worker, rows = load_worker(folder, backend), logits_slice_rows(300_000) + 3
    sampling = Sampling(temperature=1, logprobs=True)
    jobs = [Job(random_tokens(3, seed), 1, sampling, score_from=1) for seed in range(rows)]
    for job, crowded in list(zip(jobs, run_jobs(worker, jobs), strict=True))[::7]:
        alone = run_job(worker, job)
        assert crowded.tokens == alone.tokens
        expected = values(alone.prompt_logprobs + alone.logprobs)
        assert values(crowded.prompt_logprobs + crowded.logprobs) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_hopeless_tokens_get_a_finite_floor(tmp_path, backend):
    folder = edited_checkpoint(tmp_path, "lm_head.weight", lambda head: head.mul_(1e4))
    outcome = run_job(load_worker(folder, backend), Job(PROMPT, 1, Sampling(logprobs=True, top_logprobs=VOCAB_SIZE)))
    top = outcome.logprobs[0].top
    assert (top[0][1], top[-1][1]) == (0, LOGPROB_FLOOR)
    json.dumps(top, allow_nan=False)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_ends_only_the_sequences_that_meet_it(tmp_path, backend):
    poison = VOCAB_SIZE - 1
    folder = edited_checkpoint(tmp_path, "model.embed_tokens.weight", lambda table: table[poison].fill_(torch.nan))
    worker = load_worker(folder, backend, max_total_tokens=16 * 20)  # So few that the poisoned pages are used again.
    sound = Job(PROMPT, 6, Sampling(logprobs=True, logit_bias=pack_biases({poison: -100})), score_from=1)
    expected = run_job(worker, sound)
    failing = [
        Job([*PROMPT, poison], 3),
        Job([poison], 3, Sampling(temperature=1, top_p=0.5, logprobs=True, top_logprobs=2)),
        Job([poison, *PROMPT], 0, score_from=1),
        Job([poison], 3, Sampling(grammar='start: "a"')),
        Job(PROMPT, 3, Sampling(logit_bias=pack_biases({poison: 100}))),
    ]
    *failed, beside = run_jobs(worker, [*failing, sound])
    assert all("not finite" in outcome.failure and not outcome.prompt_logprobs for outcome in failed)
    for outcome in (beside, *run_jobs(worker, [sound] * 6)):
        assert outcome.tokens == expected.tokens
        assert values(outcome.prompt_logprobs) == pytest.approx(values(expected.prompt_logprobs), abs=1e-4)
