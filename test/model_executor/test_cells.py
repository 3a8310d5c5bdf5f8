"""With one number of shards, the bits depend neither on the ranks that hold them nor on flips."""

import functools
import random

import pytest
from support.adapters import EVERYTHING, WITH_SLOTS, random_adapter, registered
from support.checkpoints import tiny_checkpoint
from support.flips import FlippingEngine
from support.images import picture, prompt_of, seeing_checkpoint
from support.quantized import quantized_checkpoint
from support.speculation import Engine, blurred_copy, tiny_head, totals
from support.workers import random_tokens

from ledgerserve.architectures.grid import Grid
from ledgerserve.model_executor.flip.area import Areas
from ledgerserve.protocol.maintenance import Flip, LoadWeights, Release, Restore
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling, pack_biases

SMALL = {"dist_timeout": 4, "chunked_prefill_size": 24, "max_total_tokens": 512}
FEW_TOKENS = pack_biases({40: 50.0, 41: 50.0})  # So that drafts are often right.


def load(new_tokens=7, **settings):
    rules = {"temperature": 1.0, "seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
    return [
        SequenceRequest(
            tokens=random_tokens(20) + random_tokens(own, seed=own),
            max_new_tokens=new_tokens,
            sampling=Sampling(logprobs=True, top_logprobs=2, **settings, **more),
            score_from=score_from,
        )
        for own, more, score_from in ((50, {}, None), (3, rules, None), (31, {}, 5))
    ]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def checkpoint(kind, **config):
        return tiny_checkpoint(tmp_path_factory.mktemp(kind), kind, **config)

    return checkpoint


def served(engine, sequences):
    with engine:
        return engine.serve(*sequences)


def test_any_number_of_ranks_gives_the_bits_of_one_shard_each(checkpoint):
    folder, settings = checkpoint("llama", num_hidden_layers=3), SMALL
    expected = served(Engine(folder, tp_size=4, **settings), load())
    for ranks in {}, {"tp_size": 3}, {"tp_size": 2, "rank_tp_ratio": "1,3"}, {"tp_size": 2, "pp_size": 2}:
        assert served(Engine(folder, tp_shards=4, **ranks, **settings), load()) == expected, ranks
    assert served(Engine(folder, **settings), load()) != expected


@pytest.mark.parametrize(
    ("kind", "shards", "settings"),
    [
        ("minimax_m2", 4, {}),  # A norm over all heads.
        ("granitemoehybrid", 4, {}),  # Mamba2, with a norm across shards.
        ("qwen3_next", 2, {}),
        ("nemotron_h", 2, {}),  # Layers of one part.
        ("gemma4", 2, {}),  # Windows, two sizes of head, and experts beside an MLP.
        ("gpt_oss", 2, {"ep_size": 2}),
        ("glm_moe_dsa", 4, {}),  # Latent attention, with a shared indexer.
    ],
)
def test_each_kind_of_layer_on_one_rank_and_with_a_flip_after_every_step(checkpoint, kind, shards, settings):
    folder, settings = checkpoint(kind), SMALL | settings | {"tp_shards": shards}
    expected = served(Engine(folder, **settings), load())
    engine = FlippingEngine(folder, tp_size=2, rank_tp_ratio="3,1" if shards == 4 else None, **settings)
    assert served(engine, load()) == expected and engine.scheduler.phase.flips >= engine.scheduler.steps - 1
    assert all(reply.ending[0] == "length" for reply in expected)


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE3", "NEXTN"])
def test_speculation_and_retractions_hold_across_flips(checkpoint, tmp_path, algorithm, every):
    own_head = algorithm in ("NGRAM", "NEXTN")
    folder = checkpoint("qwen3_next", mtp="random") if own_head else checkpoint("llama", num_hidden_layers=8)
    draft = None if own_head else blurred_copy(folder, tmp_path) if algorithm == "STANDALONE" else tiny_head(tmp_path)
    settings, sequences = SMALL | {"tp_shards": 2, "max_total_tokens": 176}, load(40, logit_bias=FEW_TOKENS)
    expected = served(Engine(folder, **settings), sequences)
    replies = served(FlippingEngine(folder, algorithm, draft, steps=3, tp_size=2, every=every, **settings), sequences)
    proposed, accepted = totals(replies)
    assert replies == expected and any(reply.finished.retractions for reply in replies)
    assert proposed and (accepted or algorithm == "EAGLE3")


def test_a_head_that_followed_in_pp_proposes_what_it_would_have_in_tp(checkpoint):
    folder, (sequence, *_) = checkpoint("qwen3_next", mtp="random"), load(30, logit_bias=FEW_TOKENS)
    settings = SMALL | {"steps": 1, "tp_size": 2}
    (fixed,) = served(Engine(folder, "NEXTN", **settings), [sequence])
    (flipped,) = served(FlippingEngine(folder, "NEXTN", every=2, **settings), [sequence])
    both = fixed.proposals.keys() & flipped.proposals.keys()
    assert len(both) > 3 and all(fixed.proposals[known] == flipped.proposals[known] for known in both)


@pytest.mark.parametrize("recipe", ["mixed", "gptq act-order"])
def test_quantized_weights_flip(tmp_path, recipe):
    folder = quantized_checkpoint(tmp_path, recipe, intermediate_size=128)
    assert served(FlippingEngine(folder, tp_size=2, **SMALL), load()) == served(
        Engine(folder, tp_shards=2, **SMALL), load()
    )


def test_adapters_flip(checkpoint, tmp_path):
    folder, sequences, settings = checkpoint("llama"), load(), SMALL | WITH_SLOTS
    sequences[1].adapter = registered(random_adapter(tmp_path, folder, target_modules=EVERYTHING), folder)
    expected = served(Engine(folder, tp_shards=2, **settings), sequences)
    assert served(FlippingEngine(folder, tp_size=2, **settings), sequences) == expected
    assert expected[1] != served(Engine(folder, tp_shards=2, **settings), load())[1]


def test_images_flip(tmp_path):
    folder = seeing_checkpoint(tmp_path, "qwen2_5_vl")
    tokens, images = prompt_of(folder, [5] * 30, picture(), [6] * 9)
    sequences = [SequenceRequest(tokens=tokens, images=images, max_new_tokens=5, sampling=Sampling(logprobs=True))]
    expected = served(Engine(folder, tp_shards=2, **SMALL), sequences)
    assert served(FlippingEngine(folder, tp_size=2, **SMALL), sequences) == expected and len(expected[0].tokens) == 5


def test_if_one_rank_cannot_flip_none_does(checkpoint):
    with FlippingEngine(checkpoint("llama"), tp_size=2, **SMALL) as engine:
        expected, second = engine.serve(*load()), engine.ranks[1].group_worker
        engine.reach_tp()
        second.maintainer.maintain(Release(parts := frozenset(["weights"])))
        assert engine.maintain(Flip("pp")).refusal and not any(one.group_worker.shard.is_piped for one in engine.ranks)
        second.maintainer.maintain(Restore(parts))
        assert engine.serve(*load()) == expected


def test_weights_that_woke_or_were_replaced_still_flip(checkpoint):
    first, second = checkpoint("llama"), checkpoint("llama", seed=1)
    with FlippingEngine(first, tp_size=2, **SMALL) as engine:
        parts, expected = frozenset(["weights"]), engine.serve(*load())
        engine.reach_tp()
        assert engine.maintain(Release(parts)).refusal is None
        assert "released" in engine.maintain(Flip("pp")).refusal
        assert engine.maintain(Restore(parts)).refusal is None and engine.serve(*load()) == expected
        engine.reach_tp()
        assert engine.maintain(LoadWeights(str(second))).refusal is None
        engine.scheduler.flush()
        assert engine.serve(*load()) == served(Engine(second, tp_shards=2, **SMALL), load()) != expected


@pytest.mark.parametrize("seed", range(20))
def test_the_rounds_of_a_flip_bring_each_block_to_its_place_within_their_limit(seed):
    rng = random.Random(seed)
    ranks = range(rng.randint(2, 4))
    grid = Grid(*(tuple(rng.randint(1, 4) for _ in ranks) for _ in range(2)))
    cells = [cell for rank in ranks for cell in grid.cells(rank, "tp")]
    areas, most = Areas(grid, {cell: rng.choice([300, 2000, 5000]) for cell in cells}), rng.choice([1, 3, 50])

    def contents(layout):
        extents = ((rank, *entry) for rank in ranks for entry in areas.extents(rank, layout).items())
        return {(rank, block): (cell, block - extent.start) for rank, cell, extent in extents for block in extent}

    memory = contents("tp")
    for to in "pp", "tp":
        for moves in areas.rounds(to, most):
            assert all(
                [rank for rank, _ in side].count(one) <= most for side in (moves, moves.values()) for one in ranks
            )
            memory |= {target: memory[source] for target, source in moves.items()}
        assert contents(to).items() <= memory.items() and all(block < areas.blocks(rank) for rank, block in memory)
