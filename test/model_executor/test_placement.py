"""Each rank's device, budget, shards and layers."""

import pytest
from msgspec.structs import replace
from support.checkpoints import tiny_checkpoint
from support.threads import group_of_threads

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import check_model
from ledgerserve.commands.main import dispatch
from ledgerserve.config.parse import make_config
from ledgerserve.model_executor.backends.cuda.graphs import graph_shapes
from ledgerserve.model_executor.distributed import placement
from ledgerserve.model_executor.distributed.placement import Readings, choose_shares, own_config
from ledgerserve.model_executor.distributed.shares import sharded
from ledgerserve.protocol.errors import ConfigError

GIB = 2**30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16}
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=8, **heads)


@pytest.mark.parametrize(
    ("settings", "shares", "is_rough"),
    [
        ({"rank_tp_ratio": "30,17,17"}, (2, 1, 1), False),
        ({"rank_tp_ratio": "auto"}, (2, 1, 1), False),
        ({"rank_tp_ratio": "auto-performance"}, (1, 1, 2), False),
        ({"rank_tp_ratio": [6, 1, 1]}, (6, 1, 1), False),
        ({"rank_tp_ratio": "20,1,1"}, (6, 1, 1), True),
        ({"tp_shards": 8}, (3, 3, 2), False),
    ],
)
def test_shares_are_whole_shards_that_the_model_has(model, settings, shares, is_rough):
    config, readings = make_config({"tp_size": 3} | settings), Readings([32 * GIB, 20 * GIB, 20 * GIB], [0.5, 0.5, 1])
    chosen, warnings = choose_shares(config, config.topology, read_model_spec(model, config), readings)
    assert (chosen, bool(warnings)) == (shares, is_rough)


def test_ranks_with_unlike_shares_have_the_same_graphs(model):
    config = make_config({"tp_size": 3, "chunked_prefill_size": 4096})
    wide, topology = replace(read_model_spec(model, config), hidden_size=5120), config.topology
    first, *others = (graph_shapes(config, sharded(wide, topology, rank, (2, 1, 1))) for rank in topology.rank_infos)
    assert others == [first] * 2


def test_each_rank_gets_its_device_and_its_budget():
    config = make_config({"tp_size": 2, "rank_gpu_id": "2, 0", "rank_gpu_memory_mib": "30,17"})
    own = [own_config(config, rank) for rank in config.topology.rank_infos]
    assert [(one.base_gpu_id, one.memory_budget >> 20) for one in own] == [(2, 30), (0, 17)]


def test_a_faster_stage_gets_more_layers(model, monkeypatch):
    own, measure = placement.own_config, placement._speed

    def unlike(config, rank_info):
        return make_config(settings | {"cpu_threads": 1 + rank_info.rank}) if rank_info.rank else own(config, rank_info)

    settings = {"pp_size": 2, "max_total_tokens": 256, "cpu_threads": 1}
    monkeypatch.setattr("ledgerserve.model_executor.distributed.start.own_config", unlike)
    monkeypatch.setattr(
        placement, "_speed", lambda ops, spec: measure(ops, spec) and (3 if "2 thr" in ops.detail else 1)
    )
    with group_of_threads(make_config(settings), model) as (ranks, _):
        assert ranks[0].info.stage_layers == [2, 6]


def test_a_dry_run_shows_each_unlike_rank(model, capsys):
    flags = "--tp", "2", "--rank-tp-ratio", "auto", "--rank-gpu-memory-mib", "300,100", "--enable-phase-flip"
    assert dispatch(["serve", str(model), *flags, "--dry-run"], "ledgerserve") == 0
    out = capsys.readouterr().out
    assert "TP 2 (3 + 1 shards), flipping to PP 2 (6 + 2 layers)" in out and "Rank 1\n" in out
    with pytest.raises(ConfigError, match=r"--page-size 8.*--enable-phase-flip.*multiple of 16"):
        dispatch(["serve", str(model), *flags, "--page-size", "8", "--dry-run"], "ledgerserve")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_phase_flip": True}, "--enable-phase-flip.*--tp-size 2 or more"),
        ({"tp_size": 2, "enable_phase_flip": True, "pp_size": 2}, "--enable-phase-flip cannot go with --pp-size 2"),
        ({"tp_size": 2, "enable_phase_flip": True, "enable_hierarchical_cache": True}, "flip.*--enable-hierarchical"),
        ({"phase_flip_policy": "manual"}, "--phase-flip-policy.*--enable-phase-flip"),
        ({"tp_size": 3, "rank_tp_ratio": "2,1"}, "--rank-tp-ratio '2,1' does not suit --tp-size 3"),
        ({"tp_size": 2, "rank_tp_ratio": "2,0"}, "at least 1"),
        ({"tp_size": 4, "tp_shards": 2}, "--tp-shards 2 leaves a rank"),
        ({"tp_size": 2, "rank_gpu_id": "1,1"}, "two ranks of a replica on one GPU"),
        ({"tp_size": 2, "rank_gpu_memory_mib": "9,9", "memory_budget": "1GiB"}, "both set the budget"),
        ({"tp_shards": 3}, "among 3 shards. Give a --tp-shards"),
        ({"tp_size": 16, "enable_phase_flip": True}, "--enable-phase-flip with --tp-size 16 is more than"),
    ],
)
def test_what_cannot_work_is_refused(model, settings, message):
    with pytest.raises(ConfigError, match=message):
        config = make_config(settings)
        check_model(config, read_model_spec(model, config))
