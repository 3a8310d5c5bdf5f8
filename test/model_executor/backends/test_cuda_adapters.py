"""Adapters on the cuda back end."""

import numpy as np
import pytest
from support.adapters import EVERYTHING, WITH_SLOTS, in_slot, random_adapter, registered
from support.checkpoints import tiny_checkpoint
from support.cuda import CUDA, assert_passed
from support.workers import Job, load_worker, run_job, run_jobs

from ledgerserve.model_executor.backends.cuda.tables import ADAPTER_TILE, adapter_tiles
from ledgerserve.model_executor.backends.low_rank import BASE
from ledgerserve.model_executor.backends.trials import adapters
from ledgerserve.protocol.sampling import Sampling


def test_the_operation(doctor):
    setup = CUDA.but(disable_cuda_graph=True, **adapters.SETTINGS)
    assert_passed([doctor.compare(setup, adapters.adapted_layers)])


def test_tiles_hold_each_adapted_row_once():
    rng = np.random.default_rng(0)
    for rows, slots in rng.integers((0, 1), (90, 20), (200, 2)).tolist():
        chosen = rng.integers(BASE, slots, rows).astype(np.int32)
        tiles = adapter_tiles(chosen, slots).reshape(-1, 1 + ADAPTER_TILE)
        listed = sorted((row, slot) for slot, *own in tiles.tolist() for row in own if row >= 0)
        assert listed == [(row, slot) for row, slot in enumerate(chosen.tolist()) if slot != BASE]
        assert tiles.size == len(adapter_tiles(np.full_like(chosen, BASE), slots))


def test_padded_steps_give_the_bits_of_a_row_alone(tmp_path, doctor, even_products):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = tiny_checkpoint(tmp_path / "model", num_key_value_heads=1, **sizes)
    adapter = registered(random_adapter(tmp_path / "adapter", model, target_modules=EVERYTHING), model)
    on_cuda = {"device": CUDA.config.device, "attention_backend": "triton", "enable_deterministic_inference": True}
    base, adapted = (Job([5, 6, 7], 2, Sampling(logprobs=True), adapter=one) for one in ({}, in_slot(adapter, 1)))
    worker = load_worker(model, "cuda", max_running_requests=4, **on_cuda | WITH_SLOTS | {"max_loras_per_batch": 2})
    of_base, *ours = run_jobs(worker, [base, adapted, adapted])
    assert worker.backend.passes.step.whole
    eager = on_cuda | {"max_running_requests": 1, "disable_cuda_graph": True}
    assert of_base == run_job(load_worker(model, "cuda", **eager), base)
    assert ours == 2 * [run_job(load_worker(model, "cuda", **eager | WITH_SLOTS | {"max_lora_rank": 40}), adapted)]
    expected = run_job(load_worker(model, "reference", **WITH_SLOTS), adapted)
    assert [s.logprob for s in ours[0].logprobs] == pytest.approx([s.logprob for s in expected.logprobs], abs=1e-4)
