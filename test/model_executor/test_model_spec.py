"""Reading config.json: what would run wrongly is refused or capped."""

import json

import pytest
from transformers import AutoConfig

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.model_spec import read_model_spec

LEAST = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
QWEN_WINDOW = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 100}


@pytest.fixture
def read(tmp_path):
    def read(keys, **settings):
        (tmp_path / "config.json").write_text(json.dumps(LEAST | keys))
        return read_model_spec(tmp_path, Config(**settings))

    return read


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_missing_keys_default_as_in_transformers(tmp_path, read, model_type):
    spec, theirs = read({"model_type": model_type}), AutoConfig.from_pretrained(tmp_path).to_dict()
    assert spec.context_length == (theirs.get("sliding_window") or theirs["max_position_embeddings"])
    assert (spec.kv_heads, spec.head_dim) == (theirs["num_key_value_heads"], theirs.get("head_dim", 4))
    assert (spec.norm_eps, spec.tied_head) == (theirs["rms_norm_eps"], theirs["tie_word_embeddings"])
    assert spec.rope.rope_theta == theirs["rope_parameters"]["rope_theta"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not supported.*LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification is not supported"),
        ({"model_type": "gemma"}, "gemma is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"is_causal": False}, "both directions"),
        ({"hidden_act": "gelu"}, "gelu is not supported"),
        ({"num_key_value_heads": 5}, "64 attention heads cannot share 5"),
        ({"head_dim": 7}, "even head size"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope is not supported"),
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
    ("keys", "context", "capped"),
    [
        ({"model_type": "mistral", "sliding_window": 100}, 100, True),
        ({"model_type": "mistral", "sliding_window": None}, 131072, False),
        ({"model_type": "mistral", "sliding_window": 200000}, 131072, False),
        ({"model_type": "mistral", "sliding_window": 100, "layer_types": ["full_attention"] * 4}, 131072, False),
        (QWEN_WINDOW | {"max_window_layers": 3}, 100, True),
        (QWEN_WINDOW | {"max_window_layers": 4}, 32768, False),
        (QWEN_WINDOW | {"max_window_layers": 0, "use_sliding_window": False}, 32768, False),
        (QWEN_WINDOW | {"layer_types": ["full_attention", "sliding_attention"] * 2}, 100, True),
        (QWEN_WINDOW | {"layer_types": ["full_attention"] * 4, "max_window_layers": 0}, 32768, False),
        ({"sliding_window": 100}, 2048, False),
        ({"rope_scaling": YARN}, 8192, False),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 2048, False),
    ],
    ids=str,
)
def test_context_ends_where_our_attention_would_differ(read, keys, context, capped):
    spec = read(keys)
    assert (spec.context_length, bool(spec.warnings)) == (context, capped)
    assert read(keys, context_length=context).warnings == ()
    assert read(keys, context_length=50).context_length == 50
    with pytest.raises(ConfigError, match="sliding window of 100" if capped else f"model's {context} tokens"):
        read(keys, context_length=context + 1)


@pytest.mark.parametrize("saved", [{"rope_theta": 777.0}, {"rope_parameters": {"rope_theta": 777.0}}], ids=str)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_a_rope_override_in_either_form_keeps_theta(read, saved, key):
    rope = read(saved, json_model_override_args={key: YARN}).rope
    assert (rope.rope_type, rope.factor, rope.rope_theta) == ("yarn", 4, 777)
    assert read(saved | {"rope_scaling": YARN}, json_model_override_args={key: None}).rope.rope_type == "default"


def test_end_tokens_come_from_both_files(tmp_path, read):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 2, 100, -1]}')
    assert read({"eos_token_id": 2}).eos_token_ids == (2, 7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, read, encoding):
    expected = read({})
    (tmp_path / "config.json").write_text(json.dumps(LEAST, indent=1) + "\n\n", encoding, newline="\r\n")
    assert read_model_spec(tmp_path, Config()) == expected


def test_a_missing_or_broken_config(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read .*config\.json"):
        read_model_spec(tmp_path, Config())
    (tmp_path / "config.json").write_text('{"a": 1,\n}')
    with pytest.raises(ConfigError, match=r"config\.json is not valid JSON.*line 2"):
        read_model_spec(tmp_path, Config())
