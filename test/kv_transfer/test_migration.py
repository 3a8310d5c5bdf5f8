"""Folders that release 0.1.0 wrote. It is built from this repository's history, and stores them itself."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.workers import random_tokens

from ledgerserve.commands.main import dispatch
from ledgerserve.kv_transfer.migration import NOTE, read_note
from ledgerserve.protocol.errors import ConfigError

RELEASE, ROOT = "8acb6ee", Path(__file__).parents[2]
PROMPT = random_tokens(150)
WIDTHS = {"dtype": "bfloat16"}, {"quantization": "int8"}
WINDOWS = {  # Their pages held every layer.
    "mistral": {"sliding_window": 40},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
}
ON_CPU = [(model, width) for model in ("llama", "qwen3_moe", "qwen3_5", "granitemoehybrid") for width in WIDTHS]
ON_CPU += [("llama", {"model_impl": "transformers"})]
ON_CPU += [(model, {"dtype": "bfloat16", "json_model_override_args": WINDOWS[model]}) for model in WINDOWS]
ON_REFERENCE = [(model, {"kernel_backend": "reference", "dtype": "bfloat16"}) for model in ("llama", "qwen3_5")]
NOW_NATIVE = [("granite", {}), ("gemma3", {})]  # It ran these on transformers' code.
STORE = """
import json, sys
from pathlib import Path
from support.local import Local

cases, disk, prompt = json.load(sys.stdin)
servers = [Local(Path(folder), **settings, **disk) for folder, settings in cases]
for server in servers:
    server.generate(prompt)
    server.flush()
json.dump([server.generate(prompt).bits for server in servers], sys.stdout)
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone with commit {RELEASE}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def stored(old, checkpoint, tmp_path_factory):
    """The folder, and the reply of each case when it is a hit."""
    disk = {"hicache_storage_backend": "file", "hicache_storage_dir": str(tmp_path_factory.mktemp("kv"))}
    cases = [(str(checkpoint(model)), settings) for model, settings in ON_CPU + ON_REFERENCE + NOW_NATIVE]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(old), str(old / "test")])}
    given = json.dumps([cases, disk, PROMPT]).encode()
    replies = subprocess.check_output([sys.executable, "-c", STORE], cwd=old, env=environment, input=given)
    return disk["hicache_storage_dir"], [tuple(reply) for reply in json.loads(replies)]


@pytest.fixture
def folder(stored, disk):
    return shutil.copytree(stored[0], Path(disk["hicache_storage_dir"]))


def migrate(*words):
    return dispatch(["migrate-cache", *map(str, words)], "ledgerserve")


def entries(folder):
    return {path: path.read_bytes() for path in folder.glob("*/*.kv")}


def assert_hits(local, disk, cases, expected):
    for (model, settings), bits in zip(cases, expected, strict=True):
        server = local(model, **settings, **disk)
        reply = server.generate(PROMPT)
        assert (reply.started.from_storage, reply.bits, server.tiers.warnings) == (144, bits, []), (model, settings)


def test_on_the_cpu_back_end_all_hit_after_the_migration_and_none_is_written_again(local, disk, folder, stored, old):
    before = entries(folder)
    assert migrate(folder, "--from", old) == 0
    assert_hits(local, disk, ON_CPU, stored[1][: len(ON_CPU)])
    assert entries(folder) == before


def test_on_the_reference_back_end_they_hit_without_it(local, disk, folder, stored):
    assert_hits(local, disk, ON_REFERENCE, stored[1][len(ON_CPU) : -len(NOW_NATIVE)])


def test_a_family_that_is_now_native_hits_on_transformers_code_and_says_so(local, disk, folder, stored, old):
    migrate(folder, "--from", old)
    cases = [(model, {"model_impl": "transformers"}) for model, _ in NOW_NATIVE]
    assert_hits(local, disk, cases, stored[1][-len(NOW_NATIVE) :])
    native = local("granite", **disk)
    assert "hits only with --model-impl transformers" in native.tiers.warnings[0]
    assert native.generate(PROMPT).started.from_storage == 0


def test_until_then_each_start_names_the_command(local, disk, folder):
    for _ in range(2):
        server = local(**WIDTHS[0], **disk)
        assert f"`ledgerserve migrate-cache {folder} --from OLD`" in server.tiers.warnings[0]
        server.generate(random_tokens(40, 1))
    assert server.generate(PROMPT).started.from_storage == 0


def test_the_command_that_it_names_can_be_pasted_into_a_shell(local, disk, folder):
    spaced = str(folder.rename(folder.with_name("my cache")))
    warning = local(**disk | {"hicache_storage_dir": spaced}).tiers.warnings[0]
    assert shlex.split(warning.split("`")[1])[2] == spaced


@pytest.mark.parametrize("model", ["llama", "qwen3_5"])
def test_a_conversation_goes_on_from_old_entries_to_new(local, disk, folder, old, model):
    migrate(folder, "--from", old)
    longer = PROMPT + random_tokens(100, 1)
    first, second = (local(model, **WIDTHS[0], **disk).generate(longer) for _ in range(2))
    assert (first.started.from_storage, second.started.from_storage) == (144, 240)
    assert first.bits == second.bits == local(model, **WIDTHS[0]).generate(longer).bits


def test_other_settings_still_miss(local, disk, folder, old):
    migrate(folder, "--from", old)
    for settings in ({"dtype": "float16"}, WIDTHS[0] | {"json_model_override_args": {"rope_theta": 6000.0}}):
        assert local(**settings, **disk).generate(PROMPT).started.from_storage == 0


def test_the_old_install_is_found_however_it_was_made(folder, old, tmp_path):
    site, editable = (tmp_path / name / "lib/python3.11/site-packages" for name in ("venv", "editable"))
    shutil.copytree(old / "ledgerserve", site / "ledgerserve")
    for path, text in {
        site / "torch-2.11.0.dist-info/METADATA": "Name: torch\nVersion: 2.11.0\n",
        editable / "ledgerserve-0.1.0.dist-info/direct_url.json": json.dumps({"url": old.as_uri()}),
    }.items():
        path.parent.mkdir(parents=True)
        path.write_text(text)
    (site / "other.pth").write_bytes("/home/josé/src\n".encode("latin-1"))
    kept = shutil.copy(next(old.glob("ledgerserve/**/_kernels*.so")), tmp_path / "kept.so")
    for place in (old, kept, old / "ledgerserve", tmp_path / "editable", tmp_path / "venv", site):
        migrate(folder, "--from", place)
    migrate(folder, "--from", old, "--torch", "2.12.0")
    assert [install.torch for install in read_note(folder)] == [version("torch"), "2.11.0", "2.12.0"]
    assert len({install.library for install in read_note(folder)}) == 1


def test_mistakes_are_refused_and_change_nothing(folder, old, tmp_path):
    for words, message in [
        ((tmp_path / "typo", "--from", old), "holds no disk tier"),
        ((folder, "--from", tmp_path), "has no ledgerserve/"),
        ((folder, "--from", old / "setup.py"), "has no ledgerserve/"),
        ((folder, "--from", ROOT), "later release"),
        ((folder,), "required: --from"),
    ]:
        with pytest.raises(ConfigError, match=message):
            migrate(*words)
    assert read_note(folder) is None


@pytest.mark.parametrize("content", ["{", '{"version": 2, "installs": []}', '{"a":' + "[" * 5000], ids=len)
def test_a_note_that_cannot_be_read_is_a_warning_and_is_not_overwritten(local, disk, folder, old, content):
    (folder / NOTE).write_text(content)
    assert f"Cannot read {folder / NOTE}" in local(**disk).tiers.warnings[0]
    with pytest.raises(ConfigError, match="Delete it"):
        migrate(folder, "--from", old)
    assert (folder / NOTE).read_text() == content


def test_a_folder_of_this_release_gets_no_warning_even_if_it_was_deleted_meanwhile(local, disk):
    server = local(**disk)
    shutil.rmtree(disk["hicache_storage_dir"])
    server.generate(PROMPT)
    assert local("granite", **disk).tiers.warnings == []
