"""LoRA at start: an adapter that is given in place of a model, and those of --lora-paths."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from pathlib import Path

from ledgerserve.architectures.lora.adapter import CheckedAdapter
from ledgerserve.architectures.lora.modules import check_lora, chosen_targets
from ledgerserve.architectures.lora.options import CONFIG, base_model, is_adapter
from ledgerserve.architectures.lora.reader import WEIGHTS, read_adapter
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.lora import check_lora_flags
from ledgerserve.config.settings import Config
from ledgerserve.controller.lora.registry import AdapterRegistry
from ledgerserve.controller.lora.store import AdapterStore
from ledgerserve.protocol.adapters import AdapterSource
from ledgerserve.protocol.errors import ConfigError, RequestError
from ledgerserve.runtime.gguf_files import OTHER_WEIGHTS
from ledgerserve.runtime.hub import GO_ONLINE, UnreachableError, download

_NOT_A_MODELS = "adapter_model", "training_args", "optimizer"


def holds_only_an_adapter(model: str, folder: Path) -> bool:
    """Some trainers save the base's config.json beside it. A folder from the hub has no weights yet to tell by."""
    if not (is_adapter(folder) and (folder / "config.json").exists()):
        return is_adapter(folder)
    weights = [path for path in folder.iterdir() if path.suffix in (*OTHER_WEIGHTS, ".gguf")]
    return os.path.isdir(os.path.expanduser(model)) and all(path.stem in _NOT_A_MODELS for path in weights)


def with_base_model(config: Config, folder: Path) -> Config:
    """The adapter keeps the served name, and so answers the requests that choose no other."""
    own = AdapterSource(config.model_name, str(_fetch(config, config.model_path, config.revision)))
    # Trainers save the tokenizer too, with the chat template that the adapter has learnt.
    has_tokenizer = (folder / "tokenizer.json").exists() and (folder / "tokenizer_config.json").exists()
    based = dataclasses.replace(
        config,
        model_path=base_model(folder),
        revision=None,
        served_model_name=config.model_name,
        tokenizer_path=config.tokenizer_path or (str(folder) if has_tokenizer else None),
        lora_paths=[own, *(config.lora_paths or ())],
    )
    return check_lora_flags(based)


@contextmanager
def naming_the_base(config: Config) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(
            f"{config.model_name} is an adapter for {config.model_path}, which cannot be found. {error} "
            "Or name the base yourself, and give the adapter in --lora-paths."
        ) from error


def check_adapters(config: Config, spec: ModelSpec) -> None:
    check_lora(config, spec)
    chosen_targets(spec, config.lora_target_modules or ())
    if not (config.lora_paths or (config.max_lora_rank and config.lora_target_modules)):
        raise ConfigError(
            "--enable-lora needs the size of a slot. Give --lora-paths, or both --max-lora-rank and "
            "--lora-target-modules, as in --max-lora-rank 16 --lora-target-modules all."
        )


async def open_registry(
    config: Config, spec: ModelSpec, model_folder: str, stack: AsyncExitStack
) -> tuple[Config, AdapterRegistry]:
    """Gives the config with the size of a slot, which is by default what its adapters need."""
    store, stored = stack.enter_context(closing(AdapterStore(config))), []

    def read(path: str, weights: str | None) -> CheckedAdapter:
        adapter = read_adapter(_fetch(config, path), spec, Path(weights) if weights else None)
        targets = chosen_targets(spec, config.lora_target_modules or ["all"])
        adapter.check_fits(config.max_lora_rank or adapter.rank, targets)
        return adapter

    try:
        for source in config.lora_paths or ():
            stored.append((source, await store.add(source, read, model_folder)))
        if stored:
            targets = sorted(frozenset().union(*(one.targets for _, one in stored)))
            rank = config.max_lora_rank or max(one.rank for _, one in stored)
            config = dataclasses.replace(
                config, max_lora_rank=rank, lora_target_modules=config.lora_target_modules or targets
            )
        registry = AdapterRegistry(config, store, read)
        for source, one in stored:
            registry.register(source, one.ref)
    except (ConfigError, RequestError) as error:
        raise ConfigError(f"The adapter {source.lora_name} cannot be served. {error}") from error
    return config, registry


async def with_slot_size(config: Config, spec: ModelSpec, model_folder: str) -> Config:
    """Checks the adapters as a start would, and keeps none."""
    async with AsyncExitStack() as stack:
        return (await open_registry(config, spec, model_folder, stack))[0]


def _fetch(config: Config, name: str, revision: str | None = None) -> Path:
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder).resolve()
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or os.path.exists(folder):
        raise ConfigError(f"There is no folder {name}. Check the path, or name an adapter on the hub as OWNER/NAME.")
    try:
        return download(config, name, revision, [CONFIG, WEIGHTS], [], quiet=True)
    except UnreachableError as error:
        message = f"{name} is not a folder or in the cache, and the hub cannot be reached: {error}. {GO_ONLINE}"
        raise ConfigError(message) from error
