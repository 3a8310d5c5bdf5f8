"""Finds a model's files: in a folder, or on the Hugging Face hub."""

from contextlib import nullcontext
from pathlib import Path

from ledgerserve.architectures.files import read_json_object
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

_DESCRIPTION = ["*.json", "*.txt", "*.jinja", "*.model"]
_OTHER_FORMATS = ["onnx/*", "original/*", "openvino/*", "runs/*"]
_INDEX = "model.safetensors.index.json"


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
    fetch_weights(config, name, folder)
    if config.speculative_algorithm == "EAGLE3" and _downloads(config, name) and not any(folder.glob("*.safetensors")):
        _download(config, name, folder.name, ["pytorch_model.bin"], quiet=False)  # Many heads have only this.
    return folder


def fetch_weights(config: Config, model: str, folder: Path) -> None:
    """Completes the folder that holds the model's description."""
    if not _downloads(config, model):
        return
    names = ["model.safetensors"]
    if (folder / _INDEX).exists():
        names = sorted({str(name) for name in read_json_object(folder / _INDEX).get("weight_map", {}).values()})
    if not all((folder / name).exists() for name in names):
        # The folder is named after its commit, and the branch may have moved since.
        _download(config, model, folder.name, names, quiet=False)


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
    return _download(config, name, revision, _DESCRIPTION, quiet=True)


def _download(config: Config, name: str, revision: str | None, patterns: list[str], *, quiet: bool) -> Path:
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
                ignore_patterns=_OTHER_FORMATS,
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
        raise ConfigError(
            f"{name} is not a folder, and could not be downloaded: {cause}. "
            "Check the name, the connection and the free disk space, or name a folder."
        ) from error
    return Path(folder)
