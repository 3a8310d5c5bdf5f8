import random

from ledgerserve.controller.budget import MemoryCost
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import Footprint


def test_pools_fill_a_budget_on_the_fullest_rank_and_keep_their_floor():
    for rng in map(random.Random, range(3000)):
        kv, windowed, recurrent = rng.choice([(1, 0, 0), (1, 0, 1), (0, 0, 1), (1, 1, 0), (0, 1, 0), (1, 1, 1)])
        units = [PoolSizes(kv * rng.randint(1, 50), windowed * rng.randint(1, 250), recurrent * rng.randint(1, 500))]
        for _ in range(rng.choice([0, 2])):  # Stages that lack some of the groups.
            units.append(PoolSizes(*(rng.choice([0, rng.randint(0, 2 * size)]) for size in units[0])))
        ranks = frozenset(Footprint(rng.randint(1, 999), rng.randint(0, 99), unit) for unit in units)
        window = windowed * rng.randint(4, 40)
        pages = rng.randint(window + 1, 300)
        first = PoolSizes(pages, windowed * rng.randint(window, pages), recurrent * rng.randint(1, 30))
        cost = MemoryCost(ranks, first, window)
        least = PoolSizes(rng.randint(1, 300), windowed * rng.randint(0, 60), recurrent * rng.randint(1, 30))
        budget = cost.of(least) + rng.choice([0, rng.randint(0, 30_000)])
        sizes = cost.fit(budget, least)
        assert sizes == sizes.at_least(least) and sizes.window_pages >= min(sizes.pages, window)
        assert cost.of(sizes) <= budget < cost.of(PoolSizes(*(count + 1 for count in sizes)))
        assert not kv or budget < cost.of(sizes._replace(pages=sizes.pages + 1))
        assert cost.of(cost.fit(cost.of(first), PoolSizes(1, 0, recurrent))) == cost.of(first)
