"""A `Config` for each model of a server, from the command line and the `--config` file."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ledgerserve.config.file import ConfigFile
from ledgerserve.config.parse import make_config, overridden
from ledgerserve.config.secrets import SECRETS
from ledgerserve.config.settings import Config, flag_of
from ledgerserve.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_NOT_FOR_ALL = (
    *("served_model_name", "tokenizer_path", "revision", "json_model_override_args", "speculative_draft_model_path"),
    *("pp_layer_partition", "kv_events_config", "lora_paths"),
)
_NOT_FOR_SEVERAL = "max_total_tokens", "max_mamba_cache_size", "nnodes", "disaggregation_mode", "rank_gpu_memory_mib"


def make_configs(flags: Mapping[str, Any], others: Sequence[str], file: ConfigFile) -> list[Config]:
    """`others` are the models that the command line names after the first. It wins over the file, lists included."""
    named = overridden(file.settings, by=flags).get("model_path")
    if named and file.models:
        raise ConfigError(f"{named} is named beside the `models` of --config. Add it to that list, or drop it.")
    if not (named or file.models):
        raise ConfigError("Name a model, such as: ledgerserve serve HuggingFaceTB/SmolLM2-135M-Instruct")
    entries = file.models or [{"model_path": model} for model in (named, *others)]
    flags, configs = {name: value for name, value in flags.items() if name != "model_path"}, list[Config]()
    notices: list[str] = []
    for entry in entries:
        settings = overridden(overridden(file.settings, by=entry), by=flags)
        if configs:  # A secret's file may be a pipe, which can be read only once.
            settings = overridden(settings, by={name: getattr(configs[0], name) for name in SECRETS})
        try:
            configs.append(make_config(settings, SECRETS, notices.append))
        except ConfigError as error:
            raise ConfigError(f"For {entry['model_path']}: " * bool(file.models) + str(error)) from error
    if len(configs) > 1:
        _check_several(configs, entries, flags)
    for notice in dict.fromkeys(notices):
        logger.warning("%s", notice)
    return configs


def _check_several(configs: Sequence[Config], entries: Sequence[Mapping[str, Any]], flags: Mapping[str, Any]) -> None:
    count, names = len(configs), [config.model_name for config in configs]
    if configs[0].memory_budget is None:
        raise ConfigError(f"{count} models were named, and need a budget to share. Give --memory-budget.")
    for config, entry in zip(configs, entries, strict=True):
        for name in (*_NOT_FOR_ALL, *_NOT_FOR_SEVERAL):
            is_own = name in _NOT_FOR_ALL and name in entry and name not in flags
            if not is_own and getattr(config, name) != getattr(Config, name):
                remedy = "set it for one of the `models` of --config" if name in _NOT_FOR_ALL else "serve one"
                raise ConfigError(
                    f"{flag_of(name)} is for one model, and cannot go with {count}. Drop it, or {remedy}."
                )
    for name in (name for name in names if names.count(name) > 1):
        raise ConfigError(
            f"{name} is named twice. For replicas of one model, use --dp-size. For other settings, give each of the "
            "`models` of --config a served-model-name."
        )
