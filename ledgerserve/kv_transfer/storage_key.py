"""What stored KV depends on, and the root of its keys. The manual's page on stored formats defines both.

The names and values here are a stored format. One that is added must be left out while it has its old meaning.
"""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ledgerserve.architectures.files import read_json_object, weight_files
from ledgerserve.architectures.gguf.header import read_header
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.scheme_reader import side_files
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.records import KvLayout
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.messages import WorkerInfo

KEY_VERSION = 2
HASHING_THREADS = 8
_NO_EFFECT_ON_KV = ("_name_or_path", "transformers_version", "eos_token_id")

Settings = dict[str, str]


def kv_settings(config: Config, spec: ModelSpec, info: WorkerInfo, folder: Path, draft_folder: Path | None) -> Settings:
    """What must be equal for one server's KV to mean the same to another. `auto` agrees with what it stands for."""
    dummy = config.load_format == "dummy"
    settings = {
        "kernel_backend": info.kernel_backend,
        "model_impl": spec.implementation,
        "dtype": info.dtype,
        "kv_cache_dtype": info.kv_cache_dtype,
        "page_size": str(config.page_size),
        "quantization": spec.rounding(config) or "none",
        "weights": weights_digest(config, None if dummy else folder),
        "config": config_digest(folder, config.json_model_override_args),
    }
    if spec.has_long_rope:
        settings["longrope"] = "long"
    if draft_folder is not None:
        settings["draft_weights"] = weights_digest(config, None if dummy else draft_folder)
        settings["draft_config"] = config_digest(draft_folder, None)
    if spec.mtp_layer is not None:
        settings["mtp_head"] = "used"
    return settings


def storage_root(settings: Settings, numerics: Settings, layout: KvLayout) -> bytes:
    """`numerics` is what decides the last bits."""
    layouts = {
        f"{record}_layout": [[block.name, block.first_head, block.heads, block.head_bytes] for block in blocks]
        for record, blocks in (("page", layout.page), ("state", layout.state))
    }
    return bytes.fromhex(json_digest({"key_version": KEY_VERSION, **settings, **numerics, **layouts}))


def weights_digest(config: Config, folder: Path | None) -> str:
    """Of every byte: a fine-tune may change a few rows, and neither names nor dates say what a file holds."""
    if folder is None:
        return f"dummy with seed {config.random_seed or 0}"
    with ThreadPoolExecutor(HASHING_THREADS) as threads:
        return json_digest(list(threads.map(file_digest, weight_files(folder))))[:32]


def config_digest(folder: Path, overrides: dict[str, object] | None) -> str:
    """The two stay apart, because an override of the rope's scaling keeps a part of what it replaces."""
    saved = _gguf_keys(folder) if is_gguf(folder) else read_json_object(folder / "config.json")
    parts = saved, overrides or {}, *side_files(folder).values()
    return json_digest([{key: part[key] for key in part if key not in _NO_EFFECT_ON_KV} for part in parts])[:32]


def _gguf_keys(path: Path) -> dict[str, object]:
    header = read_header(path)
    return {key: header.find(key) for key in header.values if key.startswith(f"{header.architecture}.")}


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def file_digest(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # The hub's cache names a large file by its SHA-256.
    try:
        with target.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"Cannot read {path} to identify the model: {error.strerror}. Check it.") from error
