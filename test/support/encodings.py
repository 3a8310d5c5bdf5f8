"""Every shape of encoding that a format gives, and random weights in each."""

import math

import torch

from ledgerserve.model_executor.weights.weight import WHOLE_ROW, Encoding, Part, Quantized

F16, BF16, F32, I8, U8 = torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.uint8
SCALES, SUPER = Part("scales", F16, 32), Part("super_scales", F16, 256)


def _two_level(bits, group):
    small = Part("scales", I8, group), Part("mins", I8, group)
    return Encoding(bits, (small[0], SUPER, small[1], Part("super_mins", F16, 256)))


def _zero_points(bits, group, **more):
    return Encoding(bits, (Part("scales", F16, group), Part("zero_points", U8, group)), **more)


ENCODINGS = {
    "q4_0": Encoding(4, (SCALES,), zero=8),
    "q5_0": Encoding(5, (SCALES,), zero=16),
    "q8_0": Encoding(8, (SCALES,), zero=128),
    "q4_1": Encoding(4, (SCALES, Part("mins", F16, 32))),
    "q5_1": Encoding(5, (SCALES, Part("mins", F16, 32))),
    "q2_k": _two_level(2, 16),
    "q3_k": Encoding(3, (Part("scales", I8, 16), SUPER), zero=4),
    "q4_k": _two_level(4, 32),
    "q5_k": _two_level(5, 32),
    "q6_k": Encoding(6, (Part("scales", I8, 16), SUPER), zero=32),
    "iq4_nl": Encoding(4, (SCALES,), "iq4"),
    "iq4_xs": Encoding(4, (Part("scales", I8, 32), SUPER), "iq4"),
    "mxfp4": Encoding(4, (Part("scales", BF16, 32),), "e2m1"),
    "nvfp4": Encoding(4, (Part("scales", torch.float8_e4m3fn, 16), Part("super_scales", F32, WHOLE_ROW)), "e2m1"),
    "w4 symmetric": Encoding(4, (Part("scales", BF16, 128),), zero=8),
    "w4 zero points": _zero_points(4, 64),
    "w4 by row": _zero_points(4, WHOLE_ROW),
    "w4 act-order": _zero_points(4, 128, scattered=True),
    "w8 zero points": _zero_points(8, 32),
    "w8 by row": Encoding(8, (Part("scales", F32, WHOLE_ROW),), zero=128),
    "fp8 by row": Encoding(8, (Part("scales", F32, WHOLE_ROW),), "e4m3"),
    "fp8 blocks": Encoding(8, (Part("scales", F32, 128),), "e4m3"),
}


def random_quantized(encoding, outputs, inputs, seed=0):
    """Its values are of the order of 1 / sqrt(inputs). The seed does not change a scattered weight's groups."""
    generator = torch.Generator().manual_seed(seed)
    levels, roles = encoding.table(), {part.role for part in encoding.parts}
    codes = torch.randint(2**encoding.bits, (outputs, inputs), dtype=U8, generator=generator)
    codes[levels[codes.int()].isnan()] = 0
    small = 16 if encoding.bits == 2 else 32 if encoding.zero or encoding.levels != "integer" else 64
    unit = 1 / math.sqrt(inputs) / (small / 2 if "super_scales" in roles else 1)
    parts = []
    for part in encoding.parts:
        draws = torch.rand(outputs, -(-inputs // (part.group or inputs)), generator=generator)
        if part.role == "zero_points":
            values = draws * 2**encoding.bits
        elif f"super_{part.role}" in roles:
            values = (2 * draws - 1) * small if small == 32 and part.dtype == I8 else draws * small
        else:
            values = (draws + 0.5) * unit / (levels.nan_to_num().std() if "scales" in part.role else 1)
        parts.append(values.to(part.dtype))
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    groups = (order // encoding.parts[0].group).int() if encoding.scattered else None
    return Quantized(encoding, codes, tuple(parts), groups)
