"""Tiny quantized checkpoints. A writer gives a matrix's tensors by their last names, and the values that they mean."""

import json
import shutil
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import tiny_checkpoint

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack(codes, bits, dtype=torch.int32):
    """Along the last axis, first field lowest."""
    if bits == 3:  # As one stream of bits.
        return pack((codes.long()[..., None] >> torch.arange(3) & 1).flatten(-2), 1, dtype)
    count = 8 * dtype.itemsize // bits
    padded = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % count))
    return (padded.unflatten(-1, (-1, count)) << bits * torch.arange(count)).sum(-1).to(dtype)


def block_scales(weight, largest, rows, columns):
    """Gives the scales, and what spreads them over the weights. A size of 0 is the whole axis."""
    rows, columns = rows or len(weight), columns or weight.shape[1]
    tops = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    return tops / largest, lambda x: x.float()[torch.arange(len(weight)) // rows][
        :, torch.arange(weight.shape[1]) // columns
    ]


def integers(weight, bits, group, symmetric, dtype, scattered=False):
    """Codes, zero points, scales, each input's group, and the values. Some zero points are 0."""
    inputs, middle = weight.shape[1], 2 ** (bits - 1)
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if scattered else torch.arange(inputs)
    scales, groups = (
        block_scales(weight[:, order.argsort()], middle - 1, 1, group)[0].to(dtype),
        order // (group or inputs),
    )
    zeros = torch.full(scales.shape, middle)
    if not symmetric:
        zeros += torch.randint(-2, 3, scales.shape, generator=torch.Generator().manual_seed(inputs))
        zeros[1, 0] = 0
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, zeros, scales, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def awq(weight, group=32):
    codes, zeros, scales, _, values = integers(weight, 4, group, False, torch.float16)
    words = [pack(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for x in (codes, zeros)]
    return {"qweight": words[0], "qzeros": words[1], "scales": scales.T}, values


def gptq(weight, bits=4, group=32, symmetric=True, scattered=False, offset=1):
    codes, zeros, scales, groups, values = integers(weight, bits, group, symmetric, torch.float16, scattered)
    if bits == 3:
        qzeros = pack(zeros.T - offset, bits)
    else:
        qzeros = pack(zeros.T, bits) - pack(torch.full((32 // bits,), offset), bits)
    return {"qweight": pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, values


def auto_gptq(weight):
    tensors, values = gptq(weight)
    return tensors | {"bias": torch.zeros(len(weight))}, values


def packed(weight, bits=4, group=32, symmetric=True, scattered=False, packed_zeros=True):
    codes, zeros, scales, groups, values = integers(weight, bits, group, symmetric, torch.float32, scattered)
    tensors = {"weight_packed": pack(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    if not packed_zeros:
        tensors["weight_zero_point"] = (zeros - 2 ** (bits - 1)).to(torch.int8)
    elif not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits).T
    return tensors | ({"weight_g_idx": groups} if scattered else {}), values


def int8(weight):
    codes, _, scales, _, values = integers(weight, 8, 0, True, torch.float32)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales, "input_scale": torch.ones(1)}, values


def fp8(weight, block=(1, 0), name="weight_scale", shaped=lambda scales: scales):
    scales, spread = block_scales(weight, 448, *block)
    codes = (weight / spread(scales)).to(FP8)
    return {"weight": codes, name: shaped(scales)}, codes.float() * spread(scales)


def static_fp8(weight):
    tensors, values = fp8(weight, (0, 0), shaped=torch.squeeze)
    return tensors | {"input_scale": torch.tensor(0.1)}, values


def _e2m1(weight, scales):
    codes = ((weight / scales)[..., None] - E2M1).abs().argmin(-1)
    return pack(codes, 4, torch.uint8), E2M1[codes] * scales


def nvfp4(weight, modelopt=False):
    scales, spread = block_scales(weight, 6, 1, 16)
    overall = scales.max() / 448
    scales = (scales / overall).to(FP8)
    codes, values = _e2m1(weight, spread(scales) * overall)
    if modelopt:
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": overall}, values
    return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / overall[None]}, values


def mxfp4(weight):
    scales, spread = block_scales(weight, 6, 1, 32)
    exponents = scales.log2().ceil()
    codes, values = _e2m1(weight, spread(exponents).exp2())
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, values


def mxfp4_blocks(weight):
    tensors, values = mxfp4(weight)
    return {"_blocks": tensors["weight_packed"].unflatten(1, (-1, 16)), "_scales": tensors["weight_scale"]}, values


class Recipe(NamedTuple):
    settings: dict
    writer: object
    exceptions: dict = {}  # Writers by a part of the module's name. None leaves it as floats.  # noqa: RUF012
    file: str = "config.json"


def _gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False} | settings


def _group(layout, targets=("Linear",), **weights):
    return {"targets": targets, "format": layout, "weights": weights}


def _compressed(*groups, ignore=("lm_head", "re:.*gate$")):
    layout = groups[0]["format"] if len(groups) == 1 else "mixed-precision"
    named = {f"group_{i}": group for i, group in enumerate(groups)}
    keys = {"config_groups": named, "ignore": ignore, "format": layout, "sparsity_config": {}, "transform_config": {}}
    return {"quant_method": "compressed-tensors"} | keys


W4 = partial(_group, "pack-quantized", num_bits=4, type="int", strategy="group", group_size=32)
F8 = partial(_group, "float-quantized", num_bits=8, type="float")
NV = partial(_group, "nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16)
BLOCK = 24, 48  # It divides neither side of any matrix.
RECIPES = {
    "awq": Recipe({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}, awq),
    "old awq": Recipe({"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, awq, file="quant_config.json"),
    "gptq": Recipe(_gptq(), gptq),
    "old gptq": Recipe({"bits": 4, "group_size": 32}, auto_gptq, file="quantize_config.json"),
    "gptq zero points": Recipe(_gptq(sym=False, group_size=48), partial(gptq, symmetric=False, group=48)),
    "gptq v2": Recipe(
        _gptq(sym=False, group_size=48, checkpoint_format="gptq_v2"), partial(gptq, symmetric=False, group=48, offset=0)
    ),
    "gptq v2 undeclared": Recipe(_gptq(), partial(gptq, offset=0)),
    "gptq act-order": Recipe(_gptq(desc_act=True), partial(gptq, scattered=True)),
    "gptq 8 bits by row": Recipe(
        _gptq(bits=8, group_size=-1, sym=False, desc_act=True), partial(gptq, bits=8, group=0, symmetric=False)
    ),
    "gptq 3 bits by row": Recipe(_gptq(bits=3, group_size=-1, desc_act=True), partial(gptq, bits=3, group=0)),
    "gptq 3 bits": Recipe(_gptq(bits=3, sym=False), partial(gptq, bits=3, symmetric=False)),
    "gptq dynamic": Recipe(
        _gptq(lm_head=True, dynamic={r"+:.*\.0\..*v_proj": {"bits": 8, "group_size": 16}, r"-:.*down_proj": {}}),
        gptq,
        {"0.self_attn.v_proj": partial(gptq, bits=8, group=16), "down_proj": None, "lm_head": gptq},
    ),
    "w4a16": Recipe(_compressed(W4()), packed),
    "w4a16 zero points": Recipe(
        _compressed(W4(symmetric=False), ignore=()),
        partial(packed, symmetric=False),
        {"lm_head": partial(packed, symmetric=False)},
    ),
    "old w4a16": Recipe(_compressed(W4(actorder="group")), partial(packed, scattered=True, packed_zeros=False)),
    "old w4a16 zero points": Recipe(
        _compressed(W4(symmetric=False)), partial(packed, symmetric=False, packed_zeros=False)
    ),
    "w8a16": Recipe(_compressed(W4(num_bits=8, strategy="channel", group_size=None)), partial(packed, bits=8, group=0)),
    "w8a8": Recipe(_compressed(_group("int-quantized", num_bits=8, type="int", strategy="channel")), int8),
    "fp8 by tensor": Recipe(_compressed(F8(strategy="tensor")), static_fp8),
    "fp8 by channel": Recipe(_compressed(F8(strategy="channel")), fp8),
    "fp8 by block": Recipe(_compressed(F8(strategy="block", block_structure=BLOCK)), partial(fp8, block=BLOCK)),
    "nvfp4": Recipe(_compressed(NV()), nvfp4),
    "mxfp4": Recipe(_compressed(_group("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32)), mxfp4),
    "mixed": Recipe(
        _compressed(
            W4(("Linear", "Embedding")),
            F8(["re:.*self_attn"], strategy="channel"),
            NV(["model.layers.1.mlp.down_proj"]),
            ignore=["lm_head", "model.layers.1.self_attn.k_proj"],
        ),
        packed,
        {"1.self_attn.k_proj": None, "self_attn": fp8, "1.mlp.down_proj": nvfp4, "embed_tokens": packed},
    ),
    "block fp8": Recipe(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK},
        partial(fp8, block=BLOCK, name="weight_scale_inv"),
    ),
    "tensor fp8": Recipe({"quant_method": "fp8", "activation_scheme": "static"}, static_fp8),
    "modelopt fp8": Recipe(
        {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}},
        static_fp8,
        file="hf_quant_config.json",
    ),
    "modelopt nvfp4": Recipe(
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.0.self_attn*"]},
        partial(nvfp4, modelopt=True),
        {"0.self_attn": None},
    ),
}
OF_EXPERTS = {"gpt-oss": Recipe({"quant_method": "mxfp4"}, mxfp4_blocks, {"self_attn": None})}
# As NVIDIA publishes a model with an MTP head.
_PLAIN_HEAD = {"modelopt nvfp4, plain head": RECIPES["modelopt nvfp4"]._replace(exceptions={"mtp.": None})}


def quantized_checkpoint(folder, recipe, architecture="llama", **overrides):
    """The float model that it stands for is in `folder / "floats"`."""
    recipe, floats = (
        (RECIPES | OF_EXPERTS | _PLAIN_HEAD)[recipe],
        tiny_checkpoint(folder / "floats", architecture, **overrides),
    )
    shutil.copytree(floats, folder, dirs_exist_ok=True)
    stored, meant = {}, load_file(floats / "model.safetensors", backend="pread")
    for key, weight in meant.items():
        if (writer := _writer_of(recipe, key, weight)) is None:
            stored[key] = weight
            continue
        transposed = weight.ndim == 3 and architecture.startswith(("gpt_oss", "llama4"))
        matrices = weight.mT if transposed else weight.view(-1, *weight.shape[-2:])
        made, values = zip(*map(writer, matrices), strict=True)
        meant[key] = torch.stack([one.T if transposed else one for one in values]).view(weight.shape)
        for part in made[0]:
            tensor = torch.stack([one[part] for one in made]) if weight.ndim == 3 else made[0][part]
            tensor = tensor.mT if transposed and "weight" in made[0] and tensor.ndim == 3 else tensor
            stem = key.removesuffix("weight")
            ending = (
                f"_{part}" if part != "weight" and "quant_algo" in str(recipe.settings) else part.removeprefix("weight")
            )
            stored[stem + part if stem != key else key + ending] = tensor.contiguous()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(meant, floats / "model.safetensors", {"format": "pt"})
    declared = recipe.settings
    if recipe.file == "config.json":
        declared = json.loads((folder / "config.json").read_text()) | {"quantization_config": declared}
    (folder / recipe.file).write_text(json.dumps(declared))
    return folder


def _writer_of(recipe, key, weight):
    if weight.ndim == 1 or "conv1d" in key or key.endswith("bias") or "vision" in key:
        return None
    for part, writer in recipe.exceptions.items():
        if part in key:
            return writer
    return recipe.writer if "layers." in key and "gate." not in key and "router" not in key else None
