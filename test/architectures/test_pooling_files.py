"""What is read from the files of a model that embeds or classifies, and what is refused."""

import asyncio
import json

import pytest
from support.hub import NAME, local_hub
from support.pooling import add_modules, edit_json

from ledgerserve.config.settings import Config, KvEventsConfig
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.launch import complete_model, describe_model

SIZES = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = SIZES | {"model_type": "bert", "architectures": ["BertModel"]}
QWEN = SIZES | {"model_type": "qwen3", "vocab_size": 99, "max_position_embeddings": 999, "num_key_value_heads": 2}
MEAN = "Pooling", {"pooling_mode": "mean"}


def describe(folder, keys=BERT, **settings):
    edit_json(folder / "config.json", **keys)
    return asyncio.run(describe_model(Config(model_path=str(folder), **settings))).spec


def test_the_length_comes_from_the_files_and_may_be_raised_to_the_models(tmp_path):
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=300)
    add_modules(tmp_path, MEAN)
    assert describe(tmp_path).context_length == 300
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length=128, do_lower_case=True)
    assert describe(tmp_path).context_length == 128 and describe(tmp_path).pooling.lowercases
    assert describe(tmp_path, context_length=512).context_length == 512
    with pytest.raises(ConfigError, match="above the model's 512 tokens"):
        describe(tmp_path, context_length=513)


def test_what_a_caller_is_told(tmp_path):
    edit_json(tmp_path / "config_sentence_transformers.json", prompts={"query": "q: "}, default_prompt_name="query")
    pooling = describe(tmp_path, BERT | {"matryoshka_dimensions": [8, 16]}).pooling
    assert (pooling.width, pooling.matryoshka, pooling.default_prompt) == (48, (8, 16), "q: ")
    keys = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "relevant"}}
    pooling = describe(tmp_path, keys | {"sbert_ce_default_activation_function": "torch.nn.Sigmoid"}).pooling
    assert (pooling.width, pooling.labels, pooling.score_activation) == (1, ("relevant",), "sigmoid")


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([MEAN, ("LayerNorm", {})], "stage sentence_transformers.models.LayerNorm"),
        ([("WeightedLayerPooling", {}), MEAN], "stage sentence_transformers.models.WeightedLayerPooling"),
        ([], "lists no Pooling"),
        ([("Pooling", {"pooling_mode": "median"})], "median"),
        ([("Pooling", {"pooling_mode_median_tokens": True})], "pooling_mode_median_tokens"),
        ([MEAN, ("Dense", {"in_features": 9, "out_features": 4})], "takes 9 numbers, and gets 48"),
        ([MEAN, ("Dense", {"in_features": 48, "out_features": 4, "activation_function": "torch.nn.Mish"})], "Mish"),
        ([MEAN, ("Normalize", {"module_input_name": "token_embeddings"})], "other than the pooled vector"),
    ],
)
def test_stages_that_are_refused(tmp_path, stages, message):
    add_modules(tmp_path, *stages)
    with pytest.raises(ConfigError, match=message):
        describe(tmp_path)


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        (BERT | {"position_embedding_type": "alibi"}, {}, "alibi"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, {}, "BertForTokenClassification is not supported"),
        (BERT | {"model_type": "mpnet"}, {"is_embedding": True}, "not supported for embedding"),
        (BERT, {"model_impl": "transformers"}, "--model-impl transformers cannot go"),
        (BERT, {"tp_size": 2}, "--tp-size cannot go with BertModel"),
        (BERT, {"pp_size": 2}, "--pp-size cannot go with BertModel"),
        (BERT, {"max_total_tokens": 64}, "--max-total-tokens cannot go"),
        (BERT, {"enable_hierarchical_cache": True}, "--enable-hierarchical-cache cannot go"),
        (BERT, {"kv_events_config": KvEventsConfig("zmq")}, "--kv-events-config cannot go"),
        (QWEN, {"is_embedding": True, "speculative_algorithm": "NGRAM"}, "algorithm cannot go with --is-embedding"),
        (QWEN, {"is_embedding": True, "disaggregation_mode": "decode"}, "mode cannot go with --is-embedding"),
        (QWEN | {"is_causal": False}, {"is_embedding": True}, "only for plain attention"),
        (QWEN | {"is_causal": False}, {}, "Give --is-embedding"),
    ],
)
def test_models_and_flags_that_are_refused(tmp_path, keys, settings, message):
    with pytest.raises(ConfigError, match=message):
        describe(tmp_path, keys, **settings)


def test_the_weights_of_stages_are_downloaded(tmp_path, monkeypatch):
    dense = "Dense", {"in_features": 48, "out_features": 48}
    add_modules(tmp_path, MEAN, dense, dense)
    (tmp_path / "3_Dense/model.safetensors").unlink()
    files = {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in tmp_path.rglob("*.*")}
    files |= {name: name.encode() for name in ("model.safetensors", *(f"{i}_Dense/pytorch_model.bin" for i in (2, 3)))}

    async def fetch():
        await complete_model(await describe_model(Config(model_path=NAME, download_dir=str(tmp_path / "cache"))))

    with local_hub(monkeypatch) as hub:
        hub.files = files | {"config.json": json.dumps(BERT).encode(), "tokenizer.json": b"{}"}
        asyncio.run(fetch())
    weights = {name for name in hub.downloaded if not name.endswith(".json")}
    assert weights == {"model.safetensors", "2_Dense/model.safetensors", "3_Dense/pytorch_model.bin"}
