"""KV events and block hashes, byte for byte as SGLang publishes them."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Literal

import msgspec

Medium = Literal["GPU", "CPU_PINNED"]  # Routers take "GPU" for the tier that computes, so a CPU says it too.


class BlockStored(msgspec.Struct, tag=True, omit_defaults=True):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: Medium
    cache_salt: str | None = None
    lora_name: str | None = None  # A router that matches by tokens needs it, to tell an adapter's from the base's.


class BlockRemoved(msgspec.Struct, tag=True):
    block_hashes: list[int]
    medium: Medium


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


KvEvent = BlockStored | BlockRemoved | AllBlocksCleared


def root_digest(salt: str) -> bytes:
    return hashlib.sha256(b"sglang-cache-salt-v1\0" + salt.encode()).digest() if salt else b""


def page_digests(previous: bytes, tokens: Sequence[int], page_size: int, extra: bytes = b"") -> list[bytes]:
    """One for each whole page. `previous` is the digest of the page before them, or the `root_digest`.

    `extra` is the first page's `Inputs.extra_keys`. SGLang keys images and adapters in ways of its own.
    """
    data, step, digests = struct.pack(f"<{len(tokens)}I", *tokens), 4 * page_size, []
    for end in range(step, len(data) + 1, step):
        previous, extra = hashlib.sha256(previous + data[end - step : end] + extra).digest(), b""
        digests.append(previous)
    return digests


def block_hashes(digests: Sequence[bytes], namespace: str = "") -> list[int]:
    """Dynamo's format gives the salt as `namespace`."""
    if namespace:
        name = namespace.encode()
        seed = hashlib.sha256(b"sglang-kv-event-namespace-v1\0\1" + struct.pack("<Q", len(name)) + name).digest()
        digests = [hashlib.sha256(seed + digest[:8]).digest() for digest in digests]
    return [int.from_bytes(digest[:8], signed=True) for digest in digests]
