"""The `--config` file: settings for the server, and perhaps a list of models with settings of their own."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ledgerserve.config.parse import FIELDS, suggest
from ledgerserve.config.secrets import SECRETS
from ledgerserve.config.settings import DISAGGREGATION, LOGS, NETWORK, flag_of
from ledgerserve.config.sglang import FOREIGN, completions
from ledgerserve.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_MODELS = "models"
_ALIASES = {alias[2:].replace("-", "_"): name for name, f in FIELDS.items() for alias in f.metadata["aliases"]}
# Their default is no protection, so a value that went missing must not stand for it.
_PROTECTIVE = {*SECRETS, *(f"{name}_file" for name in SECRETS), "disaggregation_allowed_hosts", "ssl_certfile"}
_OF_THE_SERVER = {
    *_PROTECTIVE,
    *(
        "host",
        "port",
        "tokenizer_worker_num",
        "stream_keep_alive",
        "max_queued_tokens",
        "max_queued_image_bytes",
        "drain_delay",
        "drain_timeout",
    ),
    *("memory_budget", "mem_fraction_static", "min_free_memory", "sleep_after_idle", "tenant_dwell"),
    *("nnodes", "node_rank", "dist_init_addr"),
    *(name for name, field in FIELDS.items() if field.metadata["group"] in (DISAGGREGATION, NETWORK, LOGS)),
}


class ConfigFile(NamedTuple):
    settings: dict[str, Any]
    models: list[dict[str, Any]]  # Each has a `model_path`.


def read_config_file(path: Path) -> ConfigFile:
    try:
        # Given bytes, the parser finds the encoding. Scalars stay text, so that a key such as 007 is not a number.
        document = yaml.compose(path.expanduser().read_bytes(), yaml.SafeLoader)
        if document is None:
            return ConfigFile({}, [])
        if not isinstance(document, yaml.MappingNode):
            raise ConfigError(f"--config {path} must hold lines of `flag-name: value`, such as `port: 30000`.")
        settings = _settings(path, document, of_model=False)
        return ConfigFile(settings, settings.pop(_MODELS, []))
    except OSError as error:
        raise ConfigError(f"--config {path} cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"--config {path} is not valid YAML: {_yaml_problem(error)}.") from None


def _settings(path: Path, mapping: yaml.MappingNode, *, of_model: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in mapping.value:
        name, where = _name_of(str(key.value)), _where(path, key)
        if name in settings:
            raise ConfigError(f"{where}: {key.value} is set twice. Keep one.")
        if of_model and name in (*_OF_THE_SERVER, _MODELS):
            raise ConfigError(f"{where}: {key.value} is for the whole server. Move it out of `{_MODELS}`.")
        if name == _MODELS:
            settings[name] = _models(path, value)
            continue
        if name not in FIELDS and name not in FOREIGN:
            known = [flag_of(field)[2:] for field in (*FIELDS, *FOREIGN)]
            hint = suggest("served-model-name" if name == "name" else str(key.value), known)
            raise ConfigError(f"{where}: there is no setting {key.value}{hint}. See `ledgerserve serve --help`.")
        typed = yaml.constructor.SafeConstructor().construct_document(value)
        if typed is None and name in _PROTECTIVE:
            typed = ""
        elif typed is None and not value.value:
            logger.warning("%s: %s has no value, so its default holds.", where, key.value)
        settings[name] = value.value if type(typed) in (int, float) else typed
    return settings


def _name_of(key: str) -> str:
    name = key.lstrip("-").replace("-", "_")
    if name not in (*FIELDS, *_ALIASES, *FOREIGN, _MODELS) and len(found := completions(flag_of(name))) == 1:
        name = found[0][2:].replace("-", "_")
    return FOREIGN[name].names[0] if name in FOREIGN else _ALIASES.get(name, name)


def _models(path: Path, node: yaml.Node) -> list[dict[str, Any]]:
    if not (isinstance(node, yaml.SequenceNode) and node.value):
        raise ConfigError(f"{_where(path, node)}: `{_MODELS}` must be a list. Begin each with `- model-path: MODEL`.")
    models = []
    for entry in node.value:
        own = _settings(path, entry, of_model=True) if isinstance(entry, yaml.MappingNode) else {}
        if not own.get("model_path"):
            raise ConfigError(f"{_where(path, entry)}: this entry names no model. Give it `model-path: MODEL`.")
        models.append(own)
    return models


def _where(path: Path, node: yaml.Node) -> str:
    return f"--config {path}, line {node.start_mark.line + 1}"


def _yaml_problem(error: Exception) -> str:
    """Without the text of the line, which may hold a key."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        problem = re.sub(r"(alias|tag|handle) '.*", r"\1", error.problem or "")
        return f"{problem}, in line {mark.line + 1}, column {mark.column + 1}"
    return "a date or a number in it is malformed" if isinstance(error, ValueError) else " ".join(str(error).split())
