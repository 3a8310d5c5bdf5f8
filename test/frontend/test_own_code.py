"""--trust-remote-code: a model's own code runs only with it, and only where we have none."""

import json

import pytest
from support.checkpoints import tiny_checkpoint
from support.workers import Job, load_worker, random_tokens, run_job
from transformers import dynamic_module_utils

from ledgerserve.config.settings import Config
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.sampling import Sampling

TOKENIZER = """
from pathlib import Path
from transformers import PreTrainedTokenizerFast

print("Loading")

class Novel(PreTrainedTokenizerFast):
    vocab_files_names = {"tokenizer_file": "novel.json"}

    @classmethod
    def from_pretrained(cls, folder):
        (Path(folder) / "ran").touch()
        return cls(tokenizer_file=f"{folder}/novel.json", eos_token="<|im_end|>")
"""
MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM

class NovelConfig(LlamaConfig):
    model_type = "novel"

class NovelForCausalLM(LlamaForCausalLM):
    config_class = NovelConfig
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", modules := str(tmp_path / "modules"))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", modules)
    return tiny_checkpoint(tmp_path / "model")


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_a_tokenizer(folder):
    (folder / "novel.py").write_text(TOKENIZER)
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "novel.Novel"]})
    ids = Tokenizer(Config(trust_remote_code=True), folder).encode("Hello there")
    (folder / "tokenizer.json").rename(folder / "novel.json")
    with pytest.raises(ConfigError, match=r"give --trust-remote-code, to run the model's novel\.Novel"):
        Tokenizer(Config(), folder)
    assert not (folder / "ran").exists()
    assert Tokenizer(Config(trust_remote_code=True), folder).encode("Hello there") == ids
    assert (folder / "ran").exists()


def greedy(worker):
    return run_job(worker, Job(random_tokens(20), 8, Sampling(temperature=0))).tokens


def test_an_architecture(folder):
    (folder / "novel.py").write_text("raise OSError('it ran')")
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "novel.NovelForCausalLM"})
    expected = greedy(load_worker(folder, trust_remote_code=True))
    edit(folder / "config.json", model_type="novel", architectures=["NovelForCausalLM"])
    with pytest.raises(ConfigError, match="Give --trust-remote-code"):
        load_worker(folder)
    with pytest.raises(ConfigError, match=r"own code for novel\.NovelForCausalLM failed with OSError: it ran"):
        load_worker(folder, trust_remote_code=True)
    (folder / "novel.py").write_text(MODEL)
    worker = load_worker(folder, trust_remote_code=True)
    assert "NovelForCausalLM runs on the model's own code" in worker.info.warnings[0]
    assert greedy(worker) == expected
