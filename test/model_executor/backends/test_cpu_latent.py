"""Latent attention and its indexer on the cpu back end, for each instruction set and type of KV."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
from support.operations import ISAS, assert_near, assert_same_bits, batch_of, cpu, ints, randn, reference, run_sequences

from ledgerserve.architectures.layers import IndexerSpec, LatentSpec, NormSpec, QueryScaling
from ledgerserve.architectures.rope import Rope
from ledgerserve.model_executor.backends.cpu.replay import SLICE_TOKENS
from ledgerserve.model_executor.backends.ops import Indexer, Latent, Rotary

KV_ERRORS = {"float32": 5e-5, "int16": 1e-2, "fp8_e4m3": 0.6}  # As a share of the result's typical size.
POOL_TOKENS = 1536
INDEX_HEADS, INDEX_DIM = 37, 22
every_kernel = pytest.mark.parametrize(("isa", "kv"), [(isa, kv) for isa in ISAS for kv in KV_ERRORS])


@dataclass(frozen=True)
class Case:
    heads: int = 4
    rank: int = 64
    turning: int = 16
    page_size: int = 16
    budget: int = 0
    first_position: int = 0
    scaling: QueryScaling | None = None
    plain, values = 24, 20

    @property
    def widths(self):
        """Of a fed row's parts: the queries and keys of attention, and then those of the indexer."""
        own = self.heads * (self.plain + self.turning), self.rank + self.turning
        return *own, INDEX_HEADS * INDEX_DIM, INDEX_DIM + INDEX_HEADS

    def backend(self, isa="auto", kv="auto", threads=1):
        """With no `isa`, the reference."""
        sizes = {"rank": self.rank, "query_rank": 1, "plain_dim": self.plain, "value_dim": self.values}
        rope, indexer = Rope(original_max_position_embeddings=1), IndexerSpec(INDEX_HEADS, INDEX_DIM)
        shape = LatentSpec(self.heads, 1, self.turning, rope, **sizes, norm=NormSpec(1e-5), indexer=indexer)
        if isa is None:
            ops = reference(shape, page_size=self.page_size)
        else:
            ops = cpu(isa, threads, shape=shape, page_size=self.page_size, kv_cache_dtype=kv)
        ops.allocate_kv(POOL_TOKENS // self.page_size)
        for row in range(3):
            ops._host_kv.lines(row).fill(0xFF)  # NaN.
        return ops

    def compile(self, ops, **options):
        shared = {"norm_eps": 1e-5, "first_position": self.first_position}
        shared["rotary"] = Rotary(ops.vector(0.7 ** torch.arange(self.turning // 2)), 1.1)
        absorb, expand = randn(self.heads, self.rank, self.plain), randn(self.heads, self.values, self.rank)
        absorb, expand = (ops.expert_matrix(self.heads, one / self.rank**0.5, None) for one in (absorb, expand))
        norms = [ops.vector(1 + randn(size, seed=at) / 4) for at, size in enumerate((self.rank, INDEX_DIM, INDEX_DIM))]
        own = {"absorb": absorb, "expand": expand, "query_scaling": self.scaling}
        layer = Latent(layer=0, heads=self.heads, norm=norms[0], scale=0.2, **own, **shared)
        indexer = Indexer(layer=2, heads=INDEX_HEADS, norm=norms[1], norm_bias=norms[2], budget=self.budget, **shared)

        def forward():
            x, widths = ops.fed(sum(self.widths)), self.widths
            parts = [ops.columns(x, sum(widths[:i]), sum(widths[: i + 1])) for i in range(4)]
            chosen = ops.choose_positions(*parts[2:], indexer) if self.budget else None
            return ops.latent_attention(*parts[:2], layer, chosen, **options)

        return ops.compile(forward)

    def page_table(self, slots, seed=0):
        pages = POOL_TOKENS // self.page_size
        return ints(random.Random(seed).sample(range(pages), pages // slots * slots)).reshape(1, slots, -1)

    def run(self, sequences, ops, chunks=(300,), seed=0):
        return torch.cat(run_sequences(self.compile(ops), sequences, self.page_table(len(sequences), seed), chunks))


CASES = {
    "the widest rows": Case(heads=1, rank=512, turning=22),
    "odd sizes and pages": Case(heads=35, rank=22, turning=6, page_size=7),
    "a late first position, scaled queries": Case(heads=3, first_position=141, scaling=QueryScaling(0.3, 50)),
    "a small budget": Case(heads=35, budget=5, page_size=1),
    "a budget over a block": Case(budget=150, first_position=1),
}


@every_kernel
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_reference_with_the_same_bits_however_it_is_cut(isa, kv, case):
    sequences = [randn(length, sum(case.widths)) for length in (270, 129, 1)]
    for sequence in sequences:
        sequence[: case.first_position] = torch.nan  # What no token may see.
    ours, expected = (case.run(sequences, ops) for ops in (case.backend(isa, kv), case.backend(None)))
    if not case.budget or kv == "float32":
        assert_near(ours, expected, KV_ERRORS[kv])
    else:  # Rounded keys change a few choices.
        errors = (ours - expected).norm(dim=1) / expected.norm(dim=1).mean()
        assert errors.quantile(0.9 if kv == "int16" else 0.5) < KV_ERRORS[kv] / 4
    # With more threads than tokens, they share a token's blocks.
    case = replace(case, page_size=3 if case.page_size == 16 else 16)
    assert_same_bits(case.run(sequences, case.backend(isa, kv, threads=3), [1, 1, 2, 5, 17, 70], seed=1), ours)


@pytest.mark.parametrize("isa", [*ISAS, None])
def test_the_lower_position_wins_a_tie(isa):
    """With no weights all scores are 0, so what comes after the budget is never seen."""
    case = Case(budget=9)
    x = randn(200, sum(case.widths))
    x[:, -INDEX_HEADS:] = 0
    other = x.clone()
    other[9:, case.widths[0] :][:, : case.rank] += 1
    assert_same_bits(case.run([other], case.backend(isa), [50]), case.run([x], case.backend(isa), [50]))


@pytest.mark.parametrize("outputs", [[], [0, 383, 384, 385, SLICE_TOKENS]])
@pytest.mark.parametrize("case", [Case(), Case(budget=7)], ids=["dense", "sparse"])
def test_only_some_outputs_of_a_sliced_batch(case, outputs):
    batch = batch_of(randn(SLICE_TOKENS + 1, sum(case.widths)), outputs)._replace(page_table=case.page_table(1))
    ours = case.compile(case.backend(), outputs_only=True)(batch)
    assert_same_bits(ours, case.compile(case.backend())(batch)[outputs])


@pytest.mark.parametrize("kv", KV_ERRORS)
@pytest.mark.parametrize("page_size", [5, 32])
def test_pages_can_be_moved(kv, page_size):
    case = Case(page_size=page_size, budget=40)
    x, ops, (here, there) = randn(170, sum(case.widths)), case.backend(kv=kv), case.page_table(2)[0]
    run, pages = case.compile(ops), 160 // page_size
    (expected,) = run_sequences(run, [x], here[None, None], [170])
    ops.move_pages(dict(zip(here[:pages].tolist(), there[:pages].tolist(), strict=True)))
    assert_same_bits(run_sequences(run, [x], there[None, None], [170], starts=[160])[0], expected[160:])
