import random

from ledgerserve.controller.budget import MemoryCost, PoolSizes
from ledgerserve.protocol.maintenance import Footprint


def test_pools_fill_a_budget_on_the_fullest_rank_and_keep_their_floor():
    for rng in map(random.Random, range(2000)):
        kv, recurrent = rng.choice([(1, 0), (1, 1), (0, 1)])
        sizes = [(kv * rng.randint(1, 50), recurrent * rng.randint(1, 500))]
        sizes += [(rng.randint(0, 50), 0), (0, rng.randint(1, 500))] * (kv and recurrent and rng.randint(0, 1))
        ranks = frozenset(Footprint(rng.randint(1, 999), rng.randint(0, 99), *size) for size in sizes if any(size))
        cost = MemoryCost(ranks, PoolSizes(rng.randint(1, 300), recurrent * rng.randint(1, 30)))
        least = PoolSizes(rng.randint(1, 300), recurrent * rng.randint(1, 30))
        budget = cost.of(least) + rng.choice([0, rng.randint(0, 30_000)])
        shape = cost.fit(budget, least)
        assert shape == shape.at_least(least)
        assert cost.of(shape) <= budget < cost.of(PoolSizes(shape.pages + kv, shape.states + (not kv)))
        assert cost.of(cost.fit(cost.of(cost.first), PoolSizes(1, recurrent))) == cost.of(cost.first)
