"""The Hugging Face hub, with its failures as errors that people can act on."""

from contextlib import nullcontext
from pathlib import Path

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

GO_ONLINE = "Check the connection and HF_HUB_OFFLINE, or name a folder."
_TIMEOUT_S = 30


class UnreachableError(Exception):
    """The hub gave no answer, and the cache lacks some of what was asked for."""


def download(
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
            raise UnreachableError(cause) from error
        raise ConfigError(
            f"{name} is not a folder, and could not be downloaded: {cause}. "
            "Check the name, the connection and the free disk space, or name a folder."
        ) from error
    return Path(folder)


def list_files(name: str, revision: str | None) -> list[str] | None:
    """None if the hub does not say. `download` then names the cause, or finds the cache."""
    from huggingface_hub import HfApi, errors

    try:
        info = HfApi().model_info(name, revision=revision, timeout=_TIMEOUT_S)
    except (OSError, errors.HTTPError, errors.HFValidationError):  # type: ignore[attr-defined]
        return None
    return [file.rfilename for file in info.siblings or ()]


def file_size(name: str, revision: str | None, file: str) -> int | None:
    """None if the hub does not say."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        return get_hf_file_metadata(hf_hub_url(name, file, revision=revision), timeout=_TIMEOUT_S).size
    except (OSError, errors.HTTPError):  # type: ignore[attr-defined]
        return None


def first_bytes(name: str, revision: str | None, file: str, count: int) -> bytes:
    """Empty if the hub does not give them."""
    from huggingface_hub import errors, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url, headers = hf_hub_url(name, file, revision=revision), build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
    try:
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S) as response:
            return next(response.raise_for_status().iter_bytes(count), b"")
    except (OSError, errors.HTTPError):  # type: ignore[attr-defined]
        return b""
