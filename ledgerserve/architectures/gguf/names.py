"""Which files are one GGUF model, and which model a tag such as Q4_K_M names."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ledgerserve.protocol.errors import ConfigError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# Published beside models: encoders of images, calibration data and draft heads.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[-.])imatrix(_\w+)?\.gguf|^(\.|(mtp|eagle3|dflash|dspark)-)", re.IGNORECASE)
_ON_HUB = re.compile(r"(?:https://)?(?P<host>(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+)(?:[:/](.+))?")
_DEFAULT_TAGS = "Q4_K_M", "Q8_0"
_MOST_LISTED = 40


def is_gguf(path: Path) -> bool:
    """A model is a folder, or the first of its GGUF files. Ollama's have no suffix."""
    return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())


def part_names(name: str) -> list[str]:
    """Those of all the files of a model, given any one."""
    if not (part := _PART.fullmatch(name)) or not int(part[3]):
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[3]}{part[4]}" for number in range(1, int(part[3]) + 1)]


def part_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]


def split_tag(name: str) -> tuple[str, str | None]:
    place, _, tag = name.rpartition(":")
    return (place, tag) if place and tag else (name, None)


def hub_name(name: str) -> tuple[str, str | None] | None:
    """The repository and the tag, for OWNER/NAME:TAG, OWNER/NAME/FILE.gguf and hf.co/OWNER/NAME."""
    if not (found := _ON_HUB.fullmatch(name)):
        return None
    host, repository, tag = found.groups()
    if not (host or name.endswith(f":{tag}") or (tag or "").lower().endswith(".gguf")):
        return None
    return repository, None if tag in (None, "latest") else re.sub("^(blob|resolve)/main/", "", tag)


def local_gguf(path: Path, tag: str | None, *, required: bool) -> Path | None:
    """Links are not followed: in the hub's cache, only they have the names of the parts."""
    if not path.is_dir():
        if tag:
            raise ConfigError(f"{path} is a file, so there is nothing for :{tag} to choose. Drop it.")
        return part_paths(path.parent.resolve() / path.name)[0]
    if models := models_in(path):
        return path.resolve() / choose_model(models, tag, str(path), has_default=False)
    if required or tag:
        asked = f":{tag}" if tag else "--load-format gguf"
        raise ConfigError(f"{path} holds no GGUF model. Name one, or drop {asked}.")
    return None


def models_in(folder: Path) -> list[str]:
    """Repositories keep a model of many parts in a folder of its own."""
    return models_among(str(path.relative_to(folder)) for depth in ("*", "*/*") for path in folder.glob(depth))


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each. One that is there both whole and in parts is taken whole."""
    found = {file for file in files if file.lower().endswith(".gguf")}
    firsts = {part_names(file)[0] for file in found if not _NOT_A_MODEL.search(PurePosixPath(file).name)}
    return sorted(file for file in firsts if _whole_name(file) == file or _whole_name(file) not in found)


def choose_model(models: list[str], tag: str | None, where: str, *, has_default: bool) -> str:
    """`tag` is a word of the file's name, or all of it."""
    if tag is None:
        defaults = (_tagged(models, usual) for usual in _DEFAULT_TAGS if has_default)
        matches = next(filter(None, defaults), models)
    else:
        matches = _tagged(models, tag)
    if len(matches) == 1:
        return matches[0]
    problem = f"{len(matches) or 'no'} GGUF models" + (f" tagged {tag}" if tag else "")
    choices = matches or models
    listed = ", ".join(choices[:_MOST_LISTED]) + " and more" * (len(choices) > _MOST_LISTED)
    remedy = f" Choose one as {where}:TAG, by its type or its file's name: {listed}."
    raise ConfigError(f"{where} has {problem}." + remedy * bool(choices))


def _tagged(models: list[str], tag: str) -> list[str]:
    if named := [file for file in models if part_names(tag)[0] in (file, PurePosixPath(file).name)]:
        return named
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}[-./]", re.IGNORECASE)
    matches = [file for file in models if word.search(file)]
    # UD-Q4_K_M is another recipe than Q4_K_M.
    return [file for file in matches if f"ud-{tag}".lower() not in file.lower()] or matches


def _whole_name(file: str) -> str:
    return part[1] + part[4] if (part := _PART.fullmatch(file)) else file
