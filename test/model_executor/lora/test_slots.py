"""A worker's slots: same bits, reuse, failed loads, memory, maintenance and shards."""

from types import SimpleNamespace

import msgspec
import pytest
import torch
from support.accuracy import EVERY_TOKEN
from support.adapters import EVERYTHING, WITH_SLOTS, in_slot, random_adapter, registered
from support.checkpoints import TINY, tiny_checkpoint, tiny_config
from support.threads import group_of_threads
from support.workers import Job, load_worker, make_worker, random_tokens, run_job, run_jobs

from ledgerserve.architectures.lora.modules import EMBEDDING, adaptable_modules, check_lora
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.layers.decoder import Decoder
from ledgerserve.model_executor.maintainer import WorkerMaintainer
from ledgerserve.model_executor.weights.checkpoint import RandomWeights
from ledgerserve.model_executor.weights.loader import LoadPlanner
from ledgerserve.protocol import maintenance
from ledgerserve.protocol.errors import ConfigError

SETTINGS = WITH_SLOTS | {"max_total_tokens": 1024, "cpu_threads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), torch_dtype="bfloat16", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, model):
    kinds = {
        "wide": {"r": 8, "target_modules": EVERYTHING},
        "narrow": {"r": 3, "target_modules": ["v_proj", "up_proj"]},
    }
    return [registered(random_adapter(tmp_path_factory.mktemp(name), model, **kinds[name]), model) for name in kinds]


def job(adapter=None, slot=0):
    sampling = msgspec.structs.replace(EVERY_TOKEN, temperature=1.0, seed=3)
    return Job(random_tokens(30), 6, sampling, score_from=1, adapter=in_slot(adapter, slot) if adapter else {})


def mixed(adapters):
    return [job(adapters[0], 2), job(), job(adapters[1], 0), job(adapters[0], 2)]


@pytest.fixture(scope="module")
def alone(model, adapters):
    """For `mixed`. The base's is from a worker without slots, and each adapter took slot 0 from the one before."""
    worker = load_worker(model, **SETTINGS)
    wide, narrow = (run_job(worker, job(adapter)) for adapter in adapters)
    base = run_job(load_worker(model), job())
    assert base.tokens != wide.tokens != narrow.tokens != base.tokens
    return [wide, base, narrow, wide]


@pytest.mark.parametrize("settings", [{}, {"max_lora_rank": 64, "max_loras_per_batch": 5, "cpu_threads": 2}])
def test_same_bits_in_any_batch_and_slot(model, adapters, alone, settings):
    assert run_jobs(load_worker(model, **SETTINGS | settings), mixed(adapters), chunk=7, resume_after=2) == alone


def test_a_failed_load_fails_only_its_rows(tmp_path, model, adapters, alone):
    worker, (wide, narrow) = load_worker(model, **SETTINGS), adapters
    files = {"No such file": str(tmp_path / "gone"), "has changed": narrow.file}
    for cause, file in files.items():
        broken = msgspec.structs.replace(wide, file=file)
        failed, *others = run_jobs(worker, [job(broken, 2), job(), job(narrow, 0)])
        assert cause in failed.failure and repr(wide.name) in failed.failure and others == alone[1:3]
    assert run_jobs(worker, mixed(adapters)) == alone


def test_slots_outlast_sleep_and_new_weights(tmp_path, model, adapters, alone):
    config, other = (
        Config(**SETTINGS),
        tiny_checkpoint(tmp_path, seed=1, torch_dtype="bfloat16", tie_word_embeddings=True),
    )
    worker = make_worker(model, config)
    maintainer = WorkerMaintainer(config, read_model_spec(model, config), model, worker, worker.info.pools)
    run_jobs(worker, mixed(adapters))
    unreadable = mixed([msgspec.structs.replace(adapter, file="") for adapter in adapters])
    for order in (maintenance.Release(maintenance.PARTS), maintenance.Restore(maintenance.PARTS)):
        assert not maintainer.maintain(order).refusal
    assert run_jobs(worker, unreadable) == alone
    for order in (maintenance.CheckWeights(str(other)), maintenance.LoadWeights(str(other))):
        assert not maintainer.maintain(order).refusal
    assert run_jobs(worker, unreadable) == run_jobs(make_worker(other, config), mixed(adapters)) != alone


def test_slots_come_out_of_the_budget(model):
    budget = {"max_total_tokens": None, "memory_budget": 8 << 20}
    slots = WITH_SLOTS | {"max_lora_rank": 64, "max_loras_per_batch": 8}
    plain, adapted = load_worker(model, **budget).info, load_worker(model, **budget | slots).info
    widths = sum(map(sum, adaptable_modules(read_model_spec(model, Config())).values()))
    taken = (plain.kv_pages - adapted.kv_pages) * 16 * plain.kv_bytes_per_token
    assert taken == pytest.approx(8 * 64 * widths * 2, rel=0.03)
    with pytest.raises(ConfigError, match=r"adapter slots 2\d.* MiB.*--max-loras-per-batch"):
        load_worker(model, **budget | slots | {"max_loras_per_batch": 80})


@pytest.mark.parametrize("split", [{"pp_size": 2}, {"tp_size": 4}])
def test_shards(model, adapters, alone, split):
    """The last stage has the tied head's adapter, and with 4 ranks two share each KV head."""
    with group_of_threads(Config(**SETTINGS | split), model) as ((rank, *_), executor):
        group = SimpleNamespace(info=rank.info, launch=executor.launch, free_slots=executor.free_slots)
        outcomes = run_jobs(group, mixed(adapters), chunk=16)
        assert run_job(group, job(adapters[1], 2)) == outcomes[2]
    if "pp_size" in split:
        assert outcomes == alone
    for pair in zip(outcomes, alone, strict=True):
        ours, whole = (torch.tensor([scores.of_token_ids for scores in one.prompt_logprobs]) for one in pair)
        torch.testing.assert_close(ours, whole, atol=0.02, rtol=0)


def test_dp_attention_is_refused(model):
    config = Config(**SETTINGS, tp_size=2, dp_size=2, enable_dp_attention=True)
    with pytest.raises(ConfigError, match="--enable-lora cannot go with --enable-dp-attention"):
        check_lora(config, read_model_spec(model, config))


class _MatrixNames(LoadPlanner):
    def __init__(self):
        super().__init__(RandomWeights("float32", 0))
        self.matrices = {}

    def matrix(self, *pieces, **options):
        self.matrices |= {piece.name.removesuffix(".weight"): piece.shape for piece in pieces}

    gated_matrix = matrix


def test_every_family_loads_the_modules_that_are_listed_for_it(tmp_path):
    """One that is listed and never loaded would be ignored in silence."""
    for kind in TINY:
        spec, load = read_model_spec(tiny_config(tmp_path, kind), Config()), _MatrixNames()
        Decoder(msgspec.structs.replace(spec, tied_head=False), load)
        listed = adaptable_modules(spec) | {EMBEDDING: (spec.vocab_size, spec.hidden_size)}
        others = (".indexer.", "embed_tokens_per_layer")
        assert listed == {name: one for name, one in load.matrices.items() if not any(x in name for x in others)}, kind
