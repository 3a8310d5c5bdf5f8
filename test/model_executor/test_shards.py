"""A model split by heads or by layers is the same model. Threads stand for the ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import tiny_checkpoint
from support.passes import Pass
from support.workers import BACKENDS, random_tokens
from transformers import AutoModelForCausalLM

from ledgerserve.architectures.parts import Shard, Split
from ledgerserve.protocol.errors import ConfigError

PROMPTS = [random_tokens(21, seed=1), random_tokens(21, seed=2)]
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "qwen3_next": ("qwen3_next", {}),
    "granite": ("granitemoehybrid", {"tie_word_embeddings": True}),
    "mamba2": ("mamba2", {"use_bias": True}),
    "minimax_m2": ("minimax_m2", {}),
    "gpt_oss": ("gpt_oss", {}),
    "llama4": ("llama4_text", {"use_qk_norm": True, "attention_chunk_size": 8}),
    "nemotron_h": ("nemotron_h", {"moe_latent_size": 24, "mlp_bias": True}),
}
pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    architecture, overrides = MODELS[request.param]
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), architecture, **overrides)


class Meeting:
    def __init__(self, size):
        self._barrier, self._given = threading.Barrier(size, timeout=60), [None] * size

    def share(self, rank, x):
        self._given[rank] = x.clone()
        self._barrier.wait()
        everyone = list(self._given)
        self._barrier.wait()
        return everyone


class ThreadCollectives:
    def __init__(self, shard, whole, group):
        self._shard, self._whole, self._group = shard, whole, group

    def all_reduce(self, x):
        return sum(self._group.share(self._shard.mixer.rank, x))

    def gather(self, x):
        groups = self._whole.share(self._shard.mlp.rank, x)[:: self._shard.mixer.size]
        self._counts = list(map(len, groups))
        return torch.cat(groups)

    def reduce_scatter(self, x):
        rank = self._shard.mlp.rank
        return sum(self._whole.share(rank, x)).split(self._counts)[rank // self._shard.mixer.size]


def prefill_and_decode(run, rows):
    return torch.cat([run([row[:-1] for row in rows]), run([row[-1:] for row in rows], start=20)])


def in_parallel(folder, backend, size, rows_by_group, expert_groups=1, **settings):
    """Gives each rank's result, and the ranks."""
    group_size = size // len(rows_by_group)
    whole, groups = Meeting(size), [Meeting(group_size) for _ in rows_by_group]
    splits = [(Split(rank, size), Split(rank % group_size, group_size)) for rank in range(size)]
    shards = [Shard(mlp=mlp, mixer=mixer, expert_groups=expert_groups) for mlp, mixer in splits]
    ranks = [
        Pass(folder, backend, shard, ThreadCollectives(shard, whole, groups[rank // group_size]), **settings)
        for rank, shard in enumerate(shards)
    ]
    with ThreadPoolExecutor(size) as threads:
        rows = [rows_by_group[rank // group_size] for rank in range(size)]
        return list(threads.map(prefill_and_decode, ranks, rows)), ranks


def assert_same_bits_under_any_load(folder, size, **settings):
    """A prompt beside another and then a token, against the same alone and in other chunks."""
    together, ranks = in_parallel(folder, "cpu", size, [PROMPTS], **settings)

    def alone(run):
        return torch.cat([run([PROMPTS[1][start:end]], start) for start, end in ((0, 1), (1, 8), (8, 21))])

    with ThreadPoolExecutor(size) as threads:
        for result in threads.map(alone, ranks):
            assert torch.equal(result, together[0][[*range(20, 40), 41]])


@pytest.mark.parametrize(("size", "load_format"), [(2, "auto"), (4, "auto"), (2, "dummy")])
def test_tensor_parallel(folder, backend, size, load_format):
    whole = Pass(folder, backend, load_format=load_format)
    results, ranks = in_parallel(folder, backend, size, [PROMPTS], load_format=load_format)
    torch.testing.assert_close(results[0], prefill_and_decode(whole, PROMPTS), atol=1e-3, rtol=0)
    assert all(torch.equal(result, results[0]) for result in results)
    assert all(rank.bytes_read < 0.75 * whole.bytes_read for rank in ranks)  # Embedding and head stay whole.
    assert ranks[0].backend.kv_bytes_per_token == whole.backend.kv_bytes_per_token // 2  # Of two heads, one.


@pytest.mark.parametrize(
    ("size", "rows_by_group"), [(4, [PROMPTS, PROMPTS[1:]]), (2, [[], PROMPTS])], ids=["busy", "idle"]
)
def test_dp_attention(folder, backend, size, rows_by_group):
    results, _ = in_parallel(folder, backend, size, rows_by_group)
    whole = Pass(folder, backend)
    for result, rows in zip(results[:: size // 2], rows_by_group, strict=True):
        torch.testing.assert_close(result, prefill_and_decode(whole, rows), atol=1e-3, rtol=0)


def test_a_stage_for_each_layer_gives_the_same_bits(folder, backend):
    whole = Pass(folder, backend)
    stages = [Pass(folder, backend, Shard(first_layer=i, end_layer=i + 1)) for i in range(len(whole.spec.layers))]

    def through_all(rows, start=0):
        fed = None
        for stage in stages:
            fed = stage(rows, start, fed=fed)
        return fed

    assert torch.equal(prefill_and_decode(through_all, PROMPTS), prefill_and_decode(whole, PROMPTS))
    assert whole.source.layer_bytes(whole.backend) == [stage.source.weight_bytes(stage.backend) for stage in stages]
    assert sum(stage.backend.kv_bytes_per_token for stage in stages) == whole.backend.kv_bytes_per_token


def test_hidden_state_hooks_see_what_goes_into_a_layer(folder, backend):
    seen = []
    hooked = Pass(folder, backend, hooks=dict.fromkeys((0, 1), lambda rows: seen.append(rows.clone())))
    seen.clear()  # A back end may try a pass when it compiles it.
    assert torch.equal(hooked(PROMPTS), Pass(folder, backend)(PROMPTS))
    network, expected = AutoModelForCausalLM.from_pretrained(folder), []
    for layer in getattr(network, "model", network.base_model).layers[:2]:
        layer.register_forward_pre_hook(lambda module, given: expected.append(given[0].flatten(0, 1).detach()))
    network(torch.tensor(PROMPTS))
    torch.testing.assert_close(seen, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "keys", "size", "named"),
    [
        ("llama", {}, 8, r"attention heads \(4\)"),
        ("llama", {"num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 8}, 2, r"KV heads \(3\)"),
        ("llama", {"intermediate_size": 101}, 2, r"intermediate size \(101\)"),
        ("qwen3_moe", {"moe_intermediate_size": 30}, 4, r"experts' intermediate size \(30\)"),
        ("mamba2", {}, 3, r"recurrent heads \(8\)"),
    ],
)
def test_a_size_that_does_not_divide_is_named(tmp_path, backend, architecture, keys, size, named):
    with pytest.raises(ConfigError, match=f"{named} cannot be split evenly among {size} ranks.*--tp-size"):
        Pass(tiny_checkpoint(tmp_path, architecture, **keys), backend, Shard(mlp=Split(0, size), mixer=Split(0, size)))
