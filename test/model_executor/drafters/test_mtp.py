"""The head inside a model's own checkpoint."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from support.checkpoints import TINY, tiny_checkpoint
from support.gguf_files import tiny_gguf
from support.mtp import WORK, Oracle, serve_and_listen
from support.quantized import quantized_checkpoint
from support.speculation import Engine, totals
from support.threads import start_ranks
from support.workers import make_worker, random_tokens

from ledgerserve.architectures.family import families
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import Topology
from ledgerserve.model_executor.maintainer import WorkerMaintainer
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.maintenance import CheckWeights, LoadWeights, Release, Restore
from ledgerserve.protocol.sampling import Sampling, pack_biases
from ledgerserve.protocol.step import Draft, NewSequence, PageRun, StepPlan

SHORT = replace(WORK, max_new_tokens=8)
WITH_HEAD = {kind for family in families().values() if family.mtp_layout for kind in family.model_types.values()}
KINDS = [kind for kind in TINY if kind in WITH_HEAD and not kind.endswith("_text")]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def checkpoint(kind, mtp="random", **config):
        return tiny_checkpoint(tmp_path_factory.mktemp(kind), kind, mtp=mtp, **config)

    return checkpoint


def start(folder, **settings):
    return Engine(folder, "NEXTN", steps=3, **settings)


def heard_from(engine):
    return [logprobs.tolist() for logprobs in serve_and_listen(engine, WORK)[1]]


@pytest.mark.parametrize("kind", KINDS)
def test_its_logits_are_those_of_transformers(checkpoint, kind):
    folder = checkpoint(kind)
    oracle = Oracle(folder)
    for backend in "reference", "cpu":
        oracle.assert_heard(SHORT, *serve_and_listen(start(folder, kernel_backend=backend), SHORT))


def test_its_logits_hold_after_a_prefix_hit_in_chunks_and_at_depth_zero(checkpoint):
    folder = checkpoint("qwen3_next", tie_word_embeddings=True)
    # With two tokens to choose from, a random head is often right, and the recurrent state then lags behind it.
    work = replace(WORK, sampling=replace(WORK.sampling, logit_bias=pack_biases({40: 50.0, 41: 50.0})))
    engine, oracle = start(folder, chunked_prefill_size=5, in_flight=2), Oracle(folder)
    engine.scheduler.speculation.policy.choose = lambda decodes, _: {
        run: 3 for run in decodes if run.scheduled % 10 < 8
    }
    # The second pairs a cached hidden state with another token than the one that came next before.
    for sequence, cached in (work, 0), (replace(work, tokens=[*WORK.tokens[:32], 7]), 32):
        reply, heard = serve_and_listen(engine, sequence)
        assert reply.cached == cached and totals([reply])[1]
        oracle.assert_heard(sequence, reply, heard, tolerance=0.001)


@pytest.mark.parametrize("kind", KINDS)
def test_a_good_head_is_accepted_and_changes_no_bit_even_after_retractions(checkpoint, kind):
    folder, sampling = checkpoint(kind, "trained"), replace(WORK.sampling, temperature=0.5, logprobs=True)
    load = [replace(WORK, tokens=random_tokens(9, seed), max_new_tokens=70, sampling=sampling) for seed in range(3)]
    pools = {"max_mamba_cache_size": 16} if kind.startswith("qwen") else {}
    replies = start(folder, max_total_tokens=160, **pools).serve(*load)
    plain = Engine(folder)
    assert replies == plain.serve(*load) and any(reply.finished.retractions for reply in replies)
    for reply in replies:
        proposed, accepted = totals([reply])
        assert accepted > 0.5 * proposed
    assert not [warning for warning in plain.worker.info.warnings if "not used" in warning]


@pytest.mark.parametrize("ep_size", [1, 2])
def test_ranks_share_it_within_a_stage(checkpoint, ep_size):
    folder = checkpoint("qwen3_next")
    with start(folder, tp_size=2, ep_size=ep_size, pp_size=2, dist_timeout=60) as engine:
        Oracle(folder).assert_heard(SHORT, *serve_and_listen(engine, SHORT))


def test_attention_groups_draft_in_lock_step_whatever_their_depths(checkpoint):
    def propose(executor, worker, depths):
        """One step of prompts, and one with drafts. Without any, a group only lends its experts."""
        if not depths:
            return executor.empty_pass(), executor.empty_pass()
        rows = range(len(depths))
        sequences = [NewSequence(row, random_tokens(9, row), 9, Sampling(), 9, row) for row in rows]
        pages, slots, samples = [PageRun(row, 0, [row]) for row in rows], list(rows), [True] * len(rows)
        executor.launch(StepPlan(sequences, pages, slots, [0] * len(rows), [9] * len(rows), samples)).wait()
        drafts = [Draft(row, 0, 0, depth) for row, depth in enumerate(depths) if depth]
        step = executor.launch(StepPlan([], [], slots, [9] * len(rows), [1] * len(rows), samples, drafts=drafts))
        tokens = step.wait().tokens
        worker.free_slots(slots)
        return step.proposals, tokens

    folder = checkpoint("qwen3_next")
    config = start(folder).config
    alone = make_worker(folder, config)
    with ThreadPoolExecutor(2) as threads:
        ranks = start_ranks(threads, config, Topology(tp_size=2, attention_groups=2, expert_groups=2), folder)
        shards = [rank.group_worker.shard for rank in ranks]
        for depths in ([3, 1], [2]), ([], [3]), ([2, 0, 3], [0]):
            results = threads.map(propose, shards, [rank.worker for rank in ranks], depths)
            for own, result in zip(depths, list(results), strict=True):
                assert not own or result == propose(alone, alone, own)
        list(threads.map(lambda shard: shard.close(), shards))


def test_it_takes_only_the_memory_of_its_own_tensors(checkpoint):
    folder, settings = checkpoint("qwen3_5_moe"), {"kernel_backend": "reference"}
    own = sum(one.nbytes for name, one in load_file(folder / "model.safetensors").items() if name.startswith("mtp."))
    plain, speculating = Engine(folder, **settings).worker, start(folder, **settings).worker
    assert speculating.weight_bytes == plain.weight_bytes + own
    draft_bytes = 16 * (speculating.info.kv_bytes_per_token - plain.info.kv_bytes_per_token)
    assert sum(pool[0].numel() for pool, _ in speculating.drafter.draft_kv_pools()) == draft_bytes


@pytest.mark.parametrize("recipe", ["block fp8", "modelopt nvfp4, plain head"])
def test_it_loads_from_a_quantized_checkpoint(tmp_path, recipe):
    folder = quantized_checkpoint(tmp_path, recipe, "qwen3_next", mtp="random", num_experts=4)
    engine = start(folder)
    Oracle(folder / "floats").assert_heard(SHORT, *serve_and_listen(engine, SHORT))
    assert any(name.startswith("mtp.") for name in engine.worker.encodings) == (recipe == "block fp8")
    assert engine.serve(WORK) == Engine(folder).serve(WORK)


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "glm4_moe"])
def test_it_loads_from_a_gguf_file_that_holds_it(tmp_path, kind):
    file = tiny_gguf(tmp_path, kind, "Q8_0", mtp="random", shared_expert_intermediate_size=32)
    engine = start(file, kernel_backend="reference", dtype="float32")
    Oracle(tmp_path).assert_heard(SHORT, *serve_and_listen(engine, SHORT))
    assert start(file).serve(WORK) == Engine(file).serve(WORK)
    with pytest.raises(ConfigError, match="NEXTN needs the model's own MTP head, and this checkpoint declares no"):
        start(tiny_gguf(tmp_path / "headless", kind))


def test_dummy_weights_have_one(checkpoint):
    folder = checkpoint("qwen3_next", None)
    replies = start(folder, load_format="dummy").serve(WORK)
    assert replies == Engine(folder, load_format="dummy").serve(WORK) and totals(replies)[0]


def test_it_sleeps_and_is_updated_with_the_model(checkpoint, tmp_path):
    first, second = checkpoint("qwen3_next"), checkpoint("qwen3_next", seed=5)
    engine, parts = start(first, disable_radix_cache=True), frozenset(["weights", "kv_cache"])
    info, spec = engine.worker.info, read_model_spec(first, engine.config)
    maintainer = WorkerMaintainer(engine.config, spec, first, engine.worker, info.pools)
    before = heard_from(engine)
    assert not any(maintainer.maintain(job).refusal for job in (Release(parts), Restore(parts)))
    assert heard_from(engine) == before
    headless, weights = shutil.copytree(second, tmp_path / "headless"), load_file(second / "model.safetensors")
    save_file({name: one for name, one in weights.items() if "mtp." not in name}, headless / "model.safetensors")
    assert "saved without its MTP head" in maintainer.maintain(CheckWeights(str(headless))).refusal
    assert not any(maintainer.maintain(job).refusal for job in (CheckWeights(str(second)), LoadWeights(str(second))))
    assert heard_from(engine) == heard_from(start(second)) != before


@pytest.mark.parametrize(
    ("kind", "options", "settings", "cause"),
    [
        ("llama", {}, {}, "EAGLE needs the model's own MTP head, and none is supported for LlamaForCausalLM"),
        ("qwen3_5", {"mtp_num_hidden_layers": 0}, {}, "declares no layer"),
        ("qwen3_5", {"mtp_use_dedicated_embeddings": True}, {}, "`mtp_use_dedicated_embeddings` is not supported"),
        ("mistral4", {}, {}, "none is supported for Mistral4ForCausalLM"),
        ("qwen3_next", {"shards": 2}, {}, "index.json lists no tensor .* saved without its MTP head"),
        ("qwen3", {}, {"model_impl": "transformers"}, "EAGLE cannot go with --model-impl transformers"),
    ],
)
def test_a_model_without_one_is_refused_before_its_weights_are_needed(tmp_path, kind, options, settings, cause):
    for file in tiny_checkpoint(tmp_path, kind, **options).glob("*.safetensors"):
        file.unlink()
    with pytest.raises(ConfigError, match=cause):
        read_model_spec(tmp_path, Config(speculative_algorithm="EAGLE", **settings))
