"""Attention in both directions, within spans of tokens. A program takes a block of one span's queries, of one head."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.kernels.attention import tiling
from ledgerserve.model_executor.backends.ops import Bidirectional


def attend(qkv: Tensor, firsts: Tensor, longest: int, angles: Tensor | None, layer: Bidirectional) -> Tensor:
    """`firsts` has each span's first token, and then the number of tokens. Uses up `qkv`."""
    heads, kv_heads, dim = layer.heads, layer.kv_heads, layer.head_dim
    if angles is not None:
        pairs, cos, sin = angles.shape[1], angles.cos()[:, None], angles.sin()[:, None]
        turned = torch.unflatten(qkv, 1, (-1, dim))[:, : heads + kv_heads, : 2 * pairs]
        a, b = turned.float().chunk(2, dim=2)
        turned.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2))
    out, sizes = qkv.new_empty(len(qkv), heads * dim), tiling(1, dim, qkv.dtype)
    _attend_spans[len(firsts) - 1, triton.cdiv(longest, sizes.block), heads](
        out, qkv, firsts, layer.scale * math.log2(math.e), heads, kv_heads, dim, sizes.block, sizes.columns
    )
    return out


@triton.jit
def _attend_spans(
    out: tl.tensor, qkv: tl.tensor, firsts: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    first, end = tl.load(firsts + tl.program_id(0)), tl.load(firsts + tl.program_id(0) + 1)
    own, head, column = first + tl.program_id(1) * BLOCK, tl.program_id(2), tl.arange(0, COLUMNS)[None, :]
    if own < end:
        width, token = (HEADS + 2 * KV_HEADS) * DIM, (own + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
        real = (token < end) & (column < DIM)
        q = tl.load(qkv + token * width + head * DIM + column, real, 0.0)
        keys = qkv + (HEADS + head // (HEADS // KV_HEADS)) * DIM + column
        largest = tl.full((BLOCK,), -1e30, tl.float32)
        total, mixed = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, COLUMNS), tl.float32)
        for block in range(first, end, BLOCK):
            key = (block + tl.arange(0, BLOCK)).to(tl.int64)
            inside = (key < end)[:, None] & (column < DIM)
            k = tl.load(keys + key[:, None] * width, inside, 0.0)
            v = tl.load(keys + key[:, None] * width + KV_HEADS * DIM, inside, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            scores = tl.where((key < end)[None, :], scores, float("-inf"))
            raised = tl.maximum(largest, tl.max(scores, 1))
            fade, p = tl.exp2(largest - raised), tl.exp2(scores - raised[:, None])
            total = total * fade + tl.sum(p, 1)
            mixed = tl.dot(p.to(q.dtype), v, mixed * fade[:, None], input_precision="ieee")
            largest = raised
        tl.store(out + (token * HEADS + head) * DIM + column, mixed / total[:, None], real)
