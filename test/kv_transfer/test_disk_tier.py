import hashlib
import os
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support.workers import random_tokens

from ledgerserve.kv_transfer import disk_store
from ledgerserve.kv_transfer.disk_store import INCOMING, USAGE, DiskStore, Entry
from ledgerserve.kv_transfer.records import CopyError
from ledgerserve.protocol.errors import ConfigError

PROMPT = random_tokens(100)


def entries(disk):
    """From the start of the prompt on."""
    return sorted(Path(disk["hicache_storage_dir"]).glob("*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def from_disk(server, prompt=PROMPT, **fields):
    return server.generate(prompt, **fields).started.from_storage


def test_the_stored_format_is_the_documented_one(tmp_path):
    key, payload = bytes(range(32)), np.arange(200, dtype=np.uint8)
    DiskStore(tmp_path, 2**20).write([Entry(key, 10**18, 1)], payload[None])
    fields = b"LSKV" + struct.pack("<HHQ", 1, 1, 200) + key
    checksum = struct.pack("<I", zlib.crc32(fields + payload.tobytes()))
    assert (tmp_path / "00" / f"{key.hex()}.kv").read_bytes() == fields + checksum + payload.tobytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["00", "ledgerserve.installs", "ledgerserve.usage"]
    assert (tmp_path / "ledgerserve.installs").read_bytes() == b'{"version":1,"installs":[]}'
    assert (tmp_path / "ledgerserve.usage").read_bytes() == b"00000000000000004096"


def test_the_keys_are_the_documented_ones(local, disk):
    server = local("qwen3_5_text", **disk)
    server.generate(PROMPT[:40], 1, cache_salt="é")
    keys = [hashlib.sha256(server.tiers._disk.roots[0] + "é".encode()).digest()]
    for first in (0, 16):
        keys.append(hashlib.sha256(keys[-1] + struct.pack("<16i", *PROMPT[first : first + 16])).digest())
    keys.append(hashlib.sha256(keys[-1] + b"state").digest())
    assert {path.stem for path in entries(disk)} == {key.hex() for key in keys[1:]}


def test_an_entry_of_another_format_is_left_alone_until_it_is_the_oldest(tmp_path):
    (foreign := tmp_path / "ff" / f"{'f' * 64}.kv").parent.mkdir()
    foreign.write_bytes(b"LSKV\x02\x00" + bytes(100))
    os.utime(foreign, ns=(0, 0))
    store = DiskStore(tmp_path, 3 * 4096)
    for at in range(3):
        assert foreign.exists()
        store.write([Entry(bytes([at]) * 32, 10**18)], np.zeros((1, 1), np.uint8))
    assert not foreign.exists()


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o755, 0o600), (0o775, 0o660)])
def test_only_those_who_share_the_folder_can_read_entries(tmp_path, folder_mode, file_mode):
    tmp_path.chmod(folder_mode)
    umask = os.umask(0o002)
    try:
        DiskStore(tmp_path, 2**20).write([Entry(bytes(32), 0)], np.zeros((1, 1), np.uint8))
    finally:
        os.umask(umask)
    assert next(tmp_path.glob("*/*.kv")).stat().st_mode & 0o777 == file_mode


def test_other_files_are_overwritten_neither_by_name_nor_through_a_link(tmp_path):
    for path in (bystanders := [tmp_path / "usage", tmp_path / "incoming"]):
        path.write_text("mine")
    store, entry = DiskStore(tmp_path, 2**20), ([Entry(bytes(32), 0)], np.zeros((1, 1), np.uint8))
    store.write(*entry)
    for name in (INCOMING, USAGE):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).symlink_to(bystanders[0])
        with pytest.raises(CopyError, match="Cannot write"):
            store.write(*entry)
    assert [path.read_text() for path in bystanders] == ["mine"] * 2


def test_any_change_to_an_entry_is_a_miss(tmp_path):
    store, key, payload = DiskStore(tmp_path, 2**20), bytes(32), np.arange(20, dtype=np.uint8)
    store.write([Entry(key, 0)], payload[None])
    path = next(tmp_path.glob("*/*.kv"))
    sound = path.read_bytes()
    assert store.read(key, np.empty(20, np.uint8)) == 0
    for at in range(len(sound)):
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]):
            path.write_bytes(damaged)
            assert store.read(key, np.empty(20, np.uint8)) is None
            assert not path.exists()


def test_servers_that_share_a_folder_keep_to_its_cap_and_to_their_own_files(tmp_path):
    (bystander := tmp_path / "ab" / "notes.kv").parent.mkdir()
    bystander.write_bytes(b"mine")

    def write(number):
        store = DiskStore(tmp_path, 40 * 4096)
        for at in range(60):
            store.write([Entry(bytes([at, number]) * 16, at)], np.full((1, 4000), at, np.uint8))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write, range(3)))
    kept = [path for path in tmp_path.glob("*/*.kv") if path != bystander]
    assert 36 <= len(kept) <= 40 and int((tmp_path / USAGE).read_text()) == 4096 * len(kept)
    assert sum(path.parent.name == f"{59:02x}" for path in kept) == 3
    assert bystander.read_bytes() == b"mine"


def test_a_writer_that_never_lets_go_costs_only_the_write(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_store, "LOCK_TIMEOUT_S", 0.01)
    store = DiskStore(tmp_path, 2**20)
    with (tmp_path / USAGE).open() as usage, pytest.raises(CopyError, match="locked"):
        disk_store.fcntl.flock(usage, disk_store.fcntl.LOCK_EX)
        store.write([Entry(bytes(32), 0)], np.zeros((1, 1), np.uint8))


def test_running_servers_share_what_each_stores(local, disk):
    first, second = local(**disk), local(**disk)
    expected = first.generate(PROMPT).bits
    reply = second.generate(PROMPT)
    assert (reply.bits, reply.started.from_storage) == (expected, 96)
    assert sum(done.moved_bytes for done in second.copied if done.kind == "store") == 0


def test_a_torn_page_is_a_miss_from_there_on_and_is_written_again(local, disk):
    expected = local(**disk).generate(PROMPT).bits
    torn = entries(disk)[3]
    torn.write_bytes(torn.read_bytes()[:-1000] + bytes(1000))
    replies = [local(**disk).generate(PROMPT) for _ in range(2)]
    assert [(reply.bits, reply.started.from_storage) for reply in replies] == [(expected, 48), (expected, 96)]


def test_a_hybrid_falls_back_to_the_deepest_sound_state(local, disk):
    first = local("qwen3_5_text", **disk)
    first.generate(PROMPT[:40], 1)
    expected = first.generate(PROMPT, 1).bits
    state = [path for path in entries(disk) if path.stat().st_size == 52 + first.worker.info.state_bytes][-1]
    state.write_bytes(state.read_bytes()[:-4] + b"torn")
    reply = local("qwen3_5_text", **disk).generate(PROMPT, 1)
    assert (reply.bits, reply.started.from_storage) == (expected, 32)


def test_the_cap_keeps_the_start_of_the_latest_prompt(local, disk):
    server = local(hicache_storage_size=60_000, **disk)
    for prompt in (random_tokens(100, 1), PROMPT):
        server.generate(prompt)
    assert sum(path.stat().st_size for path in entries(disk)) <= 60_000
    assert len(entries(disk)) == 4 and from_disk(local(**disk)) >= 48


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_a_miss(local, disk, caplog, monkeypatch):
    server, real_open = local(**disk), os.open

    def open_on_a_full_disk(path, *arguments, **options):
        return real_open("/dev/full" if Path(path).name == INCOMING else path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_on_a_full_disk)
        expected = server.generate(PROMPT).bits
    assert "No space left on device" in server.copied[-1].error and "Requests go on without it" in caplog.text
    reply = local(**disk).generate(PROMPT)
    assert (reply.bits, reply.started.from_storage) == (expected, 0)
    assert from_disk(local(**disk)) == 96  # There is room again.


def test_the_folder_may_be_removed_at_any_time(local, disk):
    server = local(**disk)
    shutil.rmtree(disk["hicache_storage_dir"])
    server.generate(PROMPT)
    assert from_disk(local(**disk)) == 96


def test_a_folder_or_cap_that_cannot_work_is_refused(local, disk):
    with pytest.raises(ConfigError, match="--hicache-storage-size is 100 bytes"):
        local(hicache_storage_size=100, **disk)
    Path(disk["hicache_storage_dir"]).write_text("a file")
    with pytest.raises(ConfigError, match="Give another --hicache-storage-dir"):
        local(**disk)


def test_nothing_that_changes_kv_can_hit(local, disk, checkpoint):
    first = local(**disk)
    first.generate(PROMPT)
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(checkpoint("llama"))}
    others = [
        {"quantization": "int8"},
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        {"kv_cache_dtype": "int16"},
        {"kv_cache_dtype": "fp8_e4m3"},
        {"page_size": 32},
        {"kernel_backend": "reference"},
        {"json_model_override_args": {"rope_theta": 6000.0}},
        {"load_format": "dummy"},
        {"load_format": "dummy", "random_seed": 1},
        draft,
        draft | {"speculative_draft_model_path": str(checkpoint("llama", 1))},
    ]
    if not first.worker.info.kernel_detail.startswith("portable"):
        others.append({"cpu_isa": "portable"})
    assert [from_disk(local(**disk, **settings)) for settings in others] == [0] * len(others)
    same = local(kv_cache_dtype="float32", context_length=512, max_total_tokens=512, **disk)
    assert (from_disk(same, cache_salt="other"), from_disk(same)) == (0, 96)


def test_weights_are_known_by_every_byte_and_not_by_their_path(local, disk, checkpoint, tmp_path):
    local(**disk).generate(PROMPT)
    copy = shutil.copytree(checkpoint("llama"), tmp_path / "copy")
    assert from_disk(local(copy, **disk)) == 96
    file = copy / "model.safetensors"
    weights, before = load_file(file), file.stat()
    weights["model.layers.0.self_attn.k_proj.weight"][5, 7] += 1
    save_file({name: weight.clone() for name, weight in weights.items()}, tmp_path / "changed")
    (tmp_path / "changed").replace(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert from_disk(local(copy, **disk)) == 0
