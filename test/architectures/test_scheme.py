"""What the config files say about quantization. No folder here has weights."""

import json
from typing import get_args

import pytest
from support.quantized import RECIPES

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import check_model
from ledgerserve.config.settings import Config, Quantization
from ledgerserve.protocol.errors import ConfigError

LLAMA = {"model_type": "llama", "vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 2}
AWQ, GPTQ, W4A16 = (RECIPES[name].settings for name in ("awq", "gptq", "w4a16"))


def read(folder, settings, file="config.json", key="quantization_config", **keys):
    (folder / file).write_text("\ufeff" + json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(LLAMA | keys | ({key: settings} if file == "config.json" else {})))
    return read_model_spec(folder, Config())


def compressed(**weights):
    return W4A16 | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "where", "message"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "config.json says .* with bitsandbytes, which we cannot read"),
        ({"load_in_8bit": False, "load_in_4bit": True}, {}, "with bitsandbytes"),
        ({"quant_method": "hqq"}, {"file": "quantize_config.json"}, "quantize_config.json says .* with hqq"),
        ({"bits": 4, "group_size": 64}, {"key": "quantization", "quantization_config": GPTQ}, "with mlx"),
        ({"bits": 4}, {}, "an unnamed method"),
        ("int4", {}, "`quantization_config` cannot be used"),
        (AWQ | {"version": "GEMV"}, {}, "awq and `version` GEMV"),
        (AWQ | {"bits": 8}, {}, "awq and 8-bit"),
        (AWQ | {"backend": "llm-awq"}, {}, "llm-awq"),
        (GPTQ | {"bits": 2}, {}, "gptq and 2-bit"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 2}}}, {}, "gptq and 2-bit"),
        (GPTQ | {"dynamic": {"-:(": {}}}, {}, "gptq settings .* cannot be used"),
        (GPTQ | {"checkpoint_format": "marlin"}, {}, "marlin"),
        (GPTQ | {"rotation": "hadamard"}, {}, "hadamard"),
        (GPTQ | {"group_size": "wide"}, {}, "group_size"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparsity sparse-24-bitmask"),
        (W4A16 | {"transform_config": {"config_groups": {"u": {}}}}, {}, "transform_config"),
        (compressed(num_bits=4) | {"format": "marlin-24"}, {}, "marlin-24"),
        (compressed(num_bits=6, type="float", group_size=32), {}, "6-bit floats"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, {}, "e5m2"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, {}, "weight_scale_semantics"),
        ({"quantization": {"quant_algo": "W4A16_AWQ"}}, {"file": "hf_quant_config.json"}, "modelopt and .* W4A16_AWQ"),
    ],
)
def test_a_scheme_that_we_lack_is_named(tmp_path, settings, where, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, settings, **where)


@pytest.mark.parametrize(
    ("recipe", "described", "values"),
    [
        ("awq", "awq (int4, groups of 32, zero points)", "awq awq_marlin moe_wna16"),
        ("gptq act-order", "gptq (int4, groups of 32, act-order)", "gptq gptq_marlin moe_wna16"),
        ("w8a8", "compressed-tensors (int8)", "compressed-tensors int8 w8a8_int8"),
        ("mxfp4", "compressed-tensors (mxfp4, groups of 32)", "compressed-tensors mxfp4"),
        ("block fp8", "fp8 (fp8, blocks of 24 x 48)", "fp8 w8a8_fp8"),
        ("modelopt fp8", "modelopt (fp8)", "modelopt modelopt_fp8 fp8 w8a8_fp8"),
        ("modelopt nvfp4", "modelopt (nvfp4, groups of 16)", "modelopt modelopt_fp4 petit_nvfp4"),
        (None, "unquantized", "int8 fp8 unquant"),
    ],
)
def test_the_flag_must_name_what_the_files_hold(tmp_path, recipe, described, values):
    spec = read(tmp_path, RECIPES[recipe].settings, RECIPES[recipe].file) if recipe else read(tmp_path, None)
    for value in get_args(Quantization):
        if value in values.split():
            check_model(Config(quantization=value), spec)
            continue
        with pytest.raises(ConfigError, match=f"--quantization {value} does not name") as refusal:
            check_model(Config(quantization=value), spec)
        assert described in str(refusal.value)


def test_modelopt_names_each_module_of_a_mixed_checkpoint(tmp_path):
    layers = {"model.layers.1.mlp": {"quant_algo": "NVFP4"}, "model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"}}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    scheme = read(tmp_path, settings, "hf_quant_config.json").scheme
    names = "model.layers.1.mlp.up_proj", "model.layers.1.self_attn.q_proj", "model.layers.11.mlp.up_proj"
    assert [str(scheme.storage_of(name)) for name in names] == ["nvfp4, groups of 16", "fp8", "None"]
    assert "modelopt_mixed" in scheme.flag_values()


def test_older_and_nested_places_for_the_settings(tmp_path):
    expected = read(tmp_path, W4A16).scheme
    unnamed = {key: value for key, value in W4A16.items() if key != "quant_method"}
    assert read(tmp_path, unnamed, key="compression_config").scheme == expected
    assert read(tmp_path, {"quantization_config": W4A16}, key="text_config").scheme == expected
