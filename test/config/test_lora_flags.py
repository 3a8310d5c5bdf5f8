from pathlib import Path

import pytest

from ledgerserve.config.parse import make_config
from ledgerserve.protocol.adapters import AdapterSource
from ledgerserve.protocol.errors import ConfigError


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (["owner/adapter", "a=/x/lr=1"], [("owner/adapter", "owner/adapter"), ("a", "/x/lr=1")]),
        (['{"lora_name": "a b", "lora_path": "/x", "pinned": true}'], [("a b", "/x", True)]),
        ([{"lora_name": "a", "lora_path": Path("/x")}], [("a", "/x")]),
        ({"a": Path("/x"), "b": "/y"}, [("a", "/x"), ("b", "/y")]),
        ("a=/my folder", [("a", "/my folder")]),
    ],
)
def test_every_way_to_list_adapters_enables_lora(given, meant):
    config = make_config({"lora_paths": given})
    assert config.enable_lora and config.lora_paths == [AdapterSource(*source) for source in meant]


def test_a_folder_with_an_equals_sign_is_a_path(tmp_path):
    (folder := tmp_path / "lr=1e-4").mkdir()
    assert make_config({"lora_paths": [folder]}).lora_paths == [AdapterSource(str(folder), str(folder))]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"max_lora_rank": 8}, "--max-lora-rank does nothing without --enable-lora"),
        ({"lora_paths": ["a=/x", "a=/y"]}, "names a twice"),
        ({"lora_paths": ["=/x"]}, "--lora-paths cannot be"),
        ({"lora_paths": ["a\n=/x"]}, "--lora-paths cannot be"),
        ({"lora_paths": ["{"]}, "--lora-paths cannot be"),
        ({"lora_paths": [7]}, "--lora-paths cannot be"),
        ({"lora_paths": ['{"lora_name": "a", "lora_path": "/x", "pin": true}']}, "unknown field `pin`"),
        ({"enable_lora": True, "max_loaded_loras": 7}, "below --max-loras-per-batch 8"),
        ({"enable_lora": True, "nnodes": 2}, "--enable-lora cannot go with --nnodes unless"),
    ],
)
def test_flags_that_cannot_work_are_refused(settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        make_config(settings)
