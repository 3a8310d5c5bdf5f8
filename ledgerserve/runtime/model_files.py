"""Finds a model's files: in a folder, or on the Hugging Face hub."""

import logging
import re
from contextlib import nullcontext
from pathlib import Path

from ledgerserve.architectures.files import (
    PICKLES,
    SAFETENSORS,
    SAFETENSORS_INDEX,
    SHARDS,
    listed_files,
    named_weights,
    read_json_object,
)
from ledgerserve.architectures.scheme_reader import read_scheme
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_DESCRIPTION = ["*.json", "*.txt", "*.jinja", "*.model"]
_OTHER_FORMATS = ["onnx/*", "original/*", "openvino/*", "runs/*"]
_ANY_SAFETENSORS = "*.safetensors"
_GO_ONLINE = "Check the connection and HF_HUB_OFFLINE, or name a folder."


class _UnreachableError(Exception):
    """The hub gave no answer, and the cache lacks some of what was asked for."""


def fetch_description(config: Config) -> tuple[Path, Path]:
    """The model's folder and the tokenizer's, without the weights: a model that cannot run is refused before those."""
    model = _folder(config, config.model_path, config.revision, "--model-path")
    if config.tokenizer_path in (None, config.model_path):
        return model, model
    assert config.tokenizer_path is not None
    return model, _folder(config, config.tokenizer_path, None, "--tokenizer-path")


def fetch_draft(config: Config) -> Path | None:
    if (name := config.speculative_draft_model_path) is None:
        return None
    folder = _folder(config, name, None, "--speculative-draft-model-path")
    if (description := folder / "config.json").exists():
        read_scheme(folder, read_json_object(description))  # To refuse an unknown one before the download.
    fetch_weights(config, name, folder)
    return folder


def fetch_weights(config: Config, model: str, folder: Path) -> None:
    """Completes the folder that holds the model's description, with one copy of the weights."""
    if not _downloads(config, model):
        return
    from huggingface_hub import constants

    usual = [named] if (named := named_weights(folder)) else [SAFETENSORS, SAFETENSORS_INDEX]
    if any(_has_all(folder, name) for name in usual):
        return
    pickles = () if config.load_format == "safetensors" and model != config.speculative_draft_model_path else PICKLES
    unreachable = None
    for name in dict.fromkeys((*usual, SAFETENSORS, SAFETENSORS_INDEX, SHARDS, *pickles, _ANY_SAFETENSORS)):
        patterns = [path.relative_to(folder).as_posix() for path in listed_files(folder, name)]
        if patterns and not unreachable and ("*" in name or not _has_all(folder, name)):
            try:
                # The folder is named after its commit, and the branch may have moved since.
                _download(config, model, folder.name, patterns, ["*/*"] if "*" in name else [], quiet=False)
            except _UnreachableError as error:
                unreachable = error
        if _has_all(folder, name):
            return
    if unreachable or constants.HF_HUB_OFFLINE:
        cause = unreachable or "HF_HUB_OFFLINE is set"
        raise ConfigError(f"The cache lacks weights of {model}, and the hub cannot be reached: {cause}. {_GO_ONLINE}")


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
    return Path(name).expanduser().is_dir()


def _folder(config: Config, name: str, revision: str | None, flag: str) -> Path:
    if _is_local(name):
        if revision is not None:
            raise ConfigError(f"--revision picks a version on the hub, but {flag} {name} is a folder. Drop one.")
        return Path(name).expanduser().resolve()
    if Path(name).expanduser().exists():
        raise ConfigError(f"{name} is a file. Name the folder that holds config.json and the .safetensors weights.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(f"There is no folder {name}. Check the path, or name a hub model as OWNER/NAME.")
    try:
        return _download(config, name, revision, _DESCRIPTION, _OTHER_FORMATS, quiet=True)
    except _UnreachableError as error:
        return _cached_folder(config, name, revision, error)


def _cached_folder(config: Config, name: str, revision: str | None, error: _UnreachableError) -> Path:
    """Transformers caches only the files that it reads, which are fewer than we ask for."""
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        if isinstance(path := try_to_load_from_cache(name, file, config.download_dir, revision), str):
            logger.warning("The hub cannot be reached, so only the cached files of %s are used: %s.", name, error)
            return Path(path).parent
    raise ConfigError(f"{name} is not a folder or in the cache, and the hub cannot be reached: {error}. {_GO_ONLINE}")


def _download(
    config: Config, name: str, revision: str | None, patterns: list[str], ignored: list[str], *, quiet: bool
) -> Path:
    # Imported late: it takes a third of a second, which a model in a folder need not wait for.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars() if quiet else nullcontext():
            folder = snapshot_download(
                name,
                revision=revision,
                cache_dir=config.download_dir,
                allow_patterns=patterns,
                ignore_patterns=ignored,
            )
    except errors.GatedRepoError as error:
        raise ConfigError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise ConfigError(f"{name} has no revision {revision}. Check --revision.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ConfigError(
            f"{name} is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        if isinstance(error, errors.LocalEntryNotFoundError):
            raise _UnreachableError(cause) from error
        raise ConfigError(
            f"{name} is not a folder, and could not be downloaded: {cause}. "
            "Check the name, the connection and the free disk space, or name a folder."
        ) from error
    return Path(folder)
