"""The rules for the flags of TLS, CORS and the root path."""

import logging
import re
from dataclasses import replace

import msgspec

from ledgerserve.config.settings import Config, flag_of
from ledgerserve.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^\s/?#@*]+", re.ASCII)
_TOKEN = re.compile(r"[\w*!#$%&+.^|~-]+", re.ASCII)
_PATH = re.compile(r"(/[\w.~:@%+=,-]+)*", re.ASCII)
_NEEDS = {
    **dict.fromkeys(("ssl_keyfile", "ssl_keyfile_password", "ssl_ca_certs", "enable_ssl_refresh"), "ssl_certfile"),
    "ssl_cert_reqs": "ssl_ca_certs",
    **dict.fromkeys(("allowed_methods", "allowed_headers", "allow_credentials"), "allowed_origins"),
}


def check_network(config: Config) -> Config:
    """Gives it with its lists and its root path in one spelling."""
    given = vars(config)
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        if given[name] is not None and not given[name].strip():  # As an unset variable leaves it.
            raise ConfigError(f"{flag_of(name)} cannot be empty. Name a file, or leave it out.")
    for name, needed in _NEEDS.items():
        if given[name] and not given[needed]:
            raise ConfigError(f"{flag_of(name)} does nothing without {flag_of(needed)}. Add that, or drop it.")
    if config.ssl_ca_certs and not config.ssl_cert_reqs:
        logger.warning("--ssl-ca-certs checks no client until you add --ssl-cert-reqs 2.")
    origins = [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", one) for one in _origins(config)]
    return replace(
        config,
        allowed_origins=origins or None,
        allowed_methods=[one.upper() for one in _names(config, "allowed_methods", "POST")] or None,
        allowed_headers=_names(config, "allowed_headers", "authorization") or None,
        fastapi_root_path=_root_path(config.fastapi_root_path),
    )


def _origins(config: Config) -> list[str]:
    origins = [one.lower().removesuffix("/") for one in _listed(config, "allowed_origins")]
    for origin in (one for one in origins if not _ORIGIN.fullmatch(one)):
        raise ConfigError(
            f"--allowed-origins lists {origin!r}. Give a scheme and a whole host, as in https://app.example.com, or *."
        )
    return origins


def _names(config: Config, name: str, example: str) -> list[str]:
    names = _listed(config, name)
    for wrong in (one for one in names if not _TOKEN.fullmatch(one)):
        raise ConfigError(f"{flag_of(name)} lists {wrong!r}. Give names such as {example}, or *.")
    return names


def _listed(config: Config, name: str) -> list[str]:
    """vLLM takes a JSON list."""
    text = " ".join(vars(config)[name] or ())
    try:
        return msgspec.json.decode(text, type=list[str]) if text.startswith("[") else text.replace(",", " ").split()
    except msgspec.DecodeError as error:
        raise ConfigError(f"{flag_of(name)} cannot be {text!r}: {error}. Give words, or a JSON list.") from error


def _root_path(given: str) -> str:
    path = f"/{given.strip('/')}".rstrip("/")
    if not _PATH.fullmatch(path):
        raise ConfigError(f"--fastapi-root-path cannot be {given!r}. Give only a path, as in /llm.")
    return path
