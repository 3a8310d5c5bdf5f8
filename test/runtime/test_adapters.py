"""The adapters that a server starts with, and their registry, without ranks."""

import asyncio
import shutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from support.adapters import edited
from support.hub import NAME, local_hub

from ledgerserve.config.parse import make_config
from ledgerserve.controller.lora import registry as registry_module
from ledgerserve.protocol.adapters import AdapterSource
from ledgerserve.protocol.errors import ConfigError, RequestError
from ledgerserve.runtime.adapters import open_registry
from ledgerserve.runtime.launch import describe_model

ANY = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": "all"}


@pytest.fixture
def start(tiny_model, tmp_path, monkeypatch):
    """start(**settings) gives the config and the registry. `start.run` awaits, and `start.copies` counts files."""
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()

        def start(model=tiny_model, **settings):
            launch = runner.run(describe_model(make_config({"model_path": model} | settings)))
            return runner.run(open_registry(launch.config, launch.spec, launch.model_folder, stack))

        start.run, start.copies = runner.run, lambda: len(list(temporary.glob("*/*")))
        yield start
        runner.run(stack.aclose())
    assert not list(temporary.iterdir())


def load(start, registry, name, folder, pinned=False, **options):
    start.run(registry.load(AdapterSource(name, str(folder), pinned), None, **options))


def test_slots_are_sized_by_the_adapters_and_later_ones_must_fit(start, tiny_adapters):
    config, registry = start(lora_paths={"a": tiny_adapters["a"]})
    assert (config.max_lora_rank, config.lora_target_modules) == (4, ["o_proj", "qkv_proj"])
    with pytest.raises(RequestError, match="rank 8, and --max-lora-rank is 4"):
        load(start, registry, "c", tiny_adapters["c"])
    _, registry = start(lora_paths={"a": tiny_adapters["a"]}, max_lora_rank=8)
    with pytest.raises(RequestError, match="down_proj, gate_up_proj, which --lora-target-modules leaves out"):
        load(start, registry, "c", tiny_adapters["c"])
    assert list(registry.loaded) == ["a"] and start.copies() == 2


def test_a_start_is_refused_with_the_cause(start, tiny_adapters, tmp_path):
    pinned = [{"lora_name": name, "lora_path": tiny_adapters[name], "pinned": True} for name in "ab"]
    orphan = edited(tiny_adapters["a"], tmp_path / "orphan", base_model_name_or_path="/gone")
    for settings, complaint in (
        ({"enable_lora": True}, "both --max-lora-rank and --lora-target-modules"),
        (ANY | {"lora_target_modules": "w9"}, "--lora-target-modules w9 names nothing"),
        ({"lora_paths": ["a=/gone"]}, "The adapter a cannot be served. There is no folder /gone"),
        ({"lora_paths": pinned, "max_loras_per_batch": 2}, "The adapter b cannot be served. Pinning"),
        ({"model": orphan}, "is an adapter for /gone, which cannot be found"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            start(**settings)


def test_a_copy_lasts_as_long_as_its_name_or_a_request(start, tiny_adapters, tmp_path):
    _, registry = start(**ANY)
    unused = []
    registry.on_unused = unused.append
    load(start, registry, "x", folder := shutil.copytree(tiny_adapters["a"], tmp_path / "x"))
    shutil.rmtree(folder)
    old = start.run(registry.hold("x"))
    load(start, registry, "x", tiny_adapters["b"], in_place=True)
    registry.unload("x")
    assert Path(old.file).exists() and start.copies() == len(unused) == 1
    registry.release([old])
    assert start.copies() == 0 and unused[1] == old.digest != unused[0]


def test_a_slot_is_forgotten_only_when_no_other_name_needs_it_or_its_pin(start, tiny_adapters):
    _, registry = start(**ANY)
    unused = []
    registry.on_unused = unused.append
    for name in "pinned", "plain", "twin":
        load(start, registry, name, tiny_adapters["a"], pinned=name == "pinned")
    for name, count in ("twin", 0), ("pinned", 1), ("plain", 2):
        registry.unload(name)
        assert len(unused) == count


def test_only_one_of_two_loads_at_once_gets_the_name(start, tiny_adapters):
    _, registry = start(**ANY)

    async def both():
        loads = (registry.load(AdapterSource("x", str(tiny_adapters[name])), None) for name in "ab")
        return await asyncio.gather(*loads, return_exceptions=True)

    assert sorted("already loaded" in str(outcome) for outcome in start.run(both())) == [False, True]
    assert start.copies() == 1


def test_beyond_the_bound_an_adapter_is_read_again_and_must_be_the_same(start, tiny_adapters, tmp_path):
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "x")
    _, registry = start(lora_paths={"x": folder, "b": tiny_adapters["b"]}, max_loras_per_batch=1, max_loaded_loras=1)
    for name in "x", "b":
        registry.release([ref := start.run(registry.hold(name))])
        assert ref.digest == registry.loaded[name].digest and start.copies() == 1
    shutil.copytree(tiny_adapters["b"], folder, dirs_exist_ok=True)
    with pytest.raises(RequestError, match="holds other weights by now"):
        start.run(registry.hold("x"))
    assert start.copies() == 1


def test_the_number_of_names_has_a_limit(start, tiny_adapters, monkeypatch):
    monkeypatch.setattr(registry_module, "MAX_ADAPTERS", 1)
    _, registry = start(lora_paths={"a": tiny_adapters["a"]})
    load(start, registry, "a", tiny_adapters["b"], in_place=True)
    with pytest.raises(RequestError, match="which is the limit"):
        load(start, registry, "b", tiny_adapters["b"])


def test_the_copies_of_a_killed_server_are_removed_and_those_of_a_living_one_stay(start, tiny_adapters):
    start(lora_paths=[tiny_adapters["a"]])
    (abandoned := Path(tempfile.mkdtemp(prefix="ledgerserve-adapters-")) / "0").touch()
    start(lora_paths=[tiny_adapters["a"]])
    assert start.copies() == 2 and not abandoned.parent.exists()


def test_an_adapter_from_the_hub_brings_its_base(start, tiny_model, tiny_adapters, tmp_path, monkeypatch):
    with local_hub(monkeypatch) as hub:
        hub.files = {path.name: path.read_bytes() for path in tiny_adapters["a"].iterdir()} | {"optimizer.pt": b"0"}
        config, registry = start(NAME, download_dir=tmp_path / "hub", lora_paths={"twin": NAME})
        with pytest.raises(RequestError, match="neither a folder nor a model on the Hugging Face hub"):
            load(start, registry, "x", "owner/other")
    assert (config.model_name, config.model_path) == (NAME, str(tiny_model))
    assert registry.loaded[NAME].digest == registry.loaded["twin"].digest
    assert sorted(hub.downloaded) == ["adapter_config.json", "adapter_model.safetensors"]
