"""Quantized safetensors checkpoints, against the float models that they stand for."""

import json
import re

import pytest
import torch
from model_executor.test_maintainer import JOB, maintained
from model_executor.test_shards import PROMPTS, in_parallel, prefill_and_decode
from safetensors.torch import load_file, save_file
from support.accuracy import transformers_logprobs
from support.checkpoints import tiny_checkpoint
from support.passes import Pass
from support.quantized import FP8, RECIPES, fp8, quantized_checkpoint
from support.speculation import Engine
from support.workers import BACKENDS, load_worker, random_tokens, run_job

from ledgerserve.architectures.layers import Stacking
from ledgerserve.architectures.parts import Shard
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.scheme import FP8_AT_LOAD
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.storage_key import kv_settings
from ledgerserve.model_executor.model_source import ModelSource
from ledgerserve.model_executor.weights.quantized_checkpoint import QuantizedCheckpoint
from ledgerserve.model_executor.weights.weight import widen
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.maintenance import PARTS, CheckWeights, LoadWeights, Release, Restore, RevertWeights
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling

UP = "model.layers.1.mlp.up_proj"
TOLERANCE = {"reference": 1e-3, "cpu": 0.25}  # The kernels may round activations.
EVERY_EXPERT = {"num_experts_per_tok": 6}  # So that no rounding changes a choice.


def source_of(folder, **settings):
    config = Config(**settings)
    return ModelSource(config, read_model_spec(folder, config), folder)


def rewrite(folder, changes):
    tensors = load_file(folder / "model.safetensors", backend="pread") | changes
    save_file({name: one for name, one in tensors.items() if one is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_format_gives_its_values_and_dummy_weights_have_its_encodings(tmp_path, recipe):
    spec = read_model_spec(folder := quantized_checkpoint(tmp_path, recipe, vocab_size=328), Config())
    weights = QuantizedCheckpoint(folder, {}, spec.scheme, spec.stacking)
    for name, expected in load_file(folder / "floats/model.safetensors").items():
        found = widen(weights.read(name, expected.shape, lazily=False), torch.float32)
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, msg=name)
    real, dummy = source_of(folder), source_of(folder, load_format="dummy")
    assert dummy.encodings == real.encodings and len(real.encodings) >= 10
    static = any(name.endswith("input_scale") for name in load_file(folder / "model.safetensors"))
    assert [bool(re.search("14 scales for activations and KV are not used", one)) for one in real.warnings] == [
        True
    ] * static
    assert -20 < Pass(folder, "cpu", load_format="dummy")(PROMPTS).min() < -7


@pytest.mark.parametrize(
    ("recipe", "architecture", "overrides"),
    [
        ("awq", "qwen2", {"tie_word_embeddings": True}),
        ("mixed", "llama", {}),
        ("gptq act-order", "qwen3_moe", EVERY_EXPERT),
        ("w8a16", "qwen3_next", EVERY_EXPERT),
        ("block fp8", "qwen3_5_moe", EVERY_EXPERT),  # Its experts are stacked.
        ("w4a16", "granitemoehybrid", EVERY_EXPERT),  # So are these, as a module's weight.
        ("modelopt nvfp4", "mamba2", {}),
        ("awq", "mixtral", EVERY_EXPERT),
        ("block fp8", "minimax_m2", EVERY_EXPERT),
        ("fp8 by channel", "glm4_moe", {}),
        ("gpt-oss", "gpt_oss", EVERY_EXPERT),
        ("modelopt nvfp4", "llama4_text", EVERY_EXPERT),  # Its stacks are transposed, and so are their scales.
        ("modelopt fp8", "nemotron_h", {"moe_latent_size": 32}),
    ],
)
def test_a_model_matches_transformers(tmp_path, recipe, architecture, overrides):
    folder, tokens = quantized_checkpoint(tmp_path, recipe, architecture, **overrides), random_tokens(40)
    expected = transformers_logprobs(folder / "floats", tokens)
    for backend, dtype in (("reference", "float32"), ("cpu", "float16")):  # Float32 has no 8-bit activations.
        found = Pass(folder, backend, dtype=dtype)([tokens[:-1]])
        torch.testing.assert_close(found, expected, atol=TOLERANCE[backend], rtol=0)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mamba2"])
def test_models_that_magnify_rounding_get_16_bit_activations(tmp_path, architecture):
    folder, tokens = quantized_checkpoint(tmp_path, "w4a16", architecture), random_tokens(100)
    found = Pass(folder, "cpu", dtype="float16")([tokens[:-1]])
    torch.testing.assert_close(found, transformers_logprobs(folder / "floats", tokens), atol=0.02, rtol=0)


def test_q_k_and_v_get_16_bit_activations(tmp_path):
    folder = quantized_checkpoint(tmp_path, "w4a16")
    tensors, floats = load_file(folder / "model.safetensors"), load_file(folder / "floats/model.safetensors")
    others = re.compile(r"\.(mlp|o_proj)\.").search
    rewrite(folder, dict.fromkeys(filter(others, tensors)) | {key: floats[key] for key in filter(others, floats)})
    expected = Pass(folder, "reference")(PROMPTS)
    torch.testing.assert_close(Pass(folder, "cpu", dtype="float16")(PROMPTS), expected, atol=0.015, rtol=0)


@pytest.mark.parametrize("recipe", ["gptq act-order", "block fp8", "mixed"])
def test_shards(tmp_path, recipe):
    folder = quantized_checkpoint(tmp_path, recipe)
    for backend in BACKENDS:
        whole = prefill_and_decode(Pass(folder, backend), PROMPTS)
        torch.testing.assert_close(
            in_parallel(folder, backend, 2, [PROMPTS])[0][0], whole, atol=TOLERANCE[backend], rtol=0
        )
    first, second = (Pass(folder, "cpu", Shard(first_layer=i, end_layer=i + 1)) for i in (0, 1))
    assert torch.equal(second(PROMPTS, fed=first(PROMPTS)), Pass(folder, "cpu")(PROMPTS))


def test_granite_experts_that_a_quantizer_stored_one_by_one(tmp_path):
    folder = quantized_checkpoint(tmp_path, "fp8 by channel", "granitemoehybrid")
    expected, changes = Pass(folder, "cpu")(PROMPTS), {}
    for key, stack in load_file(folder / "model.safetensors").items():
        if found := re.fullmatch(r"(.*_moe)\.(input|output)_linear\.(\w+)", key):
            changes[key], names = None, ["gate", "up"] if found[2] == "input" else ["down"]
            for e, both in enumerate(stack):
                for name, half in zip(names, both.chunk(len(names)), strict=True):
                    changes[f"{found[1]}.experts.{e}.{name}_proj.{found[3]}"] = half.clone()
    rewrite(folder, changes)
    assert len(changes) > 100 and torch.equal(Pass(folder, "cpu")(PROMPTS), expected)


def test_llama_4_experts_that_are_stored_one_by_one(tmp_path):
    folder = quantized_checkpoint(tmp_path, "fp8 by channel", "llama4")
    expected, changes = Pass(folder, "cpu")(PROMPTS), {}
    for key, stack in load_file(folder / "model.safetensors").items():
        if found := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_scale)?", key):
            changes[key], names = None, found[2].split("_")
            for e, both in enumerate(stack):
                for name, half in zip(names, both.T.chunk(len(names)), strict=True):
                    changes[f"{found[1]}.{e}.{name}_proj.weight{found[3] or ''}"] = half.contiguous()
    rewrite(folder, changes)
    assert len(changes) > 70 and torch.equal(Pass(folder, "cpu")(PROMPTS), expected)


def test_the_experts_of_gpt_oss_stay_packed(tmp_path):
    folder = quantized_checkpoint(tmp_path, "gpt-oss", "gpt_oss", intermediate_size=64, torch_dtype=None)
    real, dummy = Pass(folder, "cpu"), source_of(folder, load_format="dummy")
    assert real.source.encodings == dummy.encodings and len(dummy.encodings) == 2 * 6 * 3
    assert not real.source.warnings and real.spec.dtype == "bfloat16"
    halves = in_parallel(folder, "reference", 2, [PROMPTS], dtype="float32")[0][0]
    expected = prefill_and_decode(Pass(folder / "floats", "reference", dtype="float32"), PROMPTS)
    torch.testing.assert_close(halves, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("architecture", ["gpt_oss", "llama4_text", "nemotron_h"])
def test_fp8_rounds_stacks_of_any_layout_by_output(tmp_path, architecture):
    folder = quantized_checkpoint(tmp_path, "fp8 by channel", architecture)
    found = Pass(folder / "floats", "reference", quantization="fp8")
    assert found.source.encodings == source_of(folder).encodings
    torch.testing.assert_close(found(PROMPTS), Pass(folder, "reference", dtype="float16")(PROMPTS), atol=1e-3, rtol=0)


def test_a_pickled_checkpoint(tmp_path):
    expected = Pass(folder := quantized_checkpoint(tmp_path, "awq"), "cpu")(PROMPTS)
    torch.save(load_file(folder / "model.safetensors", backend="pread"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert torch.equal(Pass(folder, "cpu")(PROMPTS), expected)


def test_a_quantized_table_that_is_also_the_head(tmp_path):
    folder = quantized_checkpoint(tmp_path, "mixed", tie_word_embeddings=True)
    expected = Pass(folder / "floats", "reference")(PROMPTS)
    torch.testing.assert_close(Pass(folder, "reference")(PROMPTS), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("awq", {f"{UP}.scales": None}, f"lacks {UP}.scales"),
        ("awq", {f"{UP}.qweight": None}, f"lacks {UP}.qweight"),
        ("awq", {f"{UP}.qweight": torch.zeros(64, dtype=torch.int32)}, f"{UP}.qweight has the shape"),
        ("block fp8", {f"{UP}.weight_scale_inv": None}, f"lacks {UP}.weight_scale_inv"),
        (
            "block fp8",
            {f"{UP}.weight_scale_inv": torch.ones(2, 7)},
            r"scale_inv has the shape \[2, 7\], where \[7, 2\]",
        ),
        ("block fp8", {f"{UP}.weight": torch.ones(160, 64)}, f"{UP}.weight is stored as F32, not F8_E4M3"),
        ("modelopt nvfp4", {f"{UP}.weight_scale_2": None}, f"lacks {UP}.weight_scale_2"),
        ("modelopt fp8", {f"{UP}.weight": torch.ones(64, 160).to(FP8)}, rf"{UP} has the shape \[64, 160\]"),
        ("modelopt fp8", {f"{UP}.pre_quant_scale": torch.ones(64)}, f"{UP}.pre_quant_scale has no place"),
        ("w4a16 zero points", {f"{UP}.weight_zero_point": None}, f"lacks {UP}.weight_zero_point"),
        ("w4a16", {f"{UP}.weight_zero_point": torch.ones(160, 2).char()}, "weight_zero_point has no place"),
        ("w4a16", {f"{UP}.weight_shape": torch.tensor([160])}, "weight_shape holds"),
        ("gptq act-order", {f"{UP}.g_idx": None}, f"lacks {UP}.g_idx"),
        ("gptq", {f"{UP}.g_idx": torch.arange(64).int()}, "g_idx does not put 64 inputs in groups of 32"),
        ("old gptq", {f"{UP}.bias": torch.ones(160)}, f"no place for, such as {UP}.bias"),
        ("gptq", {"model.head_factor": torch.ones(1)}, "no place for, such as model.head_factor"),
        ("gptq", {"model.layers.0.extra.scales": torch.ones(1)}, "no place for, such as model.layers.0.extra.scales"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, recipe, changes, message):
    rewrite(folder := quantized_checkpoint(tmp_path, recipe), changes)
    with pytest.raises(ConfigError, match=message):
        source_of(folder)


@pytest.mark.parametrize(("recipe", "sign"), [("old gptq", "qweight is stored as I32"), ("modelopt fp8", "as F8_E4M3")])
def test_weights_and_config_that_disagree(tmp_path, recipe, sign):
    folder, file = quantized_checkpoint(tmp_path, recipe), RECIPES[recipe].file
    (folder / file).rename(folder / "floats" / file)
    with pytest.raises(ConfigError, match=f"is quantized .*{sign}.*no `quantization_config`"):
        source_of(folder)
    assert "all its weights are floats" in source_of(folder / "floats").warnings[0]


def test_fp8_rounds_the_linears_of_the_layers_by_row(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3_5_moe", torch_dtype="bfloat16")
    tensors, prefix = load_file(folder / "model.safetensors"), "model.language_model.layers.1"
    weights = QuantizedCheckpoint(folder, read_model_spec(folder, Config()).tensor_names, FP8_AT_LOAD, Stacking())
    for name, floats in {
        "self_attn.o_proj": tensors[f"{prefix}.self_attn.o_proj.weight"],
        "mlp.experts.4.up_proj": tensors[f"{prefix}.mlp.experts.gate_up_proj"][4, 32:],
    }.items():
        found = weights.read(f"model.layers.1.{name}.weight", floats.shape, lazily=False)
        assert torch.equal(found.dequantize(), fp8(floats.float())[1])
    rounded = source_of(folder, quantization="fp8").encodings
    assert rounded == source_of(folder, quantization="fp8", load_format="dummy").encodings
    assert len(rounded) == 3 * (6 + 1) * 3 + 4 + 2 * 5  # No router, embedding or head.


def test_sleep_and_new_weights(tmp_path):
    old = quantized_checkpoint(tmp_path / "old", "gptq zero points")
    new = quantized_checkpoint(tmp_path / "new", "gptq v2", seed=1)
    worker, do = maintained(old)
    before, fresh = run_job(worker, JOB), run_job(maintained(new)[0], JOB)
    for other in (old / "floats", quantized_checkpoint(tmp_path / "other", "gptq")):
        assert "q_proj.weight is quantized in another way" in do(CheckWeights(str(other)), refused=True).refusal
    assert run_job(worker, JOB) == before != fresh
    for job in (CheckWeights(str(new)), LoadWeights(str(new)), Release(PARTS), Restore(PARTS)):
        do(job)
    assert run_job(worker, JOB) == fresh
    do(RevertWeights())
    assert run_job(worker, JOB) == before


@pytest.mark.parametrize(("flag", "target", "draft"), [("fp8", "", "floats"), ("int8", "floats", "")])
def test_a_draft_may_be_quantized_otherwise_than_its_target(tmp_path, flag, target, draft):
    folder = quantized_checkpoint(tmp_path, "block fp8")
    request = SequenceRequest(tokens=random_tokens(20), max_new_tokens=12, sampling=Sampling(logprobs=True))
    engine = Engine(folder / target, "STANDALONE", folder / draft, quantization=flag)
    assert engine.serve(request) == Engine(folder / target, quantization=flag).serve(request)
    assert engine.worker.drafter.needs.weight_bytes == load_worker(folder / draft).info.weight_bytes


def test_the_storage_key_follows_the_files_and_not_their_name(tmp_path):
    def settings(folder, **flags):
        config = Config(**flags)
        return kv_settings(config, read_model_spec(folder, config), load_worker(folder, **flags).info, folder, None)

    int8, gptq = (quantized_checkpoint(tmp_path / recipe, recipe) for recipe in ("w8a8", "gptq zero points"))
    assert settings(int8) == settings(int8, quantization="int8")
    assert settings(int8 / "floats", quantization="fp8")["quantization"] == "fp8"
    before, weights = settings(gptq), Pass(gptq, "cpu")(PROMPTS)
    (gptq / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    assert settings(gptq) != before and not torch.equal(Pass(gptq, "cpu")(PROMPTS), weights)


def test_a_server_says_what_its_weights_are(tmp_path, launch):
    folder, described = quantized_checkpoint(tmp_path, "modelopt fp8"), "modelopt (fp8)"
    server = launch("--cpu-threads", "1", "--max-total-tokens", "1024", model=folder)
    info = server.http.get("/server_info").json()
    assert (info["quantization"], info["weight_format"]) == ("modelopt", described)
    assert re.search(f"Weights .*, {re.escape(described)}", server.log) and server.log.count("activations and KV") == 1
    before = server.generate(PROMPTS[0], max_new_tokens=4)["output_ids"]
    reply = server.http.post("/update_weights_from_disk", json={"model_path": str(folder / "floats")})
    assert reply.status_code == 400 and f"unquantized, not {described}" in reply.text
    assert server.generate(PROMPTS[0], max_new_tokens=4)["output_ids"] == before
