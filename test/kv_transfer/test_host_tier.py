import pytest
from support.workers import random_tokens

from ledgerserve.config.parse import make_config
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.host_tier import GIB, Claim, host_bytes, host_ratio
from ledgerserve.model_executor.host_memory import available_bytes
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.background import Background
from ledgerserve.runtime.stack import running_models

AUTOMATIC = Config(enable_hierarchical_cache=True)


def gpu(machine="a", available=440, pool=173):
    return Claim(machine, available * GIB, pool * GIB, dedicated=True)


def shares(config, claims):
    return [host_bytes(config, claim, claims) / GIB for claim in claims]


def test_four_ranks_share_half_of_their_machine():
    assert shares(AUTOMATIC, [gpu()] * 4) == [55] * 4


def test_only_neighbours_count_and_the_lowest_reading_holds():
    assert shares(AUTOMATIC, [gpu("a"), gpu("b"), gpu("a", available=400)]) == [100, 220, 100]


def test_with_room_to_spare_it_is_twice_the_pool():
    assert shares(AUTOMATIC, [gpu(pool=10)] * 2) == [20, 20]


def test_pools_in_host_memory_are_not_counted_as_available():
    assert shares(AUTOMATIC, [Claim("a", 16 * GIB, 4 * GIB, dedicated=False)] * 2) == [2, 2]
    assert shares(AUTOMATIC, [Claim("a", 3 * GIB, 4 * GIB, dedicated=False)]) == [0]


def test_several_models_share_half_of_the_machine_whether_or_not_the_earlier_tiers_show_as_taken():
    pinned = [Claim("a", (480 - 80 * earlier) * GIB, 173 * GIB, True, 3, earlier) for earlier in range(3)]
    assert [shares(AUTOMATIC, [claim] * 2) for claim in pinned] == [[40, 40]] * 3
    lazy = [Claim("a", 16 * GIB, 4 * GIB, False, 3, earlier) for earlier in range(3)]
    assert [shares(AUTOMATIC, [claim]) for claim in lazy] == [[2]] * 3


def test_an_explicit_size_must_fit_for_all_models_together():
    config = Config(enable_hierarchical_cache=True, hicache_ratio=1.0)
    with pytest.raises(ConfigError, match=r"asks for 519.0 GiB over the 3 ranks of 3 models on a, but only 440.0"):
        shares(config, [Claim("a", 440 * GIB, 173 * GIB, True, 3)])
    assert shares(config, [Claim("a", 200 * GIB, 173 * GIB, True, 3, 2)]) == [173]


def test_a_server_tells_each_model_of_the_others(checkpoint):
    """Either tier alone would fit."""
    settings = {"memory_budget": "24MiB", "enable_hierarchical_cache": True, "hicache_size": 0.7e-9 * available_bytes()}
    configs = [make_config(settings | {"model_path": checkpoint("llama", seed)}) for seed in (0, 1)]
    with pytest.raises(ConfigError, match="over the 2 ranks of 2 models"):
        Background(lambda: running_models(configs)).close()


def test_the_poorest_rank_of_a_group_decides():
    claims = [gpu("a", pool=100), gpu("b", available=100, pool=100)]
    assert host_ratio(AUTOMATIC, claims, claims) == 0.5


@pytest.mark.parametrize(("settings", "share"), [({"hicache_size": 100}, 100e9 / GIB), ({"hicache_ratio": 0.5}, 86.5)])
def test_an_explicit_size_is_taken_as_given(settings, share):
    assert shares(Config(enable_hierarchical_cache=True, **settings), [gpu()] * 4) == [share] * 4


def test_a_size_that_the_machine_cannot_hold_is_refused():
    with pytest.raises(ConfigError, match=r"--hicache-ratio asks for 692.0 GiB over the 4 ranks on a, but only 440.0"):
        shares(Config(enable_hierarchical_cache=True, hicache_ratio=1.0), [gpu()] * 4)


def test_one_budget_covers_pages_lanes_and_states(local, checkpoint):
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(checkpoint("llama"))}
    server = local("qwen3_5_text", enable_hierarchical_cache=True, hicache_size=0.01, max_mamba_cache_size=8, **draft)
    info, pools = server.worker.info, server.report.stats.pools
    taken = pools["host"].capacity * info.kv_bytes_per_token + pools["host_state"].capacity * info.state_bytes
    assert 0.98e7 < taken <= 1e7


def test_a_share_of_nothing_means_no_tier_and_a_warning(local):
    server = local(enable_hierarchical_cache=True, hicache_size=1e-6)
    assert "Running without the host tier: a rank's share of memory, 1000 bytes" in server.tiers.warnings[0]
    assert "host" not in server.report.stats.pools
    assert len(server.generate(random_tokens(40)).tokens) == 12


def test_a_flush_empties_the_host_tier_too(local):
    server = local(enable_hierarchical_cache=True)
    server.generate(random_tokens(100))
    assert server.report.stats.pools["host"].cached == 96
    server.flush()
    assert server.generate(random_tokens(100)).started.cached_tokens == 0


def test_pages_that_the_back_end_cannot_copy_are_refused(local):
    with pytest.raises(ConfigError, match="--page-size 8"):
        local(enable_hierarchical_cache=True, page_size=8)
