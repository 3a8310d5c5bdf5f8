import random

from ledgerserve.controller.budget import Prices, Shape
from ledgerserve.protocol.maintenance import Footprint


def test_pools_fill_a_budget_on_the_fullest_rank_and_keep_their_floor():
    for rng in map(random.Random, range(2000)):
        kv, recurrent = rng.choice([(1, 0), (1, 1), (0, 1)])
        sizes = [(kv * rng.randint(1, 50), recurrent * rng.randint(1, 500))]
        sizes += [(rng.randint(0, 50), 0), (0, rng.randint(1, 500))] * (kv and recurrent and rng.randint(0, 1))
        ranks = frozenset(Footprint(rng.randint(1, 999), rng.randint(0, 99), *size) for size in sizes if any(size))
        prices = Prices(ranks, Shape(rng.randint(1, 300), recurrent * rng.randint(1, 30)))
        least = Shape(rng.randint(1, 300), recurrent * rng.randint(1, 30))
        budget = prices.of(least) + rng.choice([0, rng.randint(0, 30_000)])
        shape = prices.fit(budget, least)
        assert shape == shape.at_least(least)
        assert prices.of(shape) <= budget < prices.of(Shape(shape.pages + kv, shape.states + (not kv)))
        assert prices.of(prices.fit(prices.of(prices.first), Shape(1, recurrent))) == prices.of(prices.first)
