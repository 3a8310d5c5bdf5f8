"""The roots of release 0.1.0, as its own code gave them for these models. They can never change."""

import pytest
from msgspec.structs import replace
from support.checkpoints import FIRST_FAMILIES, tiny_checkpoint
from support.speculation import tiny_head
from support.workers import make_worker

from ledgerserve.architectures.parts import Shard, Split
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.identity import KvIdentity
from ledgerserve.kv_transfer.migration import Install
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.copies.layout import kv_layout

INSTALL = Install("0123456789abcdef", "2.13.0+cpu", "5.27.0")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}

# By name: the architecture, its changes to config.json, and the settings.
MODELS = {name: (name, {}, {}) for name in FIRST_FAMILIES} | {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
    "llama3 rope": ("llama", {"rope_scaling": LLAMA3}, {}),
    "yarn override": ("qwen2", {}, {"json_model_override_args": {"rope_scaling": YARN}}),
    "window": ("mistral", {"sliding_window": 24}, {}),
    "some windows": ("qwen3", SLIDING, {}),
    "no experts in use": ("qwen3_moe", {"mlp_only_layers": [0, 1]}, {}),
    "granite without experts": ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}, {}),
    "granite without attention": ("granitemoehybrid", {"layer_types": ["mamba"] * 3, "attention_bias": True}, {}),
    "hybrid without recurrence": ("qwen3_5_text", {"layer_types": ["full_attention"] * 3}, {}),
    "fallback": ("llama", {}, {"model_impl": "transformers", "json_model_override_args": {"rms_norm_eps": 1e-4}}),
}
MODELS |= {"int8": ("llama", {}, {"quantization": "int8"}), "reference": ("llama", {}, {"kernel_backend": "reference"})}
SHARDS = {
    "tp": ("qwen3_5_text", Shard(mlp=Split(1, 2), mixer=Split(1, 2))),
    "dp attention": ("qwen3_moe", Shard(mlp=Split(3, 4), mixer=Split(1, 2))),
    "pp": ("granitemoehybrid", Shard(first_layer=1, end_layer=3)),
}
ROOTS = {
    "llama": "b0b1412e17e85d99",
    "mistral": "e4fd6e8c468569ef",
    "qwen2": "89a85667403611a7",
    "qwen3": "bdb6bd06bff6cb3d",
    "qwen3_moe": "e4db92a07387f20b",
    "qwen3_5": "2b7f4fa42bd45aa3",
    "qwen3_5_moe": "13eedd23c23a59af",
    "qwen3_5_text": "a16667a81b0c268e",
    "qwen3_5_moe_text": "598ef81993740668",
    "qwen3_next": "f4fef851f87e7fac",
    "granitemoehybrid": "4ac583b7872a0917",
    "mamba2": "f61e6e871659b29f",
    "biases": "e941245eb41cf89b",
    "llama3 rope": "3b302ada8a3e857e",
    "yarn override": "d706becc7d7ffd5a",
    "window": "3d3dbb33fe3ecf63",
    "some windows": "6d522ecc5c110648",
    "no experts in use": "f407427daf137544",
    "granite without experts": "e69d2f849c27e82b",
    "granite without attention": "08828493f5532c41",
    "hybrid without recurrence": "f94c88dec1762e3d",
    "fallback": "a6adfcdac1526375",
    "int8": "87a9fac0a177fb5d",
    "reference": "95574f0b7d6ac705",
    "cuda": "cb98d19b749a3b9d",
    "draft": "4304ec3d95ad9fb7",
    "head": "0220faad5865b17f",
    "tp": "c3307a67b87accfb",
    "dp attention": "095725325e20a494",
    "pp": "238603389a6fd533",
}


def identity_of(folder, settings, shard=None, **info):
    config = Config(load_format="dummy", cpu_threads=1, memory_budget=2**26, **settings)
    spec, worker = read_model_spec(folder, config), make_worker(folder, config)
    backend = worker.backend
    if shard:
        spec = replace(spec, shard=shard)
        backend, _ = choose_backend(config, spec)
        backend.allocate_kv(1)
        if spec.state:
            backend.allocate_states(1)
    share = kv_layout(spec, backend, worker.beside_kv())
    info = replace(worker.info, **{"processor": "avx2"} | info)
    identity = KvIdentity(config, spec, info, share, folder, worker.draft_folder)
    identity.take_probe(dict)
    return identity


def old_roots(*arguments, **info):
    return identity_of(*arguments, **info).roots([INSTALL])[1:]


def old_root(*arguments, **info):
    (root,) = old_roots(*arguments, **info)
    return root.hex()[:16]


@pytest.mark.parametrize("name", MODELS)
def test_models(tmp_path, name):
    architecture, changes, settings = MODELS[name]
    assert old_root(tiny_checkpoint(tmp_path, architecture, **changes), settings) == ROOTS[name]


@pytest.mark.parametrize("name", SHARDS)
def test_shards(checkpoint, name):
    architecture, shard = SHARDS[name]
    assert old_root(checkpoint(architecture), {}, shard) == ROOTS[name]


def test_another_ep_size_is_other_bits_and_has_no_old_root(checkpoint):
    shards = (Shard(mlp=Split(0, 2), mixer=Split(0, 2), expert_groups=groups) for groups in (1, 2))
    plain, split = (identity_of(checkpoint("qwen3_moe"), {}, shard) for shard in shards)
    (root,) = split.roots([INSTALL])
    assert root not in plain.roots([INSTALL]) and split.numerics != plain.numerics
    assert split.for_peer == plain.for_peer


def test_drafts(checkpoint, tmp_path):
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(checkpoint("qwen2"))}
    assert old_root(checkpoint(), draft) == ROOTS["draft"]
    head = tiny_head(tmp_path, layer_ids=[-1, 0, 1])
    draft = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": str(head)}
    assert old_root(checkpoint(num_hidden_layers=4), draft) == ROOTS["head"]


def test_a_gpu(checkpoint):
    gpu = {"kernel_backend": "cuda", "processor": "NVIDIA H100", "attention_backend": "triton"}
    assert old_root(checkpoint(), {}, **gpu) == ROOTS["cuda"]
