"""Finds a model's files: on this machine, or on the Hugging Face hub."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ledgerserve.architectures.draft import naming_the_draft, read_draft_spec
from ledgerserve.architectures.files import (
    PICKLES,
    SAFETENSORS,
    SAFETENSORS_INDEX,
    SHARDS,
    listed_files,
    named_weights,
    read_json_object,
)
from ledgerserve.architectures.gguf.names import hub_name, is_gguf, local_gguf, split_tag
from ledgerserve.architectures.scheme_reader import read_scheme
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.gguf_files import OTHER_WEIGHTS, FetchGguf, fetch_gguf, has_only_gguf
from ledgerserve.runtime.hub import GO_ONLINE, UnreachableError, download

logger = logging.getLogger(__name__)

_DESCRIPTION = ["*.json", "*.txt", "*.jinja", "*.model"]
_OWN_CODE = ["*.py", "*.tiktoken"]
_OTHER_FORMATS = ["onnx/*", "original/*", "openvino/*", "runs/*"]
_ANY_SAFETENSORS = "*.safetensors"
_TOKENIZER = "tokenizer*"
_MODEL_FLAG, _TOKENIZER_FLAG = "--model-path", "--tokenizer-path"


def fetch_description(config: Config, gguf: FetchGguf = fetch_gguf) -> tuple[Path, Path]:
    """The model's folder and the tokenizer's, without the weights: a model that cannot run is refused before those.

    A GGUF file takes the place of a folder, and comes with its weights.
    """
    model = _find(config, config.model_path, config.revision, _MODEL_FLAG, gguf)
    if is_gguf(model) and config.load_format == "safetensors":
        raise ConfigError(f"--load-format safetensors rules out {model}. Drop it.")
    own = config.tokenizer_path == config.model_path and not _is_local(config.model_path)
    if config.tokenizer_path is None or own:
        return model, model
    return model, _find(config, config.tokenizer_path, None, _TOKENIZER_FLAG, gguf)


def fetch_draft(config: Config, gguf: FetchGguf = fetch_gguf) -> Path | None:
    if (name := config.speculative_draft_model_path) is None:
        return None
    folder = _find(config, name, None, "--speculative-draft-model-path", gguf)
    with naming_the_draft(config):  # These refusals need no weights.
        if config.speculative_algorithm == "STANDALONE":
            read_draft_spec(folder, replace(config, quantization=None))
        elif (description := folder / "config.json").exists():
            read_scheme(folder, read_json_object(description))
    fetch_weights(config, name, folder)
    return folder


def may_download(config: Config, model: str, folder: Path) -> bool:
    """Whether `fetch_weights` has anything to look for."""
    if is_gguf(folder) or not _downloads(config, model):
        return False
    return not any(_has_all(folder, name) for name in _usual_weights(folder))


def fetch_weights(config: Config, model: str, folder: Path) -> None:
    """Completes the folder that holds the model's description, with one copy of the weights."""
    if not may_download(config, model, folder):
        return
    from huggingface_hub import constants

    usual = _usual_weights(folder)
    pickles = () if config.load_format == "safetensors" and model != config.speculative_draft_model_path else PICKLES
    unreachable = None
    for name in dict.fromkeys((*usual, SAFETENSORS, SAFETENSORS_INDEX, SHARDS, *pickles, _ANY_SAFETENSORS)):
        patterns = [path.relative_to(folder).as_posix() for path in listed_files(folder, name)]
        if patterns and not unreachable and ("*" in name or not _has_all(folder, name)):
            try:
                # The folder is named after its commit, and the branch may have moved since.
                download(config, model, folder.name, patterns, ["*/*"] if "*" in name else [], quiet=False)
            except UnreachableError as error:
                unreachable = error
        if _has_all(folder, name):
            return
    if unreachable or constants.HF_HUB_OFFLINE:
        cause = unreachable or "HF_HUB_OFFLINE is set"
        raise ConfigError(f"The cache lacks weights of {model}, and the hub cannot be reached: {cause}. {GO_ONLINE}")


def fetch_stages(config: Config, spec: ModelSpec, folder: Path) -> None:
    """The weights that sentence-transformers keeps in folders of their own."""
    for stage in spec.pooling.folders if spec.pooling and _downloads(config, config.model_path) else ():
        for name in (SAFETENSORS, PICKLES[0]):
            if not any((folder / stage / one).exists() for one in (SAFETENSORS, PICKLES[0])):
                with suppress(UnreachableError):  # The cache may have the other file. Loading names what is missing.
                    download(config, config.model_path, folder.name, [f"{stage}/{name}"], [], quiet=True)


def _usual_weights(folder: Path) -> list[str]:
    return [named] if (named := named_weights(folder)) else [SAFETENSORS, SAFETENSORS_INDEX]


def _has_all(folder: Path, name: str) -> bool:
    """`name` may be a pattern. The name of a shard says how many there are."""
    if "*" in name:
        found = list(folder.glob(name))
        return bool(found) and all(
            len(found) >= int(count) for path in found for count in re.findall(r"-of-(\d+)", path.name)
        )
    files = listed_files(folder, name)
    return bool(files) and all(map(Path.exists, files))


def _downloads(config: Config, model: str) -> bool:
    return config.load_format != "dummy" and not _is_local(model)


def _is_local(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))  # Unlike pathlib, it does not raise for a name that is too long.


def _find(config: Config, name: str, revision: str | None, flag: str, gguf: FetchGguf) -> Path:
    """A folder, or the first file of a GGUF model."""
    only_gguf = flag == _MODEL_FLAG and config.load_format == "gguf"
    place, tag = (name, None) if os.path.exists(os.path.expanduser(name)) else split_tag(name)
    if os.path.exists(path := Path(place).expanduser()):
        if revision is not None:
            raise ConfigError(f"--revision picks a version on the hub, but {flag} {name} is on this machine. Drop one.")
        if not (path.is_file() or tag or only_gguf) and _is_complete(path, flag):
            return path.resolve()
        return local_gguf(path, tag, required=only_gguf) or path.resolve()
    if named := hub_name(name):
        return gguf(config, *named, revision)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.lower().endswith(".gguf"):
        kind = "file" if name.lower().endswith(".gguf") else "folder"
        raise ConfigError(f"There is no {kind} {name}. Check the path, or name a hub model as OWNER/NAME.")
    if only_gguf:
        return gguf(config, name, None, revision)
    try:
        patterns = _DESCRIPTION + _OWN_CODE * config.trust_remote_code
        folder = download(config, name, revision, patterns, _OTHER_FORMATS, quiet=True)
    except UnreachableError as error:
        if has_only_gguf(config, name, revision):
            return gguf(config, name, None, revision)
        return _cached_folder(config, name, revision, error)
    # Many GGUF repositories have a config.json, but hardly any has a tokenizer.
    is_plain = any(folder.glob(_TOKENIZER)) or not has_only_gguf(config, name, revision)
    return folder if is_plain else gguf(config, name, None, revision)


def _is_complete(folder: Path, flag: str) -> bool:
    """Whether it can do without the GGUF files that it may hold."""
    if flag == _TOKENIZER_FLAG:
        return any(folder.glob(_TOKENIZER))
    return (folder / "config.json").exists() and any(path.suffix in OTHER_WEIGHTS for path in folder.iterdir())


def _cached_folder(config: Config, name: str, revision: str | None, error: UnreachableError) -> Path:
    """Transformers caches only the files that it reads, which are fewer than we ask for."""
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        if isinstance(path := try_to_load_from_cache(name, file, config.download_dir, revision), str):
            logger.warning("The hub cannot be reached, so only the cached files of %s are used: %s.", name, error)
            return Path(path).parent
    raise ConfigError(f"{name} is not a folder or in the cache, and the hub cannot be reached: {error}. {GO_ONLINE}")
