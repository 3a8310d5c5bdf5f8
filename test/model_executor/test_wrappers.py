"""The text of models that also see images, under the names and in the layouts that they are published in."""

import json

import pytest
import torch
from model_executor.test_quantized import rewrite
from model_executor.test_shards import PROMPTS
from safetensors.torch import load_file
from support.accuracy import assert_matches_transformers
from support.checkpoints import NESTED, TINY, tiny_checkpoint
from support.passes import Pass

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.model_source import open_model


@pytest.mark.parametrize("model_type", NESTED)
def test_the_towers_are_neither_read_nor_counted_as_unused(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path, model_type)
    source = open_model(Config(), read_model_spec(folder, Config()), folder)
    assert not source.warnings and len(source.shapes) < len(load_file(folder / "model.safetensors"))


def test_mistral_3_around_ministral_3(tmp_path):
    assert_matches_transformers(tiny_checkpoint(tmp_path, "mistral3", text_type="ministral3", **TINY["ministral3"]))


def test_qwen2_vl_was_published_without_a_text_config(tmp_path):
    path = tiny_checkpoint(tmp_path, "qwen2_vl") / "config.json"
    nested, config = read_model_spec(tmp_path, Config()), json.loads(path.read_text())
    path.write_text(json.dumps(config.pop("text_config") | config))
    assert read_model_spec(tmp_path, Config()) == nested


@pytest.mark.parametrize("size", [32, 64], ids=["gate and up are square", "down is square"])
def test_qwen3_vl_has_its_experts_either_way_round(tmp_path, size):
    folder = tiny_checkpoint(tmp_path, "qwen3_vl_moe", moe_intermediate_size=size)
    expected, stored = Pass(folder, "reference")(PROMPTS), load_file(folder / "model.safetensors", backend="pread")
    rewrite(folder, {name: one.mT.contiguous() for name, one in stored.items() if ".experts." in name})
    torch.testing.assert_close(Pass(folder, "reference")(PROMPTS), expected, atol=1e-4, rtol=0)
