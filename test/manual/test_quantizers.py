"""Each format's own tool quantizes a tiny model on the CPU, and we must read the weights that it means.

The tools hold transformers back, so they need an environment of their own:

    pip install torch==2.13.0 llmcompressor==0.15.0 nvidia-modelopt==0.49.0 gptqmodel==7.4.0 zstandard -e ".[dev]"
    pip install --no-deps autoawq==0.2.9
"""

import copy
import json
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import tiny_checkpoint
from support.workers import random_tokens
from transformers import AutoModelForCausalLM

from ledgerserve.architectures.files import renamed
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.model_source import ModelSource
from ledgerserve.model_executor.weights.quantized_checkpoint import QuantizedCheckpoint

SIZES = {"hidden_size": 256, "intermediate_size": 384, "torch_dtype": "bfloat16", "pad_token_id": 0, "mamba_d_head": 64}
SAMPLES = [random_tokens(64, seed) for seed in range(8)]


def source(folder, architecture="llama"):
    return tiny_checkpoint(folder / "source", architecture, **SIZES)


def assert_we_read(folder, expected):
    """`expected` is by module. The tools round their products to 16 bits."""
    spec = read_model_spec(folder, Config())
    names = {module: renamed(f"{module}.weight", spec.tensor_names) for module in expected}
    assert ModelSource(Config(), spec, folder).encodings.keys() == set(names.values()) and len(names) > 10
    weights = QuantizedCheckpoint(folder, spec.tensor_names, spec.scheme, spec.stacking)
    for module, values in expected.items():
        ours = weights.read(names[module], values.shape, lazily=False).dequantize()
        torch.testing.assert_close(
            ours, values.float(), rtol=2**-7, atol=1e-6, msg=lambda text, m=module: f"{m}: {text}"
        )


@pytest.mark.parametrize(
    "recipe",
    [
        *("FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
        *("NVFP4_DEFAULT_CFG", "W4A16_NVFP4_CFG"),
    ],
)
def test_modelopt(tmp_path, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source(tmp_path))
    mtq.quantize(model, copy.deepcopy(getattr(mtq, recipe)), lambda model: model(torch.tensor(SAMPLES)))
    shapes = {name: linear.weight.shape for name, linear in model.named_modules() if name.endswith("_proj")}
    export_hf_checkpoint(model, export_dir=tmp_path)
    expected = {}
    for name, shape in shapes.items():
        linear = model.get_submodule(name)
        codes, scale = linear.weight.data, linear.weight_scale
        if "NVFP4" in recipe:
            expected[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=linear.weight_scale_2, block_sizes={-1: 16}
            )
        elif scale.ndim == 4:
            expected[name] = (codes.float().view(len(scale), 128, -1, 128) * scale).view(shape)
        else:
            expected[name] = codes.float() * scale.view(-1, 1)
    assert_we_read(tmp_path, expected)


@pytest.mark.parametrize(
    ("architecture", "presets"),
    [
        *(("llama", {name: "Linear"}) for name in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8_DYNAMIC")),
        *(("llama", {name: "Linear"}) for name in ("FP8_BLOCK", "NVFP4A16", "MXFP4A16", "MXFP8")),
        (
            "llama",
            {"FP8_DYNAMIC": "re:.*self_attn.*proj", "NVFP4A16": "re:.*(gate|up)_proj", "W4A16": "re:.*down_proj"},
        ),
        ("qwen3_next", {"FP8_DYNAMIC": "Linear"}),
        ("granitemoehybrid", {"FP8_DYNAMIC": "Linear"}),
    ],
    ids=str,
)
def test_llm_compressor(tmp_path, architecture, presets):
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {name: preset_name_to_scheme(name, [target]) for name, target in presets.items()}
    recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head", "re:.*gate$", "re:.*router"])
    model = oneshot(model=AutoModelForCausalLM.from_pretrained(source(tmp_path, architecture)), recipe=recipe)
    expected = {
        name: forward_quantize(linear, linear.weight.data, "weight", linear.quantization_scheme.weights)
        for name, linear in model.named_modules()
        if hasattr(linear, "weight_scale")
    }
    model.save_pretrained(tmp_path, save_compressed=True)
    assert_we_read(tmp_path, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sym": False},
        {"sym": False, "format": "gptq_v2"},
        {"bits": 3, "sym": False},
        {"bits": 8, "desc_act": True, "act_group_aware": False},
        {"group_size": -1, "act_group_aware": False},
        {"dynamic": {r"+:.*\.0\..*v_proj": {"bits": 8, "group_size": 32}, r"-:.*\.1\..*down_proj": {}}},
    ],
    ids=str,
)
def test_gptqmodel(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")
    monkeypatch.setenv("GPTQMODEL_DISABLE_PACK_EXT", "1")
    monkeypatch.chdir(tmp_path)  # It writes logs.
    with monkeypatch.context() as patch:  # Its vision models import torchvision, which has no build for this torch.
        for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional"):
            patch.setitem(sys.modules, name, mock.MagicMock(__spec__=None))
        from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source(tmp_path)), config, dtype=torch.float16)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in SAMPLES])
    model.save(str(tmp_path / "saved"))
    modules = GPTQModel.load(str(tmp_path / "saved"), device="cpu", backend="torch").model.named_modules()
    expected = {name: one.dequantize_weight().T for name, one in modules if hasattr(one, "qweight")}
    assert_we_read(tmp_path / "saved", expected)


def test_autoawq(tmp_path):
    """Its packer without its search, which changes the weights and not their layout."""
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer

    model, expected = AutoModelForCausalLM.from_pretrained(source(tmp_path), dtype=torch.float16), {}
    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, 128, True
    for name, linear in [(name, one) for name, one in model.named_modules() if name.endswith("_proj")]:
        expected[name], scales, zeros = quantizer.pseudo_quantize_tensor(linear.weight.data)
        linear.weight.data = expected[name]
        model.set_submodule(name, WQLinear_GEMM.from_linear(linear, 4, 128, scales=scales.T, zeros=zeros.T))
    save_file({name: one.contiguous() for name, one in model.state_dict().items()}, tmp_path / "model.safetensors")
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": settings}))
    assert_we_read(tmp_path, expected)
