"""Grammars as a worker enforces them, alone and under the real scheduler."""

import json
import re

import jsonschema
import numpy as np
import pytest
import torch
from support.checkpoints import EOS, TOKENIZER_SIZE, tiny_checkpoint
from support.workers import Inbox, Job, load_worker, random_tokens, run_job, run_jobs
from tokenizers import Tokenizer

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import Finished, SequenceRequest, Submit, Token
from ledgerserve.protocol.sampling import Sampling, pack_biases
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler

PROMPT = random_tokens(6)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "count": {"enum": [1, 12, None]}},
    "required": ["name", "count"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def under(grammar, **settings):
    return Sampling(**{"temperature": 1.0, "stop_token_ids": frozenset({EOS})} | settings, grammar=grammar)


def test_output_fits_the_schema_and_then_stops(worker, tokenizer):
    jobs = [Job(PROMPT, 100, under(f"start: %json {json.dumps(SCHEMA)}", seed=seed)) for seed in range(12)]
    outcomes = run_jobs(worker, jobs, resume_after=5)
    for outcome in outcomes:
        assert outcome.tokens[-1] == EOS and max(outcome.tokens) < TOKENIZER_SIZE
        jsonschema.validate(json.loads(tokenizer.decode(outcome.tokens)), SCHEMA)
    assert len({tuple(outcome.tokens) for outcome in outcomes}) > 6


def test_characters_that_span_tokens(worker, tokenizer):
    outcome = run_job(worker, Job(PROMPT, 40, under("start: /[😀-😎]{2}[一-龥]{2}/")), resume_after=2)
    assert re.fullmatch("[😀-😎]{2}[一-龥]{2}", tokenizer.decode(outcome.tokens))


def test_a_grammar_may_spell_added_and_special_tokens(tmp_path):
    path = tiny_checkpoint(tmp_path) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.add_tokens(["<tool_call>", "[THINK]"])
    tokenizer.add_special_tokens(["[CALL]", "the"])  # The last is the result of a merge too.
    tokenizer.save(str(path))
    texts = ["<tool_call>", "[THINK]", "[CALL]", "<|im_start|>", "<|im_end|>", "the"]
    cases = [(f'start: "tag {text} end"', re.escape(f"tag {text} end")) for text in texts]
    cases += [(f"start: {json.dumps(text)} /[a-z]{{2}}/", re.escape(text) + "[a-z]{2}") for text in texts]
    cases += [(f"start: %json {json.dumps({'const': text})}", re.escape(f'"{text}"')) for text in texts]
    outcomes = run_jobs(load_worker(tmp_path), [Job(PROMPT, 40, under(grammar)) for grammar, _ in cases])
    for outcome, (_, pattern) in zip(outcomes, cases, strict=True):
        assert outcome.failure is None and re.fullmatch(pattern, tokenizer.decode(outcome.tokens))


def test_forced_text_gets_the_tokens_that_the_model_knows_it_by(worker, tokenizer):
    text = "what is the weather in the north"
    outcomes = run_jobs(worker, [Job(PROMPT, 40, under(f'start: "{text}"', seed=seed)) for seed in range(4)])
    assert all(outcome.tokens == [*tokenizer.encode(text).ids, EOS] for outcome in outcomes)


def test_masks_are_added_to_their_rows_and_hide_no_nan(worker):
    rng, vocab_size = np.random.default_rng(0), 1_000_003
    logits = torch.from_numpy(rng.standard_normal((9, vocab_size), np.float32))
    logits[:, ::7] = torch.nan
    allowed = {row: rng.random(vocab_size) < 0.5 for row in (0, 2, 3, 5, 8)}
    expected = logits.clone()
    for row, mask in allowed.items():
        expected[row] += torch.where(torch.from_numpy(mask), 0.0, -torch.inf)
    worker.backend.mask(logits, {row: np.packbits(mask, bitorder="little") for row, mask in allowed.items()})
    assert np.array_equal(logits, expected, equal_nan=True)


@pytest.mark.parametrize(("least", "digits"), [(0, 2), (4, 4), (9, 6)])
def test_min_tokens_yields_only_to_a_grammar_that_has_ended(worker, least, digits):
    sampling = under("start: /[3-9]{2,6}/", min_new_tokens=least, logit_bias=pack_biases({EOS: 100}))
    assert run_job(worker, Job(PROMPT, 20, sampling)).tokens[digits:] == [EOS]


def test_an_end_of_turn_that_the_config_lacks_may_end_a_complete_output(worker):
    sampling = under("start: /[3-9]{2,}/", stop_token_ids=frozenset({0, EOS}), logit_bias=pack_biases({0: 100}))
    assert run_job(worker, Job(PROMPT, 20, sampling)).tokens[2:] == [0]


def test_without_stop_tokens_a_complete_output_is_padded(worker, tokenizer):
    outcome = run_job(worker, Job(PROMPT, 8, under('start: "xyz"', stop_token_ids=frozenset())))
    assert len(outcome.tokens) == 8 and tokenizer.decode(outcome.tokens) == "xyz"


def test_a_bad_grammar_ends_only_its_own_sequence(worker):
    with pytest.raises(RequestError, match=r"grammar cannot be used.*missing"):
        worker.grammars.compile("start: missing").result()
    bad, sound = run_jobs(worker, [Job(PROMPT, 5, under("start: missing")), Job(PROMPT, 5)])
    assert "missing" in bad.failure and bad.status == 400
    assert sound == run_job(worker, Job(PROMPT, 5))


def test_a_grammar_that_dies_midway_ends_only_its_own_sequence(tmp_path):
    """The model lacks the tokenizer's last tokens, and the grammar comes to need one."""
    worker = load_worker(tiny_checkpoint(tmp_path, vocab_size=TOKENIZER_SIZE - 10))
    dead, sound = run_jobs(worker, [Job(PROMPT, 5, under(f'start: "q" <[{TOKENIZER_SIZE - 1}]>')), Job(PROMPT, 5)])
    assert len(dead.tokens) == 1 and "cannot go on" in dead.failure and dead.status == 400
    assert sound == run_job(worker, Job(PROMPT, 5))


def test_a_grammar_that_reached_a_limit_is_compiled_afresh_for_later_requests(worker):
    grammar = "start: /[ab]{3}((([a-z]?){50}){50}){50}0/"
    in_use = worker.grammars.compile(grammar)
    broken = in_use.result()
    assert run_job(worker, Job(PROMPT, 400, under(grammar))).status == 400
    assert worker.grammars.compile(grammar).result() is not broken
    assert run_job(worker, Job(PROMPT, 4, under(grammar))).failure is None


def test_a_grammar_is_compiled_once_while_it_is_in_use(worker):
    futures = [worker.grammars.compile("start: /[a-c]{77}/") for _ in range(4)]
    assert all(future.result() is worker.grammars.get("start: /[a-c]{77}/") for future in futures)
    assert worker.grammars.compile("start: /[a-c]{77}/").done()


@pytest.mark.parametrize("content", [None, "", "{}", "byte"])
def test_without_a_usable_tokenizer_only_grammars_are_refused(tmp_path, content):
    path = tiny_checkpoint(tmp_path) / "tokenizer.json"
    path.unlink() if content is None else path.write_text(content)
    worker = load_worker(tmp_path)
    assert any("Structured output is off" in warning for warning in worker.info.warnings)
    with pytest.raises(RequestError, match="--tokenizer-path"):
        worker.grammars.compile('start: "a"').result()
    assert len(run_job(worker, Job(PROMPT, 3)).tokens) == 3


@pytest.mark.parametrize("depth", [1, 2])
def test_rules_survive_retraction_and_steps_planned_ahead(worker, depth):
    samplings = [
        under("start: /[3-9]{90}x[a-f]{20}/", frequency_penalty=0.3),
        under("start: /([3-9]{7},){14}/", seed=1, stop_token_ids=frozenset({0, EOS}), logit_bias=pack_biases({0: 100})),
        under(
            None, presence_penalty=1.0, repetition_penalty=1.3, min_new_tokens=100, logit_bias=pack_biases({EOS: 100})
        ),
        under("start: /[3-9]{100,}/", seed=2, min_new_tokens=105, logit_bias=pack_biases({EOS: 100})),
    ]
    expected = run_jobs(worker, [Job(PROMPT, 150, sampling) for sampling in samplings])
    inbox = Inbox(
        [Submit(i, SequenceRequest(tokens=PROMPT, max_new_tokens=150, sampling=s)) for i, s in enumerate(samplings)]
    )
    loop = StepLoop(Scheduler(Config(), PoolSizes(20), 4096), worker, inbox, lambda: 0.0, depth)
    loop.turn()
    while not loop.idle:
        loop.turn()
    ends = [event for event in inbox.events if isinstance(event, Finished)]
    assert [end.reason for end in ends] == ["stop"] * 4
    assert any(end.retractions for end in ends)
    for index, outcome in enumerate(expected):
        assert [e.token for e in inbox.events if isinstance(e, Token) and e.id == index] == outcome.tokens
