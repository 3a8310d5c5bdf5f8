"""Which layers and heads one rank's records hold, and where."""

from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.kv_transfer.records import Block, KvLayout, width_of
from ledgerserve.model_executor.copies.ports import row_bytes


def kv_layout(
    spec: ModelSpec, kv: list[Tensor], draft_kv: list[tuple[Tensor, range]], states: list[Tensor]
) -> KvLayout:
    """The blocks' names are part of the storage key."""
    layers = [index for index in spec.own_layers if not spec.layer_kinds[index].recurrent]
    page = []
    if layers:
        heads, parts = spec.shard.mixer.part(spec.kv_heads, "KV heads", replicate=True), len(kv) // len(layers)
        page = [_block(f"kv.{layers[at // parts]}.{at % parts}", heads, row_bytes(pool)) for at, pool in enumerate(kv)]
    page += [_block(f"draft.{at}", heads, row_bytes(pool)) for at, (pool, heads) in enumerate(draft_kv)]
    state = _state_blocks(spec)
    assert width_of(state) == sum(map(row_bytes, states)), "the back end lays out states in a way of its own"
    return KvLayout(tuple(page), tuple(state))


def _state_blocks(spec: ModelSpec) -> list[Block]:
    """Each layer has the convolution's latest inputs, oldest first, and then a matrix for each value head."""
    whole, own, split = spec.recurrence, spec.state, spec.shard.mixer
    if whole is None or own is None:
        return []
    keys, values = split.part(whole.key_heads, "key heads", replicate=True), split.part(whole.value_heads, "heads")
    blocks = []
    for layer in (index for index in spec.own_layers if spec.layer_kinds[index].recurrent):
        for tap in range(own.conv_width - 1):
            for name, heads, floats in (("q", keys, own.keys), ("k", keys, own.keys), ("v", values, own.values)):
                blocks.append(_block(f"inputs.{layer}.{tap}.{name}", heads, 4 * floats))
        blocks.append(_block(f"matrices.{layer}", values, 4 * own.key_dim * own.values))
    return blocks


def _block(name: str, heads: range, size: int) -> Block:
    return Block(name, heads.start, len(heads), size // len(heads))
