"""What is read from PEFT's folders, and what is refused. test/model_executor/lora has the results."""

import dataclasses
import re
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig
from support.adapters import EVERYTHING, edited, random_adapter
from support.checkpoints import tiny_checkpoint

from ledgerserve.architectures.lora import options
from ledgerserve.architectures.lora.adapter import unpack_factors
from ledgerserve.architectures.lora.modules import chosen_targets
from ledgerserve.architectures.lora.reader import WEIGHTS, read_adapter
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

LAYER = "base_model.model.model.layers.1"
Q_A, Q_B = (f"{LAYER}.self_attn.q_proj.lora_{factor}.weight" for factor in "AB")
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"
REFUSED_OPTIONS = {
    "peft_type": "ADALORA",
    "task_type": "SEQ_CLS",
    "use_dora": True,
    "use_qalora": True,
    "use_bdlora": {"nblocks": 2},
    "lora_bias": True,
    "modules_to_save": ["lm_head"],
    "trainable_token_indices": [3],
    "layer_replication": [[0, 2], [1, 2]],
    "target_parameters": ["mlp.experts.down_proj"],
    "alora_invocation_tokens": [5, 6],
    "arrow_config": {"top_k": 2},
    "kasa_config": {"beta": 0.1},
    "monteclora_config": {"num_samples": 8},
    "init_lora_weights": "pissa_niter_4",
    "use_a_later_variant": True,
    "r": 0,
    "lora_alpha": "high",
    "rank_pattern": {"q_proj": 2},
    "target_modules": ["q_proj"],
    "exclude_modules": ".*down_proj",
    "layers_to_transform": 1,
}


def pair(module, b=1.0):
    return {f"{module}.lora_A.weight": torch.ones(4, 64), f"{module}.lora_B.weight": torch.full((6, 4), b)}


REFUSED_TENSORS = {
    "q_proj.lora_magnitude_vector": {f"{LAYER}.self_attn.q_proj.lora_magnitude_vector": torch.ones(64)},
    "q_proj.base_layer.bias": {f"{LAYER}.self_attn.q_proj.base_layer.bias": torch.ones(64)},
    "model.norm.weight": {"base_model.model.model.norm.weight": torch.ones(64)},
    "lacks its other factor": {Q_B: None},
    r"shape \[4, 32\], and the model calls for \[4, 64\]": {Q_A: torch.ones(4, 32)},
    r"shape \[\]": {Q_A: torch.ones(())},
    "not finite": {Q_B: torch.full((64, 4), torch.nan)},
    "would overflow": {Q_B: torch.full((64, 4), 1e38)},
    "stored as I8": {Q_B: torch.ones(64, 4, dtype=torch.int8)},
    "with its 2, lacks": pair("base_model.model.model.layers.2.self_attn.q_proj"),
    "mlp.gate.lora_A.* takes no adapter": pair(f"{LAYER}.mlp.gate"),
    "visual.* takes no adapter": pair("base_model.model.model.visual.qkv"),
    "Added tokens": {TABLE: torch.ones(327, 64)},
    "differs from the model's own": {TABLE: torch.ones(325, 64)},
}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny_model):
    return random_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, target_modules=EVERYTHING)


@pytest.fixture(scope="module")
def spec(tiny_model):
    return read_model_spec(tiny_model, Config())


@pytest.fixture
def read(tiny_model, spec):
    return lambda folder: read_adapter(folder, spec, tiny_model)


def test_description(adapter, read, spec, tiny_model):
    found = read(adapter)
    assert (found.rank, found.warnings, options.base_model(adapter)) == (4, (), str(tiny_model))
    assert found.targets == chosen_targets(spec, ["all"]) == chosen_targets(spec, EVERYTHING)
    found.check_fits(4, found.targets)
    with pytest.raises(ConfigError, match="rank 4, and --max-lora-rank is 3"):
        found.check_fits(3, found.targets)
    with pytest.raises(ConfigError, match="changes down_proj, embed_tokens, lm_head, o_proj, which --lora-target"):
        found.check_fits(4, chosen_targets(spec, ["v_proj", "gate_up_proj"]))
    with pytest.raises(ConfigError, match=r"--lora-target-modules query .* qkv_proj"):
        chosen_targets(spec, ["query"])


def test_every_option_of_peft_is_accounted_for():
    names = {field.name for field in dataclasses.fields(LoraConfig)}
    assert names <= {*options.Options.__struct_fields__, *options._INERT, *REFUSED_OPTIONS}


@pytest.mark.parametrize("name", REFUSED_OPTIONS)
def test_refused_option(tmp_path, adapter, read, name):
    with pytest.raises(ConfigError, match=rf"[`.]{name}`"):
        read(edited(adapter, tmp_path / "copy", **{name: REFUSED_OPTIONS[name]}))


@pytest.mark.parametrize("cause", REFUSED_TENSORS)
def test_refused_tensor(tmp_path, adapter, read, cause):
    def change(tensors):
        return {key: one for key, one in (tensors | REFUSED_TENSORS[cause]).items() if one is not None}

    with pytest.raises(ConfigError, match=cause):
        read(edited(adapter, tmp_path / "copy", change))


def test_the_digest_follows_what_changes_results(tmp_path, adapter, read):
    idle_tower = pair("base_model.model.model.visual.qkv", b=0.0)
    inert = {"lora_dropout": 0.1, "init_lora_weights": "gaussian", "use_a_later_variant": False, "bias": "all"}
    same = edited(adapter, tmp_path / "same", lambda tensors: tensors | idle_tower, **inert)
    (same / options.CONFIG).write_bytes(b"\xef\xbb\xbf" + (same / options.CONFIG).read_bytes())
    others = [
        edited(adapter, tmp_path / "alpha", lora_alpha=9),
        edited(adapter, tmp_path / "stabilized", use_rslora=True),
        edited(adapter, tmp_path / "pattern", alpha_pattern={"0.mlp.up_proj": 3}),
        edited(adapter, tmp_path / "tensor", lambda tensors: tensors | {Q_B: tensors[Q_B].flip(0)}),
    ]
    assert read(same).digest == read(adapter).digest
    assert len({read(one).digest for one in (adapter, *others)}) == 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_types_are_read_exactly(tmp_path, adapter, read, dtype):
    stored = {}
    folder = edited(adapter, tmp_path / "copy", lambda own: stored.update({k: own[k].to(dtype) for k in own}) or stored)
    found = read(folder)
    ours = unpack_factors(found.data, found.digest)["model.layers.1.self_attn.q_proj"]
    a, b = (np.frombuffer(one, np.float32) for one in (ours.a, ours.b))
    assert np.array_equal(np.outer(a, b) * ours.scale, np.outer(stored[Q_A].float(), stored[Q_B].float()) * 2)


def test_a_table_without_files_to_compare_with(tmp_path, adapter, spec):
    for model_folder in (None, tmp_path / "deleted"):
        assert "taken to be a copy" in read_adapter(adapter, spec, model_folder).warnings[0]


def test_broken_folders(tmp_path, adapter, read):
    folder = shutil.copytree(adapter, tmp_path / "copy")
    weights = folder / WEIGHTS
    damages = {
        "cut short": lambda: weights.write_bytes(weights.read_bytes()[:-9]),
        "is a pickle": lambda: weights.rename(folder / "adapter_model.bin"),
        "not valid JSON": lambda: (folder / options.CONFIG).write_text("{"),
        f"There is no {re.escape(str(folder))}": lambda: shutil.rmtree(folder),
    }
    for cause, damage in damages.items():
        damage()
        with pytest.raises(ConfigError, match=cause):
            read(folder)
    with pytest.raises(ConfigError, match="pattern that cannot be used"):
        read(edited(adapter, tmp_path / "pattern", alpha_pattern={"(": 1}))
    with pytest.raises(ConfigError, match="has no LoRA tensors"):
        read(edited(adapter, tmp_path / "empty", lambda tensors: {}))


def test_the_fallback_takes_no_adapters(tmp_path, adapter):
    spec = read_model_spec(tiny_checkpoint(tmp_path), Config(model_impl="transformers"))
    with pytest.raises(ConfigError, match="--enable-lora cannot go with --model-impl transformers"):
        read_adapter(adapter, spec)
