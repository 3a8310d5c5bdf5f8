"""What the nodes of one server must agree on, and how a difference is named."""

import dataclasses
import hashlib
import json
from pathlib import Path

import msgspec

from ledgerserve.architectures.files import weight_files
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.tiktoken_file import RANKS
from ledgerserve.config.settings import ALWAYS_ON, API, LOGS, NETWORK, OPERATIONS, flag_of
from ledgerserve.protocol.version import VERSION
from ledgerserve.runtime.launch import Launch

# These describe a machine, or say where files are. What the files hold is compared instead.
_OWN_SETTINGS = {
    *("node_rank", "dist_init_addr", "base_gpu_id", "cpu_threads", "cpu_isa", "memory_budget", "mem_fraction_static"),
    *("model_path", "tokenizer_path", "served_model_name", "revision", "download_dir", "speculative_draft_model_path"),
    *("enable_lora", "lora_paths"),  # Node 0 has the adapters, and tells the others what their slots must hold.
    *("hicache_storage_dir", "hicache_storage_size", "cluster_secret", "cluster_secret_file"),
}
_OWN_GROUPS = API, NETWORK, OPERATIONS, LOGS, ALWAYS_ON
_SAMPLES, _SAMPLE_BYTES = 256, 4096
_MOST_NAMED = 8


def facts(launch: Launch) -> dict[str, str]:
    config = launch.config
    groups = {field.name: field.metadata["group"] for field in dataclasses.fields(config)}
    shared = {name for name, group in groups.items() if group not in _OWN_GROUPS} - _OWN_SETTINGS
    found: dict[str, object] = {"the version": VERSION}
    for name, value in msgspec.to_builtins(config).items():
        if name in shared or (name == "random_seed" and config.load_format == "dummy"):
            found[flag_of(name)] = value
    found |= {f"the model's {name}": value for name, value in launch.spec.facts().items()}
    found["the vision tower's digest"] = hashlib.sha256(msgspec.json.encode(launch.spec.vision)).hexdigest()[:16]
    tokenizer = Path(launch.tokenizer_folder)
    files = [tokenizer] if is_gguf(tokenizer) else [tokenizer / "tokenizer.json", tokenizer / RANKS]
    found["the tokenizer's digest"] = _digest(files)
    if config.load_format != "dummy":
        found["the weights' digest"] = _digest(weight_files(Path(launch.model_folder)))
        if launch.draft_folder is not None:
            found["the draft weights' digest"] = _digest(weight_files(Path(launch.draft_folder)))
    return {name: json.dumps(value, sort_keys=True) for name, value in found.items()}


def differences(ours: dict[str, str], theirs: dict[str, str], node: int) -> str | None:
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if not names:
        return None
    named = [
        f"{name[:80]} is {ours.get(name, 'unset')[:80]} on node 0 and {theirs.get(name, 'unset')[:80]} on node {node}"
        for name in names[:_MOST_NAMED]
    ]
    more = [f"and {len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return f"The nodes disagree: {'; '.join(named + more)}. Start all with the same model and flags."


def _digest(paths: list[Path]) -> str:
    """Of pieces spread through each file: enough to tell two trainings apart, without reading everything twice."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
