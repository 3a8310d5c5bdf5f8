"""Naming a GGUF model, on this machine and on a hub, and serving one."""

import asyncio
from pathlib import Path

import pytest
from huggingface_hub import constants
from support.checkpoints import tiny_checkpoint
from support.gguf_files import rewritten, tiny_gguf
from support.hub import NAME, local_hub
from support.workers import Job, load_worker, random_tokens, run_job

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.runtime.launch import describe_model
from ledgerserve.runtime.model_files import fetch_description, fetch_draft, fetch_weights

SPLIT = [f"Q8_0/M-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
PUBLISHED = [
    *("M-BF16.gguf", "M-F16.gguf", "M-Q4_K.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q2_K_XL.gguf", *SPLIT),
    *("m[2].q5_0.gguf", "m[2].q5_0-00001-of-00001.gguf", "A-Q6_K.gguf", "B-Q6_K.gguf", "M-Q3_K-00001-of-00002.gguf"),
    *("mmproj-F16.gguf", "mmproj-M-Q4_1.gguf", "mtp-M-Q4_K_M.gguf", "imatrix.gguf", "README.md"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("model"), types="Q8_0 Q4_0", intermediate_size=128, parts=2)


@pytest.fixture
def hub(monkeypatch):
    with local_hub(monkeypatch) as hub:
        hub.files = {name: name.encode() for name in PUBLISHED}
        yield hub


def fetch(name, cache=None, **settings):
    config = Config(model_path=str(name), download_dir=cache and str(cache), **settings)
    path, _ = fetch_description(config)
    fetch_weights(config, config.model_path, path)
    return path


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (f"{NAME}:Q4_K_M", ["M-Q4_K_M.gguf"]),
        (f"{NAME}:q4_k", ["M-Q4_K.gguf"]),
        (f"{NAME}:F16", ["M-F16.gguf"]),
        (f"{NAME}:Q5_0", ["m[2].q5_0.gguf"]),
        (f"{NAME}:UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        (f"{NAME}:Q2_K_XL", ["M-UD-Q2_K_XL.gguf"]),
        (f"{NAME}:B-Q6_K.gguf", ["B-Q6_K.gguf"]),
        (f"{NAME}/{SPLIT[1]}", SPLIT),
        (NAME, ["M-Q4_K_M.gguf"]),
        (f"hf.co/{NAME}", ["M-Q4_K_M.gguf"]),
        (f"hf.co/{NAME}:latest", ["M-Q4_K_M.gguf"]),
        (f"hf.co/{NAME}:Q8_0", SPLIT),
        (f"https://huggingface.co/{NAME}/blob/main/M-F16.gguf", ["M-F16.gguf"]),
    ],
)
def test_only_the_chosen_files_are_fetched_and_then_found_offline(hub, tmp_path, monkeypatch, name, files):
    path = fetch(name, tmp_path)
    assert sorted(hub.downloaded) == files and path.read_text() == files[0] and path.name == Path(files[0]).name
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch(name, tmp_path) == path


def test_a_repository_with_both_formats_gives_gguf_only_when_asked(hub, tmp_path):
    hub.files |= {"config.json": b"{}"}
    assert fetch(NAME, tmp_path / "1").name == "M-Q4_K_M.gguf"
    hub.files |= {"model.safetensors": b"weights"}
    assert fetch(NAME, tmp_path / "2").is_dir()
    assert fetch(NAME, tmp_path / "2", load_format="gguf").name == "M-Q4_K_M.gguf"
    draft = Config(speculative_draft_model_path=f"{NAME}:F16", download_dir=str(tmp_path / "2"))
    assert fetch_draft(draft).name == "M-F16.gguf"


@pytest.mark.parametrize(
    ("name", "error"),
    [
        (f"{NAME}:Q4_1", r"no GGUF models tagged Q4_1\. Choose one as owner/model:TAG.*: A-Q6_K.gguf, B-Q6_K.gguf, M-"),
        (f"{NAME}:Q6_K", r"2 GGUF models tagged Q6_K.*: A-Q6_K.gguf, B-Q6_K.gguf\.$"),
        (f"{NAME}:Q3_K", "lacks M-Q3_K-00002-of-00002.gguf"),
        (f"{NAME}:mmproj-F16.gguf", "no GGUF models tagged"),
        ("owner/other:Q4_0", "owner/other is neither a folder nor a model"),
        ("models/gone.gguf", "There is no file models/gone.gguf"),
    ],
)
def test_a_name_that_chooses_no_one_model_is_refused(hub, tmp_path, name, error):
    with pytest.raises(ConfigError, match=error):
        fetch(name, tmp_path)
    assert not hub.downloaded


def test_an_unknown_architecture_is_refused_before_the_download(hub, tmp_path):
    path = rewritten(tiny_gguf(tmp_path), tmp_path / "other.gguf", {"general.architecture": "bloom"})
    hub.files = {path.name: path.read_bytes()}
    with pytest.raises(ConfigError, match="architecture bloom of owner/model is not supported"):
        fetch(f"hf.co/{NAME}", tmp_path / "cache")
    assert not hub.downloaded


def test_offline_the_choices_are_those_in_the_cache(hub, tmp_path, monkeypatch):
    fetch(f"{NAME}:F16", tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"cannot be reached.*no GGUF models tagged Q8_0.*: M-F16.gguf\. "):
        fetch(f"{NAME}:Q8_0", tmp_path)
    with pytest.raises(ConfigError, match="not in the cache, and the hub cannot be reached"):
        fetch(f"{NAME}:Q8_0", tmp_path / "empty")


def test_names_on_this_machine(model, tmp_path):
    assert fetch(model) == fetch(model.with_name("model-00002-of-00002.gguf")) == model
    assert fetch(model.parent) == model.parent  # It has safetensors too.
    assert fetch(model.parent, load_format="gguf") == model
    for name in ("a-Q4_0.gguf", "mmproj-F16.gguf", "config.json", "sha256-0123"):
        (tmp_path / name).touch()
    assert fetch(tmp_path) == tmp_path / "a-Q4_0.gguf"
    assert fetch(tmp_path / "sha256-0123") == tmp_path / "sha256-0123"
    (tmp_path / "a-Q4_K_M.gguf").touch()
    assert fetch(f"{tmp_path}:Q4_0") == tmp_path / "a-Q4_0.gguf"
    with pytest.raises(ConfigError, match=r"has 2 GGUF models.*a-Q4_0.gguf, a-Q4_K_M.gguf"):
        fetch(tmp_path)
    with pytest.raises(ConfigError, match="--load-format safetensors rules out"):
        fetch(model, load_format="safetensors")
    with pytest.raises(ConfigError, match=r"holds no GGUF model.*--load-format gguf"):
        fetch(tiny_checkpoint(tmp_path / "plain"), load_format="gguf")


def test_an_unknown_splitting_rule_needs_another_tokenizer(tmp_path):
    path = tiny_gguf(tmp_path, keys={"tokenizer.ggml.pre": "novel"})
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"rule `novel`.*--tokenizer-path"):
        asyncio.run(describe_model(Config(model_path=str(tmp_path))))
    launch = asyncio.run(describe_model(Config(model_path=str(tmp_path), tokenizer_path=str(tmp_path))))
    assert (launch.model_folder, launch.tokenizer_folder) == (str(path), str(tmp_path))


def test_a_server_with_shards_a_draft_and_a_disk_tier(launch, model, tmp_path):
    def post(route, **body):
        reply = server.http.post(route, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def assert_serves(path):
        reply = server.generate(prompt, max_new_tokens=6, ignore_eos=True)
        expected = run_job(load_worker(path, dtype="float32"), Job(prompt, 6, Sampling(logprobs=True)))
        assert reply["output_ids"] == expected.tokens
        ours = [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
        assert ours == pytest.approx([one.logprob for one in expected.logprobs], abs=0.02)

    prompt, files = random_tokens(50), set(model.parent.iterdir())
    draft = "--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", tiny_gguf(tmp_path / "draft")
    disk = "--enable-hicache", "--hicache-storage-backend", "file", "--hicache-storage-dir", tmp_path / "kv"
    flags = "--tp", 2, "--load-format", "gguf", "--dtype", "float32", "--max-total-tokens", 2048, "--cpu-threads", 1
    server = launch(*flags, "--quantization", "gguf", *draft, *disk, model=model)
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert_serves(model)
    chat = post("/v1/chat/completions", messages=[{"role": "user", "content": "Hello"}], regex="(yes|no)")
    assert chat["choices"][0]["message"]["content"] in ("yes", "no")
    post("/release_memory_occupation")
    post("/resume_memory_occupation")
    assert_serves(model)
    other = tiny_gguf(tmp_path / "other", types="Q8_0 Q4_0", intermediate_size=128, seed=1)
    post("/update_weights_from_disk", model_path=str(other), load_format="gguf")
    assert_serves(other)
    same_size = tiny_gguf(tmp_path / "iq4", types="Q8_0 IQ4_NL", intermediate_size=128)
    refused = server.http.post("/update_weights_from_disk", json={"model_path": str(same_size)})
    assert refused.status_code == 400 and "quantized in another way" in refused.text
    assert set(model.parent.iterdir()) == files and "Traceback" not in server.log
