"""Chooses a GGUF model in a repository of the hub, and downloads only that."""

import glob
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from ledgerserve.architectures.gguf.config import check_start
from ledgerserve.architectures.gguf.names import choose_model, models_among, models_in, part_names
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.hub import GO_ONLINE, UnreachableError, download, file_size, first_bytes, list_files

OTHER_WEIGHTS = ".safetensors", ".bin"
_HEADER_BYTES = 32 * 2**20, 2**20  # Of the first part, which has the vocabulary, and of any other.

FetchGguf = Callable[[Config, str, str | None, str | None], Path]


def fetch_gguf(
    config: Config, name: str, tag: str | None, revision: str | None, headers_in: Path | None = None
) -> Path:
    """Gives its first file. With `headers_in`, that is a stand-in there, which has holes in place of the weights."""
    try:
        if (files := list_files(name, revision)) is None:
            return _from_cache(config, name, tag, revision)
        if not (models := models_among(files)):
            raise ConfigError(f"{name} has no GGUF model. For its other weights, name it as {name}, with no tag.")
        parts = part_names(choose_model(models, tag, name, has_default=True))
        if missing := [part for part in parts if part not in files]:
            raise ConfigError(f"{name} lacks {missing[0]}, a part of the model. Choose another file.")
        _refuse_architecture(config, name, revision, parts[0])
        if headers_in is not None:
            return _fetch_headers(name, revision, parts, Path(mkdtemp(dir=headers_in)))
        return download(config, name, revision, list(map(glob.escape, parts)), [], quiet=False) / parts[0]
    except UnreachableError as error:
        raise ConfigError(f"{name} is not in the cache, and the hub cannot be reached: {error}. {GO_ONLINE}") from error


def has_only_gguf(config: Config, name: str, revision: str | None) -> bool:
    if (files := list_files(name, revision)) is None:
        with suppress(UnreachableError):
            folder = _cached(config, name, revision)
            files = [*models_in(folder), *(path.name for path in folder.iterdir())]
    return bool(files and models_among(files) and not any(file.endswith(OTHER_WEIGHTS) for file in files))


def _fetch_headers(name: str, revision: str | None, parts: list[str], folder: Path) -> Path:
    for number, part in enumerate(parts):
        size, start = file_size(name, revision, part), first_bytes(name, revision, part, _HEADER_BYTES[number > 0])
        if not (size and start):
            raise ConfigError(f"The hub does not give the header of {part} in {name}. {GO_ONLINE}")
        with (folder / Path(part).name).open("wb") as file:
            file.write(start)
            file.truncate(size)
    return folder / Path(parts[0]).name


def _from_cache(config: Config, name: str, tag: str | None, revision: str | None) -> Path:
    folder = _cached(config, name, revision)
    try:
        return folder / choose_model(models_in(folder), tag, name, has_default=True)
    except ConfigError as error:
        raise ConfigError(f"The hub cannot be reached. In the cache, {error} {GO_ONLINE}") from error


def _cached(config: Config, name: str, revision: str | None) -> Path:
    return download(config, name, revision, [], [], quiet=True)


def _refuse_architecture(config: Config, name: str, revision: str | None, file: str) -> None:
    """Before gigabytes are downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(name, file, config.download_dir, revision), str):
        check_start(first_bytes(name, revision, file, 256), name)
