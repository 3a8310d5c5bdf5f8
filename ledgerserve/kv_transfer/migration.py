"""Release 0.1.0 keyed its entries by its own installation. A note in the folder names those that wrote there."""

import contextlib
import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

import msgspec

from ledgerserve.protocol.errors import ConfigError

NOTE = "ledgerserve.installs"
_LIBRARY = "ledgerserve/model_executor/backends/cpu/_kernels*.so"
_IN_EVERY_LIBRARY, _IN_LATER_LIBRARIES = b"ls_supports", b"ls_abi_version"
_REMEDY = "Name 0.1.0's virtual environment, the folder that holds its built `ledgerserve` package, or its library."


class Install(msgspec.Struct, frozen=True):
    library: str  # The start of its SHA-256. Only the cpu back end needs it.
    torch: str
    transformers: str


class Note(msgspec.Struct):
    version: Literal[1]
    installs: list[Install]


NO_OLD_ENTRIES = msgspec.json.encode(Note(1, []))


def this_install() -> Install:
    return Install("", metadata.version("torch"), metadata.version("transformers"))


def read_note(folder: Path) -> list[Install] | None:
    """None for a folder that 0.1.0 began, until it is migrated."""
    try:
        return msgspec.json.decode((folder / NOTE).read_bytes(), type=Note).installs
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"Cannot read {folder / NOTE}: {error}. Delete it, and run `ledgerserve migrate-cache` again."
        ) from error


def add_to_note(folder: Path, install: Install) -> None:
    note, incoming = Note(1, list(dict.fromkeys([*(read_note(folder) or []), install]))), folder / f"{NOTE}.new"
    try:
        incoming.unlink(missing_ok=True)
        incoming.write_bytes(msgspec.json.format(msgspec.json.encode(note)) + b"\n")
        incoming.replace(folder / NOTE)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Run this as the server's user.") from error


def find_install(old: Path, torch: str | None) -> Install:
    """Nothing of it is run, as its Python may be gone. A package that it lacks is taken to be the one here."""
    places = _import_path(old)
    library = old if old.is_file() else next((path for place in places for path in place.glob(_LIBRARY)), None)
    if library is None or _IN_EVERY_LIBRARY not in (content := library.read_bytes()):
        raise ConfigError(f"--from {old} has no {_LIBRARY}. {_REMEDY}")
    if _IN_LATER_LIBRARIES in content:
        raise ConfigError(f"{library} is of a later release than 0.1.0, whose entries need no migration. {_REMEDY}")

    def version(name: str) -> str:
        found = metadata.distributions(name=name, path=list(map(str, places)))
        return next((package.version for package in found), None) or metadata.version(name)

    return Install(hashlib.sha256(content).hexdigest()[:16], torch or version("torch"), version("transformers"))


def _import_path(old: Path) -> list[Path]:
    sites = [site for venv in (old, old / ".venv") for site in venv.glob("lib/python*/site-packages")]
    places = [old, *([old.parent] if old.name == "ledgerserve" and (old / "cli.py").exists() else []), *sites]
    for site in sites:
        for origin in site.glob("ledgerserve-*.dist-info/direct_url.json"):  # An editable install stays in its clone.
            with contextlib.suppress(ValueError, KeyError):
                places.append(Path(unquote(json.loads(origin.read_bytes())["url"].removeprefix("file://"))))
        for listing in site.glob("*.pth"):
            lines = listing.read_text(errors="surrogateescape").splitlines()
            places += [site / line for line in lines if not line.startswith("import")]
    return places
