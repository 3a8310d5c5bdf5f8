"""`ledgerserve serve --dry-run`: checks what a start would check before the weights, and prints the memory plan."""

import asyncio
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ledgerserve.architectures.files import weight_files
from ledgerserve.commands.terminal import describe_ranks
from ledgerserve.config.settings import Config
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.kv_transfer.host_tier import Claim, host_bytes
from ledgerserve.model_executor.dry_run import Plan, RankPlan, plan_ranks
from ledgerserve.model_executor.host_memory import available_bytes
from ledgerserve.model_executor.memory_plan import one_sequence_bytes
from ledgerserve.model_executor.model_source import Folders
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.adapters import with_slot_size
from ledgerserve.runtime.gguf_files import fetch_gguf
from ledgerserve.runtime.http import certificates_of
from ledgerserve.runtime.launch import describe_model
from ledgerserve.runtime.model_files import fetch_draft
from ledgerserve.runtime.progress import format_size

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = "tokenizer.*", "*.model", "*.tiktoken", "vocab.*"


def dry_run(configs: Sequence[Config]) -> int:
    """0 if every model fits, and 1 if one does not. What no memory would mend is raised."""
    certificates_of(configs[0])
    refusals = []
    for config in configs:
        with TemporaryDirectory(prefix="ledgerserve-") as headers:
            whole = _plan(config, Path(headers))
        for warning in dict.fromkeys(warning for plan in whole.ranks for warning in plan.warnings):
            logger.warning("%s", warning)
        print(f"Memory plan of {config.model_name}, for each rank")
        _print_rows(_model_rows(config, whole))
        for plan in whole.ranks:
            print(plan.title, end="\n" if plan.title else "")
            try:
                _print_rows(_memory_rows(config, plan, len(configs)))
            except ConfigError as error:
                refusals.append(f"{config.model_name}: " * (len(configs) > 1) + str(error))
    sys.stdout.flush()
    for refusal in dict.fromkeys(refusals):
        print(f"error: {refusal}", file=sys.stderr)
    if not refusals:
        print("It fits on this machine. No weights were loaded.")
    return int(bool(refusals))


def _plan(config: Config, headers: Path) -> Plan:
    only_headers, without_weights = partial(fetch_gguf, headers_in=headers), replace(config, load_format="dummy")
    launch, draft = asyncio.run(describe_model(config, only_headers)), fetch_draft(without_weights, only_headers)
    folders = Folders(Path(launch.model_folder), Path(launch.tokenizer_folder), draft)
    is_whole = all(_has_weights(folder) for folder in (folders.model, draft) if folder)
    if is_whole or config.tokenizer_path or any(any(folders.tokenizer.glob(name)) for name in _TOKENIZER_FILES):
        Tokenizer(config, folders.tokenizer)
    else:
        logger.warning("%s has no tokenizer, which a start needs. The chat template is not checked.", folders.tokenizer)
    config = asyncio.run(with_slot_size(launch.config, launch.spec, launch.model_folder))
    return plan_ranks(config if is_whole else replace(config, load_format="dummy"), launch.spec, folders)


def _has_weights(folder: Path) -> bool:
    try:
        return all(map(Path.exists, weight_files(folder)))
    except ConfigError:
        return False


def _model_rows(config: Config, whole: Plan) -> Iterator[tuple[str, str]]:
    plan = whole.ranks[0]
    yield "Model", f"{plan.spec.architecture}, {plan.spec.weight_format(config)}"
    yield "Context", f"{plan.spec.context_length:,} tokens"
    yield "Back end", plan.backend
    yield "Ranks", describe_ranks(config.topology, whole.shares, whole.stage_layers) or "1"


def _memory_rows(config: Config, plan: RankPlan, models: int) -> Iterator[tuple[str, str]]:
    """What the model needs comes first, since that holds on any machine. Raises ConfigError where it does not fit."""
    needs, units = plan.needs, plan.needs.unit_bytes(config.page_size)
    yield "Weights", format_size(needs.weight_bytes)
    if needs.adapter_bytes:
        yield "Adapters", f"{config.adapter_slots} slots, {format_size(needs.adapter_bytes)}"
    yield "Buffers", f"{format_size(needs.fixed_bytes)}, and up to {format_size(needs.step_bytes)} in a step"
    if needs.kv_bytes_per_token or needs.window_bytes_per_token:
        windowed = f", and {needs.window_bytes_per_token:,} in its window" * bool(needs.window_bytes_per_token)
        yield "A token", f"{needs.kv_bytes_per_token:,} bytes of {plan.kv_dtype} KV{windowed}"
    sequence = one_sequence_bytes(config, needs, plan.spec.context_length)
    total = needs.weight_bytes + needs.adapter_bytes + needs.fixed_bytes + needs.step_bytes + sequence
    yield "In all", f"{format_size(total)}, with {format_size(sequence)} for one sequence of the whole context"
    yield "Available", format_size(plan.available_bytes)
    if (pools := plan.pools) is None:
        raise ConfigError(plan.refusal)
    for name, count, unit, size in (
        ("KV pool", pools.pages * config.page_size, "tokens", pools.pages * units.pages),
        ("Windows", pools.window_pages * config.page_size, "tokens", pools.window_pages * units.window_pages),
        ("States", pools.states, "slots", pools.states * units.states),
    ):
        if size:
            yield name, f"{count:,} {unit}, {format_size(size)} when full"
    if config.enable_hierarchical_cache:
        claim = Claim("this machine", available_bytes(), pools.times(units), needs.dedicated, models)
        neighbours = config.topology.ranks // config.topology.nodes
        yield "Host tier", format_size(host_bytes(config, claim, [claim] * neighbours))


def _print_rows(rows: Iterator[tuple[str, str]]) -> None:
    for name, text in rows:
        print(f"  {name:11}{text}")
