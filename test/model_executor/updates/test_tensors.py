"""Tensors that are written over a worker's weights give the very bytes of a worker that loaded them from files."""

import math
import random
import shutil

import pytest
import torch
from safetensors.torch import save, save_file
from support.checkpoints import tiny_checkpoint, transformers_class
from support.trainer import buckets, tensors_of
from support.workers import Job, make_worker, random_tokens, run_job

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.controller.weights.sources import read_safetensors
from ledgerserve.model_executor.maintainer import WorkerMaintainer
from ledgerserve.protocol import maintenance
from ledgerserve.protocol.maintenance import PARTS, CommitWeights, Release, Restore
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.updates import CheckTensors

JOB = Job(random_tokens(40), 5, Sampling(logprobs=True))
EMBEDDING, HEAD, QUERIES = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.q_proj.weight"
WAKE = Restore(PARTS, may_lose=True)


class Rank:
    def __init__(self, folder, **settings):
        config = Config(**{"max_total_tokens": 256, "cpu_threads": 1} | settings)
        self.worker = make_worker(folder, config)
        spec, pools = read_model_spec(folder, config), self.worker.info.pools
        self.maintain = WorkerMaintainer(config, spec, folder, self.worker, pools).maintain

    def do(self, *jobs):
        for job in jobs:
            outcome = self.maintain(job)
            assert outcome.refusal is None
        return outcome.tally

    def try_to_write(self, tensors):
        job = read_safetensors(save({name: tensor.clone().contiguous() for name, tensor in tensors.items()}))
        checked = self.maintain(CheckTensors(job.tensors, None))
        return checked if checked.refusal else self.maintain(job)

    def write(self, tensors):
        outcome = self.try_to_write(tensors)
        assert outcome.refusal is None
        return outcome.tally

    @property
    def weights(self):
        return [block.numpy().tobytes() for block in self.worker.backend.weight_blocks()]


@pytest.fixture
def pair(tmp_path):
    return lambda family="llama", **config: [
        tiny_checkpoint(tmp_path / str(n), family, seed=n, **config) for n in (0, 1)
    ]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"dtype": "bfloat16"}),
        ("qwen2", {"kernel_backend": "reference"}),
        ("phi3", {"quantization": "int8"}),
        ("qwen3_moe", {"quantization": "fp8"}),
        ("qwen3_5_moe", {"quantization": "int8"}),
        ("gpt_oss", {"quantization": "fp8"}),
        ("deepseek_v3", {}),
        ("nemotron_h", {}),
    ],
    ids=str,
)
def test_tensors_in_any_order_give_the_weights_of_a_new_worker(pair, family, settings):
    old, new = pair(family)
    rank, fresh, tensors = Rank(old, **settings), Rank(new, **settings), list(tensors_of(new).items())
    before = run_job(rank.worker, JOB)
    random.Random(0).shuffle(tensors)
    tallies = [rank.write(bucket) for bucket in buckets(dict(tensors), 3)]
    assert not tallies[0].whole and tallies[-1].whole
    assert rank.weights == fresh.weights
    assert run_job(rank.worker, JOB) == run_job(fresh.worker, JOB) != before


@pytest.mark.parametrize(
    "settings",
    [{}, {"dtype": "float16"}, {"quantization": "int8"}, {"quantization": "fp8"}, {"kernel_backend": "reference"}],
    ids=str,
)
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_tensors_that_do_not_come_keep_their_values_beside_those_packed_with_them(pair, family, settings):
    old, new = pair(family)
    rank, tensors = Rank(old, **settings), tensors_of(new)
    rank.write(tensors)
    rank.do(CommitWeights())
    some = dict(random.Random(0).sample(list(tensors_of(old).items()), len(tensors) // 3))
    assert not rank.write(some).whole
    rank.do(CommitWeights())
    save_file(tensors | some, new / "model.safetensors")
    assert rank.weights == Rank(new, **settings).weights


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "llama4_text"])
def test_experts_may_come_fused_as_transformers_holds_them(pair, family):
    old, new = pair(family)
    state, rank = transformers_class(family).from_pretrained(new).state_dict(), Rank(old)
    assert any(name.endswith("experts.gate_up_proj") for name in state)
    assert rank.write(state).whole and rank.weights == Rank(new).weights


def test_experts_may_come_one_by_one_to_a_model_that_read_them_fused(pair):
    old, new = pair("qwen3_moe")
    rank = Rank(old, load_format="dummy")
    assert rank.write(tensors_of(new)).whole and rank.weights == Rank(new).weights


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD], [HEAD, EMBEDDING]], ids=str)
def test_a_tied_matrix_may_come_under_either_name_or_both(pair, names):
    old, new = pair(tie_word_embeddings=True)
    rank, tensors = Rank(old), tensors_of(new)
    table = tensors.pop(EMBEDDING)
    assert rank.write(tensors | {names[0]: table}).whole
    rank.do(CommitWeights())
    assert not rank.write(dict.fromkeys(names[1:], table)).begun  # The second name opens no new update.
    assert rank.weights == Rank(new).weights
    assert "ties them" in rank.try_to_write({EMBEDDING: table + 1, HEAD: table + 2}).refusal


def test_a_bucket_with_a_bad_tensor_changes_nothing(pair):
    old, new = pair()
    rank, tensors = Rank(old), tensors_of(new)
    before, queries = rank.weights, tensors[QUERIES]
    for bad, reason in (
        ({"model.layers.9.mlp.up_proj.weight": queries}, "has no tensor"),
        ({QUERIES: queries[1:]}, "has the shape"),
        ({QUERIES: queries.int()}, "comes as int32"),
        ({QUERIES: queries * math.inf}, "not finite"),
    ):
        outcome = rank.try_to_write(tensors | bad)
        assert reason in outcome.refusal and not outcome.tally.begun and rank.weights == before
    assert not rank.write({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}).begun
    assert "only by /update_weights_from_disk" in Rank(old, model_impl="transformers").try_to_write(tensors).refusal


def test_a_wake_loses_what_came_as_tensors_and_reads_the_rest(pair):
    old, new = pair()
    rank, some = Rank(old), {QUERIES: tensors_of(new)[QUERIES]}
    rank.write(some)
    rank.do(CommitWeights())
    expected = rank.weights
    assert rank.do(Release(PARTS), WAKE).lost == QUERIES
    assert rank.write(some).lost is None
    rank.do(CommitWeights())
    assert rank.weights == expected


def test_a_wake_without_files_loses_every_tensor(pair):
    old, new = pair()
    rank, (*first, last) = Rank(old), buckets(tensors_of(new), 1)
    shutil.rmtree(old)
    assert rank.do(Release(PARTS), WAKE).lost
    assert all(rank.write(bucket).lost for bucket in first) and rank.write(last).lost is None
    assert rank.weights == Rank(new).weights


@pytest.mark.parametrize("when", ["before a sleep that keeps them", "before a sleep, with the flag", "in its sleep"])
def test_it_wakes_with_the_tensors_that_came(pair, when):
    old, new = pair()
    rank = Rank(old, enable_weights_cpu_backup="flag" in when)
    sleep = Release(PARTS, keep="keeps" in when)
    if when == "in its sleep":
        rank.do(sleep)
    rank.write(tensors_of(new))
    rank.do(CommitWeights())
    assert rank.maintain(sleep).resident_bytes == 0
    assert rank.do(WAKE).lost is None and rank.weights == Rank(new).weights


def test_going_back_from_a_folder_never_goes_back_behind_the_tensors(pair):
    old, new = pair()
    rank = Rank(old)
    rank.write(tensors_of(new))
    jobs = CommitWeights(), maintenance.CheckWeights(str(new)), maintenance.LoadWeights(str(new))
    assert rank.do(*jobs).lost is None and rank.do(maintenance.RevertWeights()).lost


def test_another_replica_takes_the_weights_and_knows_that_they_came_as_tensors(pair, tmp_path):
    old, new = pair()
    rank, other = Rank(old), Rank(old)
    rank.write(tensors_of(new))
    assert "not whole" in rank.maintain(maintenance.ExportWeights(str(tmp_path))).refusal
    assert other.maintain(maintenance.ImportWeights(str(tmp_path))).tally.lost
    rank.do(CommitWeights(), maintenance.ExportWeights(str(tmp_path)))
    assert other.do(maintenance.ImportWeights(str(tmp_path))).lost is None
    assert run_job(other.worker, JOB) == run_job(rank.worker, JOB)
    assert other.do(Release(PARTS), WAKE).lost
