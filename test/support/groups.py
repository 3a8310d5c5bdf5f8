"""A model whose layers differ in heads and in cache group, for the back ends' tests."""

import numpy as np
import torch
from msgspec.structs import replace
from support.operations import ints, randn

from ledgerserve.model_executor.backends.ops import Attention, Batch, Rotary
from ledgerserve.protocol.groups import WINDOW, Window

SIZE, PAGES = 21, 12
LAYERS = {"heads": 4, "kv_heads": 2, "head_dim": 64, "window": SIZE}, {"heads": 3, "kv_heads": 1, "head_dim": 128}


def two_groups(spec):
    layer = spec.layers[0]
    layers = tuple(replace(layer, mixer=replace(layer.mixer, **fields)) for fields in LAYERS)
    return replace(spec, layers=layers, window=Window(SIZE))


def attend_in_both(ops, spec, stale=None):
    """Two sequences through both layers. With `stale`, that page takes the place of those before the window."""
    rotary, results = Rotary(ops.vector(0.8 ** torch.arange(16)), 1.0), []
    for group in spec.groups:
        ops.allocate_kv(PAGES + 1, group)
        for pool in ops.kv_pools(group):
            pool.fill_(255)
    for row, (shape, mixer) in enumerate(zip(spec.kv, spec.attention_layers.values(), strict=True)):
        table = np.stack([np.random.default_rng(seed).permutation(PAGES).reshape(2, -1) for seed in spec.groups])
        layer = Attention(row, rotary, None, None, 0.0, 0.1, mixer.window, heads=mixer.heads)
        width, starts = (mixer.heads + 2 * shape.kv_heads) * shape.head_dim, ints([0, 0])
        run = ops.compile(lambda width=width, layer=layer: ops.attention(ops.fed(width), layer))
        for counts in map(ints, ([52, 3], [1, 36], [20, 1], [1, 1])):
            for slot, start in enumerate(starts.tolist() if stale else ()):
                table[WINDOW, slot, : spec.window.oldest(start) // 16] = stale
            fed = ops.upload(randn(counts.sum(), width).half().float().numpy())
            batch = Batch(ints([0] * len(fed)), ints([0, 1]), starts, counts, ints([]), ints(table), fed=fed)
            results.append(run(batch).float().cpu().flatten().clone())
            starts = starts + counts
    return torch.cat(results)
