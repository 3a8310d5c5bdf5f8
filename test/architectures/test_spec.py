"""Reading config.json: what would run wrongly is refused or capped."""

import json

import pytest
from msgspec.structs import replace
from support.checkpoints import ARCHITECTURES, NESTED, TINY
from transformers import AutoConfig

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

LEAST = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [2.0, 4.0]}
PHI3 = {"model_type": "phi3", "max_position_embeddings": 2048, "original_max_position_embeddings": 512}
FP8 = {"quant_method": "fp8"}
QWEN_WINDOW = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 100}


@pytest.fixture
def read(tmp_path):
    def read(keys, **settings):
        (tmp_path / "config.json").write_text(json.dumps(LEAST | keys))
        return read_model_spec(tmp_path, Config(**settings))

    return read


@pytest.mark.parametrize("model_type", [name for name in TINY if name not in NESTED])
def test_missing_keys_default_as_in_transformers(tmp_path, read, model_type):
    least = {"model_type": model_type, "eos_token_id": 5} | ({"hidden_size": 4096} if model_type == "mamba2" else {})
    spec = read(least)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert len(json.loads((tmp_path / "config.json").read_text())) > len(LEAST) + 8
    assert read_model_spec(tmp_path, Config()) == spec


@pytest.mark.parametrize("model_type", NESTED)
def test_missing_keys_of_a_text_model_default_as_in_transformers(tmp_path, model_type):
    text = LEAST | {"model_type": NESTED[model_type][0], "eos_token_id": 5}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": text}))
    spec = read_model_spec(tmp_path, Config())
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert read_model_spec(tmp_path, Config()) == spec
    assert (spec.implementation, spec.architecture) == ("native", ARCHITECTURES[model_type])


def test_a_wrapper_runs_the_family_of_its_text_model(read):
    def wrapped(**keys):
        return read({"model_type": "mistral3", "text_config": LEAST | keys})

    assert wrapped(model_type="qwen3").layers == read({"model_type": "qwen3"}).layers
    assert wrapped(model_type=None).layers[0].mixer.window == 4096
    assert wrapped(model_type="mistral", sliding_window=None).layers[0].mixer.window == 0
    with pytest.raises(ConfigError, match=r"Mistral3ForConditionalGeneration is not supported with .* type gpt2"):
        wrapped(model_type="gpt2")


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_is_found_in_a_published_config(tmp_path, read, model_type):
    flat = read({"model_type": f"{model_type}_text", "tie_word_embeddings": True, "eos_token_id": 9})
    text = LEAST | {"model_type": f"{model_type}_text", "eos_token_id": 9, "tie_word_embeddings": False}
    nested = {"model_type": model_type, "text_config": text, "tie_word_embeddings": True, "hidden_size": 7}
    spec = read(nested)
    assert replace(spec, architecture=flat.architecture, model_type=flat.model_type) == flat
    for override in ({"num_hidden_layers": 2}, {"text_config": {"num_hidden_layers": 2}}):
        assert len(read(nested, json_model_override_args=override).layers) == 2


def test_the_implementation_is_ours_where_we_have_one(read):
    assert [read({}, model_impl=name).implementation for name in ("auto", "native", "sglang")] == ["native"] * 3
    assert read({}, model_impl="transformers").implementation == "transformers"
    assert read({"model_type": "gemma"}).implementation == "transformers"
    with pytest.raises(ConfigError, match=r"--model-impl sglang does not have the architecture gemma.*LlamaFor"):
        read({"model_type": "gemma"}, model_impl="sglang")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"architectures": ["NovelForCausalLM"], "model_type": "novel"}, "NovelForCausalLM is not supported"),
        ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification is not supported"),
        ({"model_type": "t5"}, "t5 is not supported"),
        ({"model_type": "gemma", "hidden_size": "wide"}, "cannot use.*hidden_size"),
        ({"model_type": "lfm2", "layer_types": ["conv"] * 4}, "type conv"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "8 of 4 experts"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, "32 recurrent heads cannot share 5"),
        ({"model_type": "qwen3_next", "layer_types": ["linear_attention"]}, "names 1 of 4 layers"),
        ({"model_type": "qwen3_next", "head_dim": 12}, "even head size, not 3"),
        ({"model_type": "mamba2", "time_step_limit": [0, 5]}, "time_step_limit"),
        ({"text_config": 3}, "text_config"),
        ({"is_causal": False}, "both directions"),
        ({"hidden_act": "gelu"}, "gelu is not supported"),
        ({"num_key_value_heads": 5}, "64 attention heads cannot share 5"),
        ({"head_dim": 7}, "even head size"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"rope_scaling": {"rope_type": "novel"}}, "novel is not supported"),
        ({"rope_scaling": LONGROPE | {"long_factor": [2.0]}}, "must have 2 numbers each"),
        (
            {"model_type": "llava"},
            "transformers does not have it as a causal model of text alone. Choose another model.$",
        ),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "No layer stores the KV that layer 3 reuses"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "needs a `moe_intermediate_size`"),
        ({"model_type": "gemma4_text", "per_layer_config": {"3": {"sliding_window": 5}}}, "unknown field"),
        ({"use_bidirectional_attention": "all"}, "both directions"),
        ({"model_type": "granitemoe", "num_local_experts": 0, "quantization_config": FP8}, "are both 0"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs low_freq_factor, high_freq_factor"),
        ({"rope_scaling": {"type": "linear", "factor": -1}}, "factor"),
        ({"rope_scaling": "yarn"}, "cannot be used"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "by layer"),
        ({"partial_rotary_factor": 0.5}, "part of a head"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"torch_dtype": "float8_e4m3fn"}, "float8_e4m3fn.*--dtype"),
    ],
    ids=str,
)
def test_refused(read, keys, message):
    with pytest.raises(ConfigError, match=message):
        read(keys)


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({"model_type": "mistral"}, [4096] * 4),
        ({"model_type": "mistral", "sliding_window": None}, [0] * 4),
        ({"model_type": "mistral", "sliding_window": 100, "layer_types": ["full_attention"] * 4}, [0] * 4),
        (QWEN_WINDOW | {"max_window_layers": 3}, [0, 0, 0, 100]),
        (QWEN_WINDOW | {"max_window_layers": 0, "use_sliding_window": False}, [0] * 4),
        (QWEN_WINDOW | {"layer_types": ["full_attention", "sliding_attention"] * 2}, [0, 100] * 2),
        ({"sliding_window": 100, "use_sliding_window": True, "max_window_layers": 0}, [0] * 4),
    ],
    ids=str,
)
def test_which_layers_slide(read, keys, windows):
    assert [layer.mixer.window for layer in read(keys).layers] == windows


@pytest.mark.parametrize(
    ("keys", "context"),
    [
        ({"model_type": "mistral", "sliding_window": 100}, 131072),
        ({"rope_scaling": YARN}, 8192),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 2048),
        ({"model_type": "gpt2", "n_positions": 77}, 77),
    ],
    ids=str,
)
def test_context_ends_where_our_attention_would_differ(read, keys, context):
    spec = read(keys)
    assert (spec.context_length, spec.warnings) == (context, ())
    assert read(keys, context_length=50).context_length == 50
    with pytest.raises(ConfigError, match=f"model's {context} tokens"):
        read(keys, context_length=context + 1)


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
@pytest.mark.parametrize(
    ("asked", "context", "long", "warning"),
    [(None, 512, False, "up to 2048 takes the long"), (512, 512, False, ""), (513, 513, True, "at all positions")],
)
def test_the_context_chooses_among_longropes_factors(read, kind, asked, context, long, warning):
    spec = read(PHI3 | {"rope_scaling": LONGROPE | {"type": kind}}, context_length=asked)
    assert (spec.context_length, spec.has_long_rope, len(spec.warnings)) == (context, long, bool(warning))
    assert warning in "".join(spec.warnings)


@pytest.mark.parametrize(("model_impl", "limit"), [("native", 2048), ("transformers", 512)])
def test_longrope_has_a_limit(read, model_impl, limit):
    with pytest.raises(ConfigError, match=f"model's {limit} tokens"):
        read(PHI3 | {"rope_scaling": LONGROPE}, model_impl=model_impl, context_length=limit + 1)


def test_what_ran_on_transformers_code_goes_on_to_it_if_ours_refuses(read):
    gelu = {"model_type": "granite", "hidden_act": "gelu"}
    spec = read(gelu)
    assert spec.implementation == "transformers" and "gelu is not supported" in spec.warnings[0]
    for keys, settings in ({}, {"model_impl": "native"}), ({}, {"tp_size": 2}), ({"quantization_config": FP8}, {}):
        with pytest.raises(ConfigError, match="gelu is not supported"):
            read(gelu | keys, **settings)


@pytest.mark.parametrize("saved", [{"rope_theta": 777.0}, {"rope_parameters": {"rope_theta": 777.0}}], ids=str)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_a_rope_override_in_either_form_keeps_theta(read, saved, key):
    rope = read(saved, json_model_override_args={key: YARN}).layers[0].mixer.rope
    assert (rope.rope_type, rope.factor, rope.rope_theta) == ("yarn", 4, 777)
    plain = read(saved | {"rope_scaling": YARN}, json_model_override_args={key: None})
    assert plain.layers[0].mixer.rope.rope_type == "default"


def test_end_tokens_come_from_both_files(tmp_path, read):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 2, 100, -1]}')
    assert read({"eos_token_id": 2}).eos_token_ids == (2, 7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, read, encoding):
    expected = read({})
    (tmp_path / "config.json").write_text(json.dumps(LEAST, indent=1) + "\n\n", encoding, newline="\r\n")
    assert read_model_spec(tmp_path, Config()) == expected


def test_an_infinity_as_transformers_saves_it(read):
    mamba = {"model_type": "mamba2"}
    assert read(mamba | {"time_step_limit": [0.0, {"__float__": "Infinity"}]}) == read(mamba)
    with pytest.raises(ConfigError, match=r"of inf to 5\.0"):
        read(mamba | {"time_step_limit": [{"__float__": "Infinity"}, 5]})


def test_a_missing_or_broken_config(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read .*config\.json"):
        read_model_spec(tmp_path, Config())
    (tmp_path / "config.json").write_text('{"a": 1,\n}')
    with pytest.raises(ConfigError, match=r"config\.json is not valid JSON.*line 2"):
        read_model_spec(tmp_path, Config())
