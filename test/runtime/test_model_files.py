"""What is fetched from a hub, here a small one on loopback, and what is served from the cache without it."""

import json
from dataclasses import replace

import pytest
from huggingface_hub import constants, snapshot_download
from support.hub import COMMIT, NAME, local_hub

from ledgerserve.architectures.files import weight_files
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.model_files import fetch_description, fetch_draft, fetch_weights

SINGLE, INDEX, PICKLE = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def index_of(*files):
    return json.dumps({"weight_map": dict(enumerate(files))})


@pytest.fixture
def publish(monkeypatch):
    with local_hub(monkeypatch) as hub:

        def publish(weights, texts):
            texts = {"config.json": "{}", "results.json": "[]"} | {name: name for name in weights} | texts
            hub.files = {name: text.encode() for name, text in texts.items()}

        yield publish


def fetch(cache, **settings):
    config = Config(model_path=NAME, download_dir=str(cache), **settings)
    folder, _ = fetch_description(config)
    fetch_weights(config, NAME, folder)
    return folder


REPOSITORIES = {  # The weights that are read, the other weights, and the JSON files.
    "one file": ([SINGLE], [PICKLE, "consolidated.safetensors"], {}),
    "shards": (SHARDS, [PICKLE, "consolidated.safetensors"], {INDEX: index_of(*SHARDS)}),
    "a stale index": ([SINGLE], [], {INDEX: index_of(*SHARDS)}),
    "a stale index and new shards": (SHARDS, ["consolidated.safetensors"], {INDEX: index_of("gone.safetensors")}),
    "a named file": (["a/b.safetensors"], [SINGLE], {"config.json": '{"transformers_weights": "a/b.safetensors"}'}),
    "another name": (["weights.safetensors"], ["step-1/model.safetensors"], {}),
    "a pickle": ([PICKLE], ["training_args.bin", "adapter_model.safetensors"], {}),
    "pickled shards": (["1.bin", "2.bin"], [], {f"{PICKLE}.index.json": index_of("1.bin", "2.bin")}),
}


@pytest.mark.parametrize("kind", REPOSITORIES)
def test_one_copy_of_the_weights_is_fetched_and_then_found_offline(publish, tmp_path, monkeypatch, kind):
    wanted, others, texts = REPOSITORIES[kind]
    publish(wanted + others, texts)
    folder = fetch(tmp_path)
    assert weight_files(folder) == [folder / name for name in wanted]
    assert not any((folder / name).exists() for name in others)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch(tmp_path) == folder


@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("weights", [SINGLE, PICKLE])
def test_offline_the_needed_files_are_enough(publish, tmp_path, monkeypatch, revision, weights):
    publish([SINGLE, PICKLE], {})
    folder = snapshot_download(NAME, cache_dir=tmp_path, allow_patterns=["config.json", weights])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(map(str, weight_files(fetch(tmp_path, revision=revision)))) == [f"{folder}/{weights}"]


def test_offline_what_the_cache_lacks_is_named(publish, tmp_path, monkeypatch):
    publish(SHARDS, {INDEX: index_of(*SHARDS)})
    snapshot_download(NAME, cache_dir=tmp_path, allow_patterns=["*.json", SHARDS[0]])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="cache lacks weights of owner/model, and the hub cannot be reached"):
        fetch(tmp_path)
    with pytest.raises(ConfigError, match="not a folder or in the cache"):
        fetch(tmp_path / "empty")


def test_an_unknown_quantization_scheme_is_refused_before_the_weights_are_fetched(publish, tmp_path):
    publish([SINGLE], {"hf_quant_config.json": '{"quantization": {"quant_algo": "W4A8_AWQ"}}'})
    config = Config(model_path=NAME, download_dir=str(tmp_path))
    with pytest.raises(ConfigError, match="W4A8_AWQ"):
        read_model_spec(fetch_description(config)[0], config)
    with pytest.raises(ConfigError, match="W4A8_AWQ"):
        fetch_draft(replace(config, speculative_algorithm="STANDALONE", speculative_draft_model_path=NAME))
    assert not list(tmp_path.rglob(SINGLE))


@pytest.mark.parametrize(("kind", "cause"), [("qwen3_next", "recurrent layers"), ("deepseek_v4", "DeepSeek V4")])
def test_a_draft_that_cannot_run_is_refused_before_its_weights_are_fetched(publish, tmp_path, kind, cause):
    sizes = {"vocab_size": 9, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    publish([SINGLE], {"config.json": json.dumps(sizes | {"model_type": kind})})
    config = Config(speculative_algorithm="STANDALONE", speculative_draft_model_path=NAME, download_dir=str(tmp_path))
    with pytest.raises(ConfigError, match=f"--speculative-draft-model-path {NAME} cannot go with .*{cause}"):
        fetch_draft(config)
    assert not list(tmp_path.rglob(SINGLE))
