"""Every tier, and the hand-off, know an adapter by its content."""

import hashlib
import struct

import pytest
from support.local import hand_over, new_kv_transfer
from support.workers import random_tokens

from ledgerserve.architectures.lora.reader import read_adapter
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.records import prefix_keys
from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.inputs import Inputs

PROMPT, LORA = random_tokens(100), {"enable_lora": True, "max_lora_rank": 4, "lora_target_modules": ["all"]}


@pytest.fixture
def refs(tiny_model, tiny_adapters, tmp_path):
    """Two contents under one name."""
    spec, refs = read_model_spec(tiny_model, Config()), []
    for name in "ab":
        adapter = read_adapter(tiny_adapters[name], spec)
        (tmp_path / name).write_bytes(adapter.data)
        refs.append(AdapterRef("same", adapter.digest, str(tmp_path / name)))
    return refs


def test_the_digest_follows_the_first_pages_tokens_and_no_salt_can_stand_for_it():
    root, digest, tokens = bytes(32), b"d" * 32, struct.pack("<2i", 1, 2)
    first = hashlib.sha256(hashlib.sha256(root).digest() + tokens + digest).digest()
    keys = prefix_keys(root, Inputs([1, 2, 1, 2], adapter=AdapterRef("a", digest, "")), 2)
    assert keys[1:] == [first, hashlib.sha256(first + tokens).digest()]
    assert not set(keys[1:]) & set(prefix_keys(root, Inputs([1, 2, 1, 2], digest.decode()), 2))


def test_the_disk_keeps_each_adapters_kv_apart_and_shares_the_bases(local, disk, tiny_model, refs):
    plain, server = local(tiny_model, **disk), local(tiny_model, **disk, **LORA)
    plain.generate(PROMPT)
    first = server.generate(PROMPT, adapter=refs[0])
    assert first.started.cached_tokens == 0
    for adapter, stored in (refs[1], 0), (None, 96), (refs[0], 96):
        server.flush()
        reply = server.generate(PROMPT, adapter=adapter)
        assert reply.started.from_storage == stored and (reply.bits == first.bits) == (adapter is refs[0])


def test_a_hand_off_needs_the_same_adapter_on_both_sides(local, tiny_model, refs):
    prefill = local(tiny_model, disaggregation_mode="prefill", disaggregation_bootstrap_port=0, **LORA)
    decode = local(tiny_model, disaggregation_mode="decode", **LORA)
    _, reply = hand_over(prefill, decode, PROMPT, adapter=refs[0])
    assert reply.wait().bits == prefill.generate(PROMPT, adapter=refs[0]).bits
    for other in refs[1], None:
        kv_transfer = new_kv_transfer(prefill)
        prefill.submit(PROMPT, 1, kv_transfer=kv_transfer, adapter=refs[0])
        assert "adapters" in decode.submit(PROMPT, kv_transfer=kv_transfer, adapter=other).error
