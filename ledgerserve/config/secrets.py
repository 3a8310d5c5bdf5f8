"""Keys and secrets, from a setting, a file or the environment. No error here shows one."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ledgerserve.config.settings import flag_of
from ledgerserve.protocol.errors import ConfigError

SECRETS = ("api_key", "admin_api_key", "cluster_secret")
MAX_FILE_BYTES = 2**14
_UNEXPANDED = re.compile(r"\$\{\w+\}|\$\(\w+\)")


def variable_of(name: str) -> str:
    return f"LEDGERSERVE_{name.upper()}"


def read_secret(name: str, settings: Mapping[str, Any], from_environment: Collection[str] = SECRETS) -> str | None:
    """None if nothing gives it. The environment counts only if `settings` have neither the secret nor its file."""
    flag, value, path = flag_of(name), settings.get(name), settings.get(f"{name}_file")
    if value is not None and path is not None:
        raise ConfigError(f"{flag} and {flag}-file both give it. Keep one.")
    if value is not None:
        return _checked(value, flag)
    if path is not None:
        return _checked(_read_file(str(path), f"{flag}-file"), f"{flag}-file {path}")
    if name in from_environment and (variable := variable_of(name)) in os.environ:
        return _checked(os.environ[variable], f"The environment variable {variable}")
    return None


def _read_file(path: str, flag: str) -> str:
    if not path.strip():
        raise ConfigError(f"{flag} cannot be empty. Name a file, or leave it out.")
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) <= MAX_FILE_BYTES:
            return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"{flag} {path} cannot be read: {error.strerror}.") from error
    except ValueError:
        pass
    raise ConfigError(f"{flag} {path} must hold one line of text, of at most {MAX_FILE_BYTES // 2**10} KiB.")


def _checked(value: object, source: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{source} must be text. Put it in quotes.")
    if not (secret := value.strip()):
        raise ConfigError(f"{source} cannot be empty. Give a value, or leave it out.")
    if not secret.isprintable():
        raise ConfigError(f"{source} must be one line of printable text, with nothing else.")
    if _UNEXPANDED.fullmatch(secret):
        raise ConfigError(f"{source} is the name of a variable that was not expanded. Give its value.")
    return secret
