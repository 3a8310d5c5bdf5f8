"""What the config.json of a family with experts may say."""

import json

import pytest
from safetensors.torch import load_file, save_file
from support.checkpoints import tiny_checkpoint
from support.workers import load_worker

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import check_model
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

SIZES = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}
NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "EM-*E"}
LLAMA4, MINIMAX = ({"model_type": kind, "num_hidden_layers": 2} for kind in ("llama4_text", "minimax_m2"))


@pytest.fixture
def read(tmp_path):
    def read(keys, **settings):
        (tmp_path / "config.json").write_text(json.dumps(SIZES | keys))
        config = Config(model_impl="native", **settings)
        check_model(config, spec := read_model_spec(tmp_path, config))
        return spec

    return read


@pytest.mark.parametrize("limit", [[0.0, float("inf")], [0.0, {"__float__": "Infinity"}], None], ids=str)
def test_nemotron_as_published_and_as_transformers_saves_it(read, limit):
    saved = {"model_type": "nemotron_h", "layers_block_type": ["moe", "mamba", "mlp", "full_attention", "moe"]}
    assert read(saved | {"time_step_limit": limit}) == read(NEMOTRON | {"num_hidden_layers": 5})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (NEMOTRON | {"time_step_limit": [0.001, 100]}, "`time_step_limit` of 0.001 to 100"),
        (NEMOTRON | {"mamba_dt_limit": [0, 100]}, "`time_step_limit` of 0.0 to 100"),
        (NEMOTRON | {"hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        (NEMOTRON | {"layers_block_type": ["conv"]}, "layers_block_type"),
        (NEMOTRON | {"num_hidden_layers": 6}, "names 5 of 6 layers"),
        (NEMOTRON | {"hybrid_override_pattern": "E-"}, "No layer of E- looks at earlier tokens"),
        (NEMOTRON | {"sliding_window": 8}, "sliding_window"),
        (NEMOTRON | {"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
        (LLAMA4 | {"no_rope_layers": [1]}, "`no_rope_layers` names 1 of 2 layers"),
        (LLAMA4 | {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        (MINIMAX | {"scoring_func": "softmax"}, "scoring_func"),
        (MINIMAX | {"qk_norm_type": "per_head"}, "qk_norm_type"),
        (MINIMAX | {"shared_intermediate_size": 64}, "shared_intermediate_size"),
    ],
)
def test_what_would_run_wrongly_is_refused(read, keys, message):
    with pytest.raises(ConfigError, match=message):
        read(keys)


def test_a_llama_4_without_experts_or_chunks(read):
    dense = {"num_local_experts": 0, "interleave_moe_layer_step": 0, "moe_layers": [], "attention_chunk_size": None}
    facts = read(LLAMA4 | dense | {"no_rope_layers": [1, 1]}).facts()
    assert (facts["mlp.type"], facts["mixer.chunk"]) == ("MlpSpec", 0)


def test_every_stage_of_a_pipeline_has_a_cache(read):
    read(NEMOTRON, pp_size=2, pp_layer_partition="3,2")
    for settings in ({"pp_size": 3}, *({"pp_size": 2, "pp_layer_partition": split} for split in ("1,4", "4,1"))):
        with pytest.raises(ConfigError, match=r"--pp-.* only an MLP.*only with the layers 0, 3\."):
            read(NEMOTRON, **settings)


@pytest.mark.parametrize(("kind", "layer"), [("glm4_moe", "model.layers.2"), ("nemotron_h", "mtp.layers.0")])
def test_tensors_that_predict_further_tokens_do_not_stop_a_start(tmp_path, kind, layer):
    file = tiny_checkpoint(tmp_path, kind, num_nextn_predict_layers=1) / "model.safetensors"
    tensors = load_file(file, backend="pread")
    save_file(tensors | {f"{layer}.eh_proj.weight": tensors["lm_head.weight"].clone()}, file)
    assert not load_worker(tmp_path, "reference").info.warnings


@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5_text"])
def test_gated_deltanet_with_another_gate_is_refused(read, kind):
    keys = {"model_type": kind, "num_hidden_layers": 2}
    assert read(keys | {"output_gate_type": "swish"}) == read(keys)
    with pytest.raises(ConfigError, match=r"'sigmoid'.*output_gate_type"):
        read(keys | {"output_gate_type": "sigmoid"})
