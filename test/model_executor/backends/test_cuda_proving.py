"""The trials at start: a sound path stays, and a wrong one gives way to the plain one."""

import pytest
import torch
from support.cuda import CUDA, HAS_GPU, NARROW, RandomQuantizedWeights, assert_passed, backend_on, worker_on
from support.encodings import ENCODINGS
from support.recording import RecordingDevice
from triton.runtime.errors import OutOfResources

from ledgerserve.config.parse import make_config
from ledgerserve.model_executor import model_source
from ledgerserve.model_executor.backends.cuda import packing, proving
from ledgerserve.model_executor.backends.cuda.backend import CudaBackend
from ledgerserve.model_executor.backends.cuda.kernels import indexer, recurrent, rows, splits
from ledgerserve.model_executor.backends.reference import ReferenceBackend
from ledgerserve.model_executor.backends.trials import latent, operations
from ledgerserve.model_executor.backends.trials.trial import Trial, worst_row
from ledgerserve.model_executor.doctor import driver
from ledgerserve.model_executor.doctor.checks.latent import INDEXED
from ledgerserve.model_executor.doctor.context import DENSE, HYBRID
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.sampling import Sampling

pytestmark = pytest.mark.skipif(HAS_GPU, reason="with a GPU, every start makes the trials")
THIN = NARROW | {"num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 32}
THIN |= {"linear_num_value_heads": 1, "linear_value_head_dim": 32}
MIXTURE = {"mlp_only_layers": [], "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EAGER = CUDA.but(disable_cuda_graph=True, max_running_requests=1, dtype="float16")
JOBS = [driver.GenerationJob([*range(300)], 2, Sampling(logprobs=True))]


def test_sound_paths_stay(doctor):
    backend, _ = backend_on(RecordingDevice(), EAGER.config, doctor.spec(EAGER, HYBRID | THIN | MIXTURE))
    assert backend.fast_paths() == ({"chunked_scan", "sized_tiles", "split_attention"}, {})


def test_latent_attention_is_tried_with_its_indexer(doctor, monkeypatch):
    monkeypatch.setattr(proving, "_SPLIT_ROW", 9)
    monkeypatch.setattr(proving, "_TRIAL_BUDGET", 4)
    monkeypatch.setattr(indexer, "choose_positions", lambda out, *_: out.zero_())
    with pytest.raises(ConfigError, match="plain kernels for latent attention fail"):
        backend_on(RecordingDevice(), EAGER.config, doctor.spec(EAGER, INDEXED | {"kv_lora_rank": 16}))


@pytest.mark.parametrize(("heads", "index_heads"), [(32, 64), (8, 64), (16, 32)])
def test_the_indexers_trial_does_not_turn_on_rounding(doctor, monkeypatch, heads, index_heads):
    model = INDEXED | {"index_topk": 64, "num_attention_heads": heads, "index_n_heads": index_heads}

    def result():
        trial = Trial(doctor.backend(EAGER.reference, model), doctor.spec(EAGER, model))
        return latent.attention(trial, sparse=True, steps=((200, 1), (1, 3)))

    exact, store = result(), ReferenceBackend._store_keys
    monkeypatch.setattr(ReferenceBackend, "_store_keys", lambda self, row, x: store(self, row, x.bfloat16().float()))
    assert worst_row(result(), exact) < 0.02


def test_a_path_that_is_wrong_and_one_that_cannot_be_built_give_way(doctor, monkeypatch):
    def too_large(*_):
        raise OutOfResources(2**20, 2**17, "shared memory")

    monkeypatch.setattr(recurrent, "scan_chunks", too_large)
    monkeypatch.setattr(splits, "MOST_SPLITS", 1)  # The merge then drops all but a row's first keys.
    worker = worker_on(RecordingDevice(), doctor, EAGER, HYBRID | THIN)
    failed, warnings = worker.info.failed_fast_paths, " ".join(worker.info.warnings)
    assert "OutOfResources" in failed["chunked_scan"] and "a row was off" in failed["split_attention"]
    assert worker.info.fast_paths == ["sized_tiles"] and "take a prompt token by token: it could not build" in warnings
    judge = doctor.worker(EAGER.reference, HYBRID | THIN)
    assert_passed([driver.judged_by(judge, "", JOBS, driver.generate(worker, JOBS, chunk=512))])


def test_a_plain_kernel_that_is_wrong_keeps_the_server_from_starting(doctor, monkeypatch):
    monkeypatch.setattr(rows, "rms_norm", lambda x, *_: x.clone())
    with pytest.raises(ConfigError, match=r"plain kernels for dense layers fail.*a row was off.*ledgerserve doctor"):
        worker_on(RecordingDevice(), doctor, EAGER, DENSE | THIN)


def test_weights_whose_encoding_fails_are_widened_and_the_others_stay_packed(doctor, monkeypatch):
    def misplaced(weight, layout):
        return pack(weight, layout).roll(int(weight.encoding == ENCODINGS["q6_k"]), 0)

    pack, model = packing._pack, DENSE | THIN | {"num_hidden_layers": 1}
    monkeypatch.setattr(packing, "_pack", misplaced)
    monkeypatch.setattr(proving, "LARGE_TILE_ROWS", 2)
    monkeypatch.setattr(model_source, "RandomWeights", RandomQuantizedWeights)
    worker, jobs = worker_on(RecordingDevice(), doctor, EAGER, model), driver.mixed_jobs()[1:2]
    assert worker.info.failed_fast_paths["packed_weights"].startswith("with codes of 6 bits, a row was off")
    assert worker.backend.keeps(ENCODINGS["q4_k"]) and not worker.backend.keeps(ENCODINGS["q6_k"])
    judge = doctor.worker(EAGER.reference, model)
    assert_passed([driver.judged_by(judge, "", jobs, driver.generate(worker, jobs))])


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_encodings_trial_has_numbers_that_fit_16_bits(doctor, name):
    trial = Trial(doctor.backend(EAGER.reference, DENSE), doctor.spec(EAGER, DENSE))
    for operation in operations.packed, operations.packed_experts:
        results = operation(trial, ENCODINGS[name])
        assert torch.isfinite(results.half()).all() and results.norm(dim=1).min() > 0.01


def test_an_encoding_is_tried_in_experts_too(doctor, monkeypatch):
    monkeypatch.setattr(proving, "LARGE_TILE_ROWS", 2)
    monkeypatch.setattr(proving, "LARGE_TILE_PAIRS", 1)
    backend, _ = backend_on(RecordingDevice(), EAGER.config, doctor.spec(EAGER, HYBRID | THIN | MIXTURE))
    assert backend.keeps(ENCODINGS["q8_0"])
    monkeypatch.setattr(CudaBackend, "experts", lambda self, x, *_: x)
    assert not backend.keeps(ENCODINGS["q4_0"])


def test_the_flag_names_the_paths():
    assert make_config({"disable_fast_paths": "fa3 split_head"}).disable_fast_paths == ["fa3", "split_head"]
    both = make_config({"disable_fast_paths": ["fa3"], "disable_prefill_cuda_graph": True})
    assert both.disable_fast_paths == ["fa3", "prefill_graphs"]
    with pytest.raises(ConfigError, match=r"--disable-fast-paths cannot be .*fa4.*Choose from flashinfer, fa3"):
        make_config({"disable_fast_paths": ["fa4"]})
