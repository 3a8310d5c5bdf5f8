"""Which layers and heads one rank's records hold, and where."""

from collections import Counter
from typing import Any

from torch import Tensor

from ledgerserve.architectures.grid import Cell
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.kv_transfer.records import Block, KvLayout, width_of
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.copies.ports import row_bytes
from ledgerserve.protocol.groups import WINDOW


def kv_layout(spec: ModelSpec, backend: Backend[Any, Any], beside_kv: dict[str, tuple[Tensor, range]]) -> KvLayout:
    """The blocks' names are part of the storage key."""
    page, parts, windowed = [], Counter[Cell](), set()
    for row, shape in enumerate(spec.kv):
        for view in backend.kv_views(row):
            heads = range(shape.first_head, shape.first_head + shape.kv_heads)
            page.append(_block(f"kv.{shape.layer}.{parts[shape.layer, shape.shard]}", heads, row_bytes(view)))
            parts[shape.layer, shape.shard] += 1
            if shape.group == WINDOW:
                windowed.add(page[-1].name)
    page += [_block(name, heads, row_bytes(pool)) for name, (pool, heads) in beside_kv.items()]
    state, states = _state_blocks(spec), backend.state_pools()
    assert width_of(state) == sum(map(row_bytes, states)), "the back end lays out states in a way of its own"
    return KvLayout(tuple(page), tuple(state), frozenset(windowed))


def _state_blocks(spec: ModelSpec) -> list[Block]:
    """Each layer has the convolution's latest inputs, oldest first, and then a matrix for each value head."""
    blocks, recurrent = [], spec.recurrent_layers
    for index, shard in (cell for cell in spec.pool_cells if cell[0] in recurrent):
        shape = recurrent[index]
        keys, values = shape.own_heads(spec.shard.only(shard).mixer)
        parts = ("q", keys, shape.key_dim), ("k", keys, shape.key_dim), ("v", values, shape.value_dim)
        for entry in range(shape.conv_width - 1):
            blocks += [_block(f"inputs.{index}.{entry}.{x}", heads, 4 * len(heads) * dim) for x, heads, dim in parts]
        blocks.append(_block(f"matrices.{index}", values, 4 * len(values) * shape.key_dim * shape.value_dim))
    return blocks


def _block(name: str, heads: range, size: int) -> Block:
    return Block(name, heads.start, len(heads), size // len(heads))
