"""Moving pages, sleeping and loading again, on every kind of worker."""

import math
import os
import random
import shutil
from bisect import bisect_left

import pytest
from safetensors.torch import load_file, save_file
from support.checkpoints import tiny_checkpoint
from support.speculation import Engine, blurred_copy, tiny_head
from support.workers import BACKENDS, Job, make_worker, random_tokens, run_job

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.maintainer import WorkerMaintainer
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL, PoolSizes
from ledgerserve.protocol.maintenance import (
    PARTS,
    CheckWeights,
    LoadWeights,
    Measure,
    Outcome,
    Release,
    Reshape,
    Restore,
    RevertWeights,
    joined,
)
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import NewSequence, PageRun, StepPlan

SCORED = Sampling(logprobs=True)
JOB = Job(random_tokens(40), 5, SCORED)


def maintained(folder, worker=None, config=None, **settings):
    config = config or Config(**{"max_total_tokens": 1024, "cpu_threads": 1} | settings)
    worker = worker or make_worker(folder, config)
    maintainer = WorkerMaintainer(config, read_model_spec(folder, config), folder, worker, worker.info.pools)

    def do(job, refused=False):
        outcome = maintainer.maintain(job)
        assert bool(outcome.refusal) == refused, outcome.refusal
        return outcome

    return worker, do


@pytest.mark.parametrize(
    ("backend", "kv", "page_size"),
    [
        ("cpu", "float32", 3),
        ("cpu", "int16", 1),
        ("cpu", "fp8_e4m3", 24),
        ("cpu", "int16", 32),
        ("reference", "auto", 5),
    ],
)
def test_pages_of_any_size_and_type_move_whole(tiny_model, backend, kv, page_size):
    worker, do = maintained(tiny_model, kernel_backend=backend, kv_cache_dtype=kv, page_size=page_size)
    rng, prompt = random.Random(0), random_tokens(97)
    count = -(-len(prompt) // page_size)
    far, low = rng.sample(range(count, worker.info.kv_pages), count), rng.sample(range(count), count)

    def finish(pages):
        return worker.launch(StepPlan([], [PageRun(0, 0, pages)], [0], [96], [1], [True])).wait().logprobs

    worker.launch(
        StepPlan([NewSequence(0, prompt, 97, SCORED, 97)], [PageRun(0, 0, far)], [0], [0], [96], [False])
    ).wait()
    expected = finish(far)
    assert do(Reshape(PoolSizes(count), {FULL: dict(zip(far, low, strict=True))})).released_bytes > 0
    assert finish(low) == expected


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {"kernel_backend": backend}) for family in ("qwen2", "qwen3_5_moe") for backend in BACKENDS),
        ("mamba2", {"max_total_tokens": None, "max_mamba_cache_size": 2}),
        ("qwen3_moe", {"quantization": "int8"}),
        ("llama", {"model_impl": "transformers"}),
    ],
    ids=str,
)
def test_weights_that_are_loaded_in_place_equal_those_of_a_new_worker(tmp_path, family, settings):
    old, new = (tiny_checkpoint(tmp_path / str(seed), family, seed=seed) for seed in (0, 1))
    worker, do = maintained(old, **settings)
    before, fresh = run_job(worker, JOB), run_job(maintained(new, **settings)[0], JOB)
    (size,), awake = do(Measure()).footprints, do(Measure()).resident_bytes
    pools = worker.info.pools.times(size.unit_bytes)
    assert size.weight_bytes <= awake <= size.weight_bytes + size.fixed_bytes + pools
    asleep = do(Release(PARTS))
    assert (asleep.resident_bytes, asleep.released_bytes) == (0, awake)
    do(Restore(PARTS))
    assert run_job(worker, JOB) == before != fresh
    do(CheckWeights(str(new)))
    do(LoadWeights(str(new)))
    assert run_job(worker, JOB) == fresh
    do(RevertWeights())
    assert run_job(worker, JOB) == before


@pytest.mark.parametrize("impl", ["native", "transformers"])
@pytest.mark.parametrize("number", [math.nan, -math.inf, 1e6], ids=["nan", "infinity", "beyond float16"])
def test_new_weights_must_be_finite(tmp_path, tiny_model, impl, number):
    _, do = maintained(tiny_model, model_impl=impl, dtype="float16")
    file, name = tiny_checkpoint(tmp_path) / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    weights = load_file(file, backend="pread")
    weights[name][7, 3] = number
    save_file(weights, file)
    assert f"{name} holds a number that is not finite" in do(CheckWeights(str(tmp_path)), refused=True).refusal


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"max_total_tokens": 32, "kernel_backend": "reference"}),
        ("llama", {"model_impl": "transformers"}),
        ("llama", {"speculative_algorithm": "STANDALONE"}),
        ("llama", {"speculative_algorithm": "EAGLE3", "chunked_prefill_size": 16, "max_running_requests": 1}),
        ("qwen3_5_moe", {"quantization": "int8"}),
        ("mamba2", {"max_mamba_cache_size": 2}),
    ],
    ids=str,
)
def test_a_worker_starts_within_its_budget_or_not_at_all(tmp_path, family, settings):
    model = draft = tiny_checkpoint(tmp_path / "model", family, num_hidden_layers=3)
    if algorithm := settings.get("speculative_algorithm"):
        draft = tiny_head(tmp_path / "head", layer_ids=[-1, 0, 1]) if algorithm == "EAGLE3" else draft
        settings = settings | {"speculative_draft_model_path": str(draft)}

    def starts(budget):
        try:
            worker, do = maintained(model, **{"max_total_tokens": None} | settings, memory_budget=budget)
        except ConfigError as error:
            assert "aise --memory-budget" in str(error)
            return False
        (size,), info = do(Measure()).footprints, worker.info
        pools = info.pools.times(size.unit_bytes)
        assert size.weight_bytes + size.fixed_bytes + pools <= budget
        return True

    # The search ends at the least budget that starts.
    assert 2**16 < bisect_left(range(2**22), True, lo=2**16, key=starts) < 2**22


def test_a_load_that_fails_halfway_is_reverted(tmp_path, monkeypatch):
    old, new = (tiny_checkpoint(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    worker, do = maintained(old)
    before, matrix = run_job(worker, JOB), worker.backend.matrix

    def while_the_file_is_cut(*parts):
        os.truncate(new / "model.safetensors", 10_000)
        return matrix(*parts)

    do(CheckWeights(str(new)))
    monkeypatch.setattr(worker.backend, "matrix", while_the_file_is_cut)
    assert "Cannot read" in do(LoadWeights(str(new)), refused=True).refusal
    do(RevertWeights())
    assert run_job(worker, JOB) == before


def test_a_wake_that_fails_takes_nothing(tmp_path):
    model = tiny_checkpoint(tmp_path / "model")
    worker, do = maintained(model)
    before = run_job(worker, JOB)
    do(Release(PARTS))
    shutil.move(model, tmp_path / "away")
    assert do(Restore(PARTS), refused=True).resident_bytes == 0
    shutil.move(tmp_path / "away", model)
    do(Restore(PARTS))
    assert run_job(worker, JOB) == before


def test_a_head_that_was_trained_apart_has_no_place_beside_a_tied_one(tmp_path, tiny_model):
    _, do = maintained(tiny_checkpoint(tmp_path, tie_word_embeddings=True))
    assert "head of its own" in do(CheckWeights(str(tiny_model)), refused=True).refusal


@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE3"])
def test_a_drafts_kv_moves_with_the_pages_and_its_weights_sleep_too(tmp_path, algorithm):
    model = tiny_checkpoint(tmp_path / "model", num_hidden_layers=4)
    draft = (
        blurred_copy(model, tmp_path / "d")
        if algorithm == "STANDALONE"
        else tiny_head(tmp_path / "d", layer_ids=[0, 1, 2])
    )
    engine = Engine(model, algorithm, draft, steps=3)
    _, do = maintained(model, engine.worker, engine.config)
    sequence, ledger = (
        SequenceRequest(tokens=random_tokens(70), max_new_tokens=10, sampling=SCORED),
        engine.scheduler.ledger,
    )
    engine.serve(SequenceRequest(tokens=random_tokens(300, seed=1), max_new_tokens=1))
    (cold,) = engine.serve(sequence)

    moves = ledger.resize(PoolSizes(6), [])
    assert moves[FULL] and do(Reshape(PoolSizes(6), moves)).released_bytes > 0
    (moved,) = engine.serve(sequence)
    assert moved.cached == 64 and (moved, moved.proposals) == (cold, cold.proposals)

    assert do(Release(PARTS)).resident_bytes <= 2**14
    engine.scheduler.flush()
    do(Restore(PARTS))
    (woken,) = engine.serve(sequence)
    assert cold.proposals and (woken, woken.proposals) == (cold, cold.proposals)


def test_what_one_rank_could_not_measure_is_not_known_of_the_group():
    assert joined([Outcome(None, 5, 1), Outcome("no", 7, 2)]) == Outcome("no", 7, 3)
    assert joined([Outcome(None, 5, 1), Outcome()]) == Outcome()
