"""The numbering of ranks, and the scale-out flags that cannot go together."""

import re
from pathlib import Path

import pytest
from support.checkpoints import tiny_checkpoint

import ledgerserve
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import check_model
from ledgerserve.config.rules import check_config
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.launch import Launch
from ledgerserve.runtime.nodes.agreement import differences, facts

NODES = {"nnodes": 2, "dist_init_addr": "[::1]:5000"}


@pytest.mark.parametrize(
    "flags", [{"dp_size": 2, "enable_dp_attention": True}, {"attn_dp_size": 2}], ids=["switch", "one flag"]
)
def test_each_attention_group_has_one_leader_whichever_node_it_is_on(flags):
    topology = Config(tp_size=4, **NODES, **flags).topology
    assert [(rank_info.node, rank_info.dp_rank, rank_info.leads) for rank_info in topology.rank_infos] == [
        (0, 0, True),
        (0, 0, False),
        (1, 1, True),
        (1, 1, False),
    ]


def test_only_config_reads_the_flags_that_make_the_topology():
    flags = re.compile(r"config\.([tpde]p_size|attn_dp_size|enable_dp_attention|pp_layer_partition|nnodes)\b")
    package = Path(ledgerserve.__file__).parent
    readers = {path.relative_to(package).parts[0] for path in package.rglob("*.py") if flags.search(path.read_text())}
    assert readers == {"config"}


def test_a_stage_stays_on_one_node_where_it_can():
    topology = Config(dp_size=2, pp_size=2, tp_size=2, **NODES | {"nnodes": 4}).topology
    assert [(rank_info.node, rank_info.local, rank_info.stage) for rank_info in topology.group(1)] == [
        (2, 0, 0),
        (2, 1, 0),
        (3, 0, 1),
        (3, 1, 1),
    ]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"enable_dp_attention": True, "dp_size": 2, "tp_size": 3}, "--dp-size 2 cannot split --tp-size 3"),
        ({"attn_dp_size": 2, "dp_size": 2, "tp_size": 2}, "--attn-dp-size 2 cannot go with --dp-size 2"),
        ({"attn_dp_size": 2, "tp_size": 2, "pp_size": 2}, "--attn-dp-size 2 cannot go with --pp-size 2"),
        ({"ep_size": 2}, "--ep-size 2 cannot split --tp-size 1"),
        ({"ep_size": 4, "tp_size": 6}, "--ep-size 4 cannot split --tp-size 6"),
        ({"ep_size": 2, "tp_size": 2}, "--ep-size 2 shares out experts, and this model has none"),
        ({"dp_size": 1024, "tp_size": 2}, "2048 ranks"),
        ({"load_balance_method": "follow_bootstrap_room"}, "needs --disaggregation-mode"),
        ({"load_balance_method": "cache_aware", "disable_radix_cache": True}, "--disable-radix-cache"),
        ({"pp_layer_partition": "1,1"}, "does not suit --pp-size 1"),
        ({"pp_layer_partition": "2,0", "pp_size": 2}, "at least 1"),
        ({"pp_layer_partition": "2,1", "pp_size": 2}, "adds up to 3 layers, and the model has 2"),
        ({"pp_size": 3}, "more than the model's 2 layers"),
        ({"node_rank": 1}, "less than --nnodes 1"),
        ({"tp_size": 3, **NODES}, "cannot share evenly the 3 ranks"),
        ({"tp_size": 2, "nnodes": 2}, "needs --dist-init-addr HOST:PORT"),
        ({"tp_size": 2, "nnodes": 2, "dist_init_addr": "host:99999"}, "needs --dist-init-addr HOST:PORT"),
    ],
)
def test_what_cannot_work_is_refused(tiny_model, settings, named):
    with pytest.raises(ConfigError, match=named):
        config = check_config(Config(**settings))
        check_model(config, read_model_spec(tiny_model, config))


@pytest.mark.parametrize(
    ("ep", "size", "remedy"), [(4, 32, "--ep-size 1 or 2"), (1, 30, "--ep-size 2"), (2, 31, "another --tp-size")]
)
def test_experts_that_cannot_be_split_are_refused_from_the_config_alone(tmp_path, ep, size, remedy):
    folder, config = tiny_checkpoint(tmp_path, "qwen3_moe", moe_intermediate_size=size), Config(tp_size=4, ep_size=ep)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=f"--tp-size 4 with --ep-size {ep} .* 6 experts .* {size} .* Give {remedy}.$"):
        check_model(config, read_model_spec(folder, config))


def test_a_model_on_the_code_of_transformers_cannot_be_split(tiny_model):
    read_model_spec(tiny_model, Config(model_impl="transformers", dp_size=2))
    for axis in ("tp", "pp"):
        with pytest.raises(ConfigError, match=f"--{axis}-size 2 cannot go with --model-impl transformers"):
            read_model_spec(tiny_model, Config(model_impl="transformers", **{f"{axis}_size": 2}))


def test_nodes_must_agree_on_the_ep_size(tiny_model):
    spec, folder = read_model_spec(tiny_model, Config()), str(tiny_model)
    ours, theirs = (facts(Launch(Config(tp_size=2, ep_size=size), spec, folder, folder)) for size in (1, 2))
    assert "--ep-size is 1 on node 0 and 2 on node 1" in differences(ours, theirs, 1)
