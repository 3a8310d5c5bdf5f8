"""Paged attention on the cpu back end, for each instruction set and type of KV. The pool begins full of NaN."""

import random
from dataclasses import dataclass, field, replace

import pytest
import torch
from support.operations import ISAS, assert_near, assert_same_bits, batch_of, cpu, ints, randn, reference, run_sequences

from ledgerserve.architectures.layers import QueryScaling
from ledgerserve.model_executor.backends.cpu.replay import SLICE_TOKENS
from ledgerserve.model_executor.backends.ops import Attention, Rotary
from ledgerserve.protocol.errors import ConfigError

KV_ERRORS = {"float32": 5e-5, "int16": 5e-3, "fp8_e4m3": 0.6}  # As a share of the result's typical size.
POOL_TOKENS = 3072


@dataclass(frozen=True)
class Case:
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 32
    pairs: int = 16
    page_size: int = 16
    normed: bool = False
    window: int = 0
    first_position: int = 0
    gated: bool = False
    sinks: bool = False
    options: dict = field(default_factory=dict)  # Of `Attention`.

    @property
    def width(self):
        return (self.heads * (1 + self.gated) + 2 * self.kv_heads) * self.head_dim

    @property
    def shape(self):
        return {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}

    def backend(self, isa="auto", kv="auto", threads=1):
        ops = cpu(isa, threads, shape=self.shape, page_size=self.page_size, kv_cache_dtype=kv)
        ops.allocate_kv(POOL_TOKENS // self.page_size)
        ops._kv.lines(0).fill(0xFF)
        return ops

    def reference(self):
        ops = reference(self.shape, page_size=self.page_size)
        ops.allocate_kv(POOL_TOKENS // self.page_size)
        return ops

    def compile(self, ops, **options):
        rotary = Rotary(ops.vector(0.7 ** torch.arange(self.pairs)), 1.1)
        norms = [ops.vector(1 + randn(self.head_dim, seed=seed) / 4) if self.normed else None for seed in (1, 2)]
        layer = Attention(
            0,
            rotary,
            *norms,
            1e-5,
            0.9 / self.head_dim**0.5,
            self.window,
            self.first_position,
            self.gated,
            heads=self.heads,
            sinks=ops.vector(torch.linspace(-4, 6, self.heads)) if self.sinks else None,
            **self.options,
        )
        return ops.compile(lambda: ops.attention(ops.fed(self.width), layer, **options))

    def page_table(self, slots, seed=0):
        pages = POOL_TOKENS // self.page_size
        return ints(random.Random(seed).sample(range(pages), pages // slots * slots)).reshape(1, slots, -1)


CASES = {
    "plain": Case(),
    "tiny odd heads, odd pages": Case(heads=7, kv_heads=7, head_dim=10, pairs=5, page_size=7),
    "pages of one, no rotation": Case(heads=13, kv_heads=1, head_dim=24, pairs=0, page_size=1),
    "wide gated heads, partly turned": Case(2, 1, 256, pairs=20, page_size=48, normed=True, gated=True),
    "short window": Case(window=5),
    "window over a block": Case(window=150, page_size=4),
    "late first position": Case(first_position=141),
    "widest heads, normed values": Case(2, 1, 512, pairs=64, normed=True, options={"value_norm": True}),
    "sinks and a window": Case(window=140, sinks=True),
    "a cap, scaled queries, chunks": Case(
        options={"cap": 2.0, "chunk": 137, "query_scaling": QueryScaling(0.3, 50, 1)}
    ),
}
every_kernel = pytest.mark.parametrize(("isa", "kv"), [(isa, kv) for isa in ISAS for kv in KV_ERRORS])


@every_kernel
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_reference_with_the_same_bits_however_it_is_cut(isa, kv, case):
    sequences = [randn(length, case.width) for length in (300, 129, 1)]
    for sequence in sequences:
        sequence[: case.first_position] = torch.nan  # What no token may see.
    table = case.page_table(3)
    ours = torch.cat(run_sequences(case.compile(case.backend(isa, kv)), sequences, table, [300]))
    expected = torch.cat(run_sequences(case.compile(case.reference()), sequences, table, [300]))
    assert_near(ours, expected, KV_ERRORS[kv])
    assert (ours - expected).norm() < expected.norm() * KV_ERRORS[kv] / 10
    case = replace(case, page_size=3 if case.page_size == 16 else 16)
    run = case.compile(case.backend(isa, kv, threads=3))
    assert_same_bits(torch.cat(run_sequences(run, sequences, case.page_table(3, 1), [1, 1, 2, 5, 17, 70])), ours)


@every_kernel
@pytest.mark.parametrize("window", [0, 200])
def test_a_shared_prefix_changes_no_bit(isa, kv, window):
    case = Case(window=window)
    prefix, table = randn(272, case.width), case.page_table(6)
    sequences = [torch.cat([prefix, randn(3 + 4 * i, case.width)]) for i in range(6)]
    run = case.compile(case.backend(isa, kv))
    apart = [result[272:] for result in run_sequences(run, sequences, table, [100])]
    table[0, :, :17] = table[0, 0, :17]
    assert_same_bits(torch.cat(run_sequences(run, sequences, table, [1, 4], starts=[272] * 6)), torch.cat(apart))


@pytest.mark.parametrize("outputs", [[], [SLICE_TOKENS], [0, 383, 384, 385, 700]])
def test_only_some_outputs_of_a_sliced_batch(outputs):
    case = Case()
    batch = batch_of(randn(SLICE_TOKENS + 1, case.width), outputs)._replace(page_table=case.page_table(1))
    ours = case.compile(case.backend(), outputs_only=True)(batch)
    assert_same_bits(ours, case.compile(case.backend())(batch)[outputs])


@pytest.mark.parametrize("isa", ISAS)
def test_fp8_is_e4m3(isa):
    """A first token attends only to itself, so its result is its value as stored."""
    case = Case(heads=1, kv_heads=1, head_dim=256)
    x = randn(1, case.width)
    value = x[0, -256:]
    value *= 0.97 ** torch.arange(256)
    value[0] = 100  # It sets the scale, and is stored as 240.
    stored = case.compile(case.backend(isa, "fp8_e4m3"))(batch_of(x))[0]
    scale = 100 * 1.07 / 32767 * 128
    assert_near(stored / scale, (value / scale).to(torch.float8_e4m3fn).float(), 4e-4)


@pytest.mark.parametrize("kv", KV_ERRORS)
def test_pages_can_be_copied_to_other_places_of_another_pool(kv):
    case = Case(page_size=32)
    x, source, target = randn(100, case.width), case.backend(kv=kv), case.backend(kv=kv)
    here, there = case.page_table(1), case.page_table(1, seed=1)
    (expected,) = run_sequences(case.compile(source), [x], here, [100])
    for ours, theirs in zip(source.kv_pools(), target.kv_pools(), strict=True):
        theirs[there[0, 0, :3].tolist()] = ours[here[0, 0, :3].tolist()]
    assert sum(pool.numel() for pool in source.kv_pools()) == POOL_TOKENS * source.kv_bytes_per_token
    assert_same_bits(run_sequences(case.compile(target), [x], there, [100], starts=[96])[0], expected[96:])


def test_layers_that_differ_only_in_their_chunks_share_no_plan():
    def run(ops):
        layer = Attention(0, Rotary(ops.vector(torch.ones(4)), 1.0), None, None, 0.0, 0.2, heads=6)
        layers = [layer, *(replace(layer, chunk=chunk, stores=False) for chunk in (8, 5))]

        def forward():
            x = ops.fed(320)
            return ops.join(*(ops.attention(ops.columns(x, 0, 320 if one.stores else 192), one) for one in layers))

        return ops.compile(forward)(batch_of(randn(14, 320)))

    assert_near(run(Case().backend()), run(Case().reference()), KV_ERRORS["float32"])


def test_refusals():
    with pytest.raises(ConfigError, match=r"--page-size 4 .* multiple of 16"):
        Case(page_size=4).backend().kv_pools()
    with pytest.raises(ConfigError, match=r"--kv-cache-dtype bfloat16.*int16"):
        cpu(kv_cache_dtype="bfloat16")
    for head_dim in (33, 514):
        with pytest.raises(ConfigError, match=f"{head_dim} elements. Use --kernel-backend reference"):
            cpu(shape={"head_dim": head_dim})
