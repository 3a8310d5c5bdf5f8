"""What a rank is started with, and how a node comes by it."""

import asyncio
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ledgerserve.architectures.gguf.header import read_header
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.gguf.vocabulary import Vocabulary
from ledgerserve.architectures.pooling.rules import check_pooling
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec, check_model
from ledgerserve.architectures.vision.reader import with_vision
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import LOOPBACK
from ledgerserve.runtime.adapters import check_adapters, holds_only_an_adapter, naming_the_base, with_base_model
from ledgerserve.runtime.gguf_files import FetchGguf, fetch_gguf
from ledgerserve.runtime.model_files import fetch_description, fetch_draft, fetch_stages, fetch_weights, may_download


class Launch(msgspec.Struct, frozen=True):
    """One line of JSON on standard input. It holds keys, which `ps` would show if they were arguments."""

    config: Config
    spec: ModelSpec
    model_folder: str
    tokenizer_folder: str
    draft_folder: str | None = None
    host: str = LOOPBACK  # This node's address, as the other nodes know it.
    models: int = 1  # Of the server,
    earlier_models: int = 0  # and how many of them were loaded before this one.


async def describe_model(config: Config, gguf: FetchGguf = fetch_gguf) -> Launch:
    """Refuses a model that cannot run, before any weights are fetched. For an adapter, it describes the base."""
    model_folder, tokenizer_folder = await asyncio.to_thread(fetch_description, config, gguf)
    if holds_only_an_adapter(config.model_path, model_folder):
        config = await asyncio.to_thread(with_base_model, config, model_folder)
        with naming_the_base(config):
            model_folder, tokenizer_folder = await asyncio.to_thread(fetch_description, config, gguf)
    spec = with_vision(read_model_spec(model_folder, config), model_folder, config)
    check_pooling(config, spec)
    check_model(config, spec)
    if config.enable_lora:
        check_adapters(config, spec)
    if spec.implementation == "transformers" and may_download(config, config.model_path, model_folder):
        # Importing transformers' models takes seconds.
        from ledgerserve.model_executor.fallback.source import probe_without_weights

        await asyncio.to_thread(probe_without_weights, config, spec, model_folder)
    if is_gguf(tokenizer_folder):
        Vocabulary.of(read_header(tokenizer_folder)).check()
    return Launch(config, spec, str(model_folder), str(tokenizer_folder))


async def complete_model(launch: Launch) -> Launch:
    config = launch.config
    draft_folder = await asyncio.to_thread(fetch_draft, config)
    await asyncio.to_thread(fetch_weights, config, config.model_path, Path(launch.model_folder))
    await asyncio.to_thread(fetch_stages, config, launch.spec, Path(launch.model_folder))
    return replace(launch, draft_folder=None if draft_folder is None else str(draft_folder))
