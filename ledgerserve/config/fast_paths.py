"""The cuda back end's fast paths, and the plain one that takes the place of each."""

from typing import Literal

FastPath = Literal[
    "flashinfer", "fa3", "split_attention", "chunked_scan", "sized_tiles", "packed_weights", "decode_graphs",
    "prefill_graphs", "narrow_collectives", "split_head", "device_transfer",
]  # fmt: skip

PLAIN_PATHS: dict[FastPath, str] = {
    "flashinfer": "Attention runs on our Triton kernels and not on FlashInfer",
    "fa3": "Prefill runs on FlashAttention 2 and not on 3",
    "split_attention": "Our Triton attention reads each decode's KV in one program",
    "chunked_scan": "Recurrent layers take a prompt token by token",
    "sized_tiles": "Our matrix products have one tile for any batch",
    "packed_weights": "Quantized weights are widened as they load",
    "decode_graphs": "Decode and verification run without graphs",
    "prefill_graphs": "Prefill runs without graphs",
    "narrow_collectives": "Ranks exchange float32",
    "split_head": "Every rank reads the whole head",
    "device_transfer": "KV transfers go through host memory",
}


def fallback_warning(path: FastPath, reason: str) -> str:
    return f"{PLAIN_PATHS[path]}: {reason}."
