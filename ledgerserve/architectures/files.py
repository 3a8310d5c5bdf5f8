"""Which files of a model's folder hold its weights."""

from pathlib import Path

from ledgerserve.architectures.spec import read_json_object
from ledgerserve.protocol.errors import ConfigError

AGAIN = "Download or copy the model again."


def weight_files(folder: Path) -> list[Path]:
    """Some folders also hold a second copy of the weights under other names, so the usual names come first."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        shards = read_json_object(index).get("weight_map")
        if not isinstance(shards, dict):
            raise ConfigError(f"{index} has no weight_map. {AGAIN}")
        return sorted({folder / str(name) for name in shards.values()})
    if files := sorted(folder.glob("[!.]*.safetensors")):
        return files
    raise ConfigError(
        f"{folder} has no .safetensors files, and we read no other format. "
        "Convert the model with transformers' save_pretrained, or use --load-format dummy for random weights."
    )
