"""`--dry-run` gives the plan of a start, without the weights."""

import json
import re
import shutil

import pytest
from support.checkpoints import tiny_checkpoint
from support.gguf_files import tiny_gguf
from support.hub import NAME, local_hub
from support.workers import load_worker

from ledgerserve.commands.main import dispatch
from ledgerserve.protocol.errors import ConfigError

HUGE = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "vocab_size": 128256}
HUGE |= {"num_attention_heads": 128, "num_key_value_heads": 8, "head_dim": 128, "dtype": "bfloat16"}


@pytest.fixture
def dry_run(capsys):
    def run(*argv):
        status = dispatch(["serve", *map(str, argv), "--dry-run"], "ledgerserve")
        return status, *capsys.readouterr()

    return run


def figures(text, row):
    return [float(found.replace(",", "")) for found in re.findall(rf"^  {row} +([\d,.]+)", text, re.MULTILINE)]


def only_config(model, folder, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | keys))
    return folder


@pytest.mark.parametrize("architecture", ["llama", "qwen3_next"])
def test_a_config_alone_gives_the_pools_of_a_start(dry_run, tmp_path, architecture):
    model = tiny_checkpoint(tmp_path / "model", architecture)
    status, plan, _ = dry_run(only_config(model, tmp_path / "bare"), "--memory-budget", "64MiB")
    info = load_worker(model, memory_budget=2**26, max_total_tokens=None, max_mamba_cache_size=None).info
    assert status == 0 and figures(plan, "A token") == [info.kv_bytes_per_token]
    assert figures(plan, "KV pool") == pytest.approx([info.kv_pages * 16], rel=0.01)
    assert figures(plan, "States") == pytest.approx([info.state_slots] * bool(info.state_slots), rel=0.01)


def test_a_model_that_does_not_fit_has_a_plan_and_fails(dry_run, tiny_model, tmp_path):
    status, plan, error = dry_run(only_config(tiny_model, tmp_path, **HUGE), "--tp", 8, "--pp", 2)
    assert status == 1 and "no split fits" in error and "KV pool" not in plan
    # Llama 3.1 405B, whose 16-bit weights take 756 GiB. Each rank has the embedding or the head whole.
    assert 8 * sum(figures(plan, "Weights")) == pytest.approx(756 + 7 * 7.8, rel=0.02)


def test_a_host_tier_must_fit_too(dry_run, tiny_model, tmp_path):
    status, _, error = dry_run(only_config(tiny_model, tmp_path), "--enable-hicache", "--hicache-size", 10**6)
    assert status == 1 and "--hicache-size asks for" in error


def test_what_no_memory_would_mend_is_refused(dry_run, tiny_model, tmp_path):
    with pytest.raises(ConfigError, match="cannot be split evenly"):
        dry_run(only_config(tiny_model, tmp_path / "bare"), "--tp", 7)
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with pytest.raises(ConfigError, match=r"missing\.jinja cannot be read"):
        dry_run(model, "--chat-template", "missing.jinja")


def test_a_hub_gives_no_weights(dry_run, tiny_model, tmp_path, monkeypatch):
    with local_hub(monkeypatch) as hub:
        hub.files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
        status, plan, _ = dry_run(NAME, "--download-dir", tmp_path, "--max-total-tokens", 4096)
        assert (status, figures(plan, "KV pool")) == (0, [4096])
        assert "config.json" in hub.downloaded and "model.safetensors" not in hub.downloaded


def test_of_a_gguf_model_it_gives_only_the_headers(dry_run, tmp_path, monkeypatch):
    first = tiny_gguf(tmp_path / "model", types="Q8_0 Q4_0", intermediate_size=128, parts=2)
    with local_hub(monkeypatch) as hub:
        hub.files = {path.name: path.read_bytes() for path in first.parent.glob("*.gguf")}
        status, plan, _ = dry_run(NAME, "--download-dir", tmp_path / "cache", "--memory-budget", "64MiB")
        assert status == 0 and not hub.downloaded
    assert figures(plan, "KV pool") == figures(dry_run(first, "--memory-budget", "64MiB")[1], "KV pool") != []
