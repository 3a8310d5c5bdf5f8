"""What stored KV depends on, and what a rank's records hold."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import msgspec
from torch import Tensor

from ledgerserve.model_executor.copies.ports import row_bytes
from ledgerserve.model_executor.weights import weight_files
from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.messages import WorkerInfo
from ledgerserve.protocol.model_parts import Shard
from ledgerserve.protocol.model_spec import ModelSpec
from ledgerserve.protocol.version import VERSION
from ledgerserve.transport.disk_store import FORMAT
from ledgerserve.transport.records import KV_DTYPE, PAGE_SIZE, Block, Identity, Share, width_of

HASHING_THREADS = 8
WEIGHTS, RELEASE = "the weights' digest", "ledgerserve's version"
# Raise it when a change outside the cpu kernels alters the bits of KV or states. Stored entries then miss.
NUMERICS = 1


def identify(config: Config, spec: ModelSpec, info: WorkerInfo, folder: Path, draft_folder: Path | None) -> Identity:
    """Every value is the resolved one, so `auto` agrees with what it stands for."""

    def weights(folder: Path) -> str:
        return weights_digest(config, None if config.load_format == "dummy" else folder)

    model: list[object] = [
        msgspec.structs.replace(spec, shard=Shard(), context_length=0, eos_token_ids=(), warnings=())
    ]
    if spec.implementation == "transformers":  # Its code reads keys that we do not know of.
        model += [_file_digest(folder / "config.json"), config.json_model_override_args, version("transformers")]
    draft = draft_folder and f"{weights(draft_folder)}/{_file_digest(draft_folder / 'config.json')[:16]}"
    return {
        RELEASE: VERSION,
        "kernel_backend (--kernel-backend)": info.kernel_backend,
        "dtype (--dtype)": info.dtype,
        KV_DTYPE: info.kv_cache_dtype,
        PAGE_SIZE: str(config.page_size),
        "quantization (--quantization)": config.quantization or "none",
        WEIGHTS: weights(folder),
        "the digest of the model's configuration": _digest(model)[:32],
        "the draft model (--speculative-draft-model-path)": draft or "none",
    }


def weights_digest(config: Config, folder: Path | None) -> str:
    """Of every byte: a fine-tune may change a few rows, and neither names nor dates say what a file holds."""
    if folder is None:
        return f"dummy with seed {config.random_seed or 0}"
    pickled = folder / "pytorch_model.bin"  # Many EAGLE3 heads have nothing else.
    files = [pickled] if pickled.exists() and not any(folder.glob("*.safetensors")) else weight_files(folder)
    with ThreadPoolExecutor(HASHING_THREADS) as threads:
        return _digest(list(threads.map(_file_digest, files)))[:32]


def numerics_digest(backend_numerics: str, shard: Shard) -> str:
    """What decides the last bits. Another TP size gives others, even where the heads are the same."""
    return _digest([NUMERICS, backend_numerics, version("torch"), shard.mlp.size, shard.mixer.size])


def storage_root(identity: Identity, numerics: str, share: Share) -> bytes:
    """The two sides of a hand-off must be one release, but what is stored outlives it."""
    settings = {name: value for name, value in identity.items() if name != RELEASE}
    return bytes.fromhex(_digest([FORMAT, settings, numerics, share]))


def share_of(spec: ModelSpec, kv: list[Tensor], lanes: list[tuple[Tensor, range]], states: list[Tensor]) -> Share:
    layers = [index for index in spec.own_layers if not spec.layer_kinds[index].recurrent]
    page = []
    if layers:
        heads, parts = spec.shard.mixer.part(spec.kv_heads, "KV heads", replicate=True), len(kv) // len(layers)
        page = [_block(f"kv.{layers[at // parts]}.{at % parts}", heads, row_bytes(pool)) for at, pool in enumerate(kv)]
    page += [_block(f"draft.{at}", heads, row_bytes(pool)) for at, (pool, heads) in enumerate(lanes)]
    state = _state_blocks(spec)
    assert width_of(state) == sum(map(row_bytes, states)), "the back end lays out states in a way of its own"
    return Share(tuple(page), tuple(state))


def _state_blocks(spec: ModelSpec) -> list[Block]:
    """Each layer has the convolution's latest inputs, oldest first, and then a matrix for each value head."""
    whole, own, split = spec.recurrence, spec.state, spec.shard.mixer
    if whole is None or own is None:
        return []
    keys, values = split.part(whole.key_heads, "key heads", replicate=True), split.part(whole.value_heads, "heads")
    blocks = []
    for layer in (index for index in spec.own_layers if spec.layer_kinds[index].recurrent):
        for tap in range(own.conv_width - 1):
            for name, heads, floats in (("q", keys, own.keys), ("k", keys, own.keys), ("v", values, own.values)):
                blocks.append(_block(f"inputs.{layer}.{tap}.{name}", heads, 4 * floats))
        blocks.append(_block(f"matrices.{layer}", values, 4 * own.key_dim * own.values))
    return blocks


def _block(name: str, heads: range, size: int) -> Block:
    return Block(name, heads.start, len(heads), size // len(heads))


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def _file_digest(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # The hub's cache names a large file by its SHA-256.
    try:
        with target.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"Cannot read {path} to identify the model: {error.strerror}. Check it.") from error
