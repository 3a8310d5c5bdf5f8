"""Sizes the KV pool before anything is loaded, and refuses what cannot fit."""

from dataclasses import dataclass

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.model_spec import ModelSpec

_LOGITS_SLICE_BYTES = 32 * 2**20
_MOST_TOKENS = 2**31 - 1  # Back ends index the pool with 32 bits.


@dataclass(frozen=True)
class Needs:
    weight_bytes: int
    step_bytes: int  # The peak of one step. It must fit the machine, but is no part of the budget.
    kv_bytes_per_token: int


def logits_slice_rows(vocab_size: int) -> int:
    """How many rows of logits exist at once, however many a step samples or scores."""
    return max(_LOGITS_SLICE_BYTES // (4 * vocab_size), 1)


def step_bytes(config: Config, spec: ModelSpec) -> int:
    """An upper estimate: one layer's float32 activations for the largest batch, and a slice of logits with copies."""
    tokens = min(
        config.chunk_tokens(spec.context_length) + config.max_running_requests,
        config.max_running_requests * spec.context_length,
        config.max_total_tokens or _MOST_TOKENS,
    )
    width = 4 * spec.hidden_size + 3 * (spec.heads + 2 * spec.kv_heads) * spec.head_dim + 3 * spec.intermediate_size
    return 4 * (tokens * width + 4 * min(tokens, logits_slice_rows(spec.vocab_size)) * spec.vocab_size)


def plan_pages(config: Config, needs: Needs, available: int) -> int:
    page_bytes = config.page_size * needs.kv_bytes_per_token
    room = available - needs.weight_bytes - needs.step_bytes
    machine = (
        f"{_size(available)} of memory is available, the weights take {_size(needs.weight_bytes)} and a step up to "
        f"{_size(needs.step_bytes)}"
    )
    if room < page_bytes:
        step_remedy = "lower --chunked-prefill-size, " if needs.step_bytes > needs.weight_bytes / 4 else ""
        raise ConfigError(
            f"The model does not fit: {machine}, which leaves no room for KV. "
            f"Free some memory, {step_remedy}or {_shrink_weights(config)}."
        )
    share = _budget_share(config, needs, available)
    if config.max_total_tokens is not None:
        pages = config.max_total_tokens // config.page_size
        if pages * page_bytes > room:
            raise _pool_too_large(config, needs, room, machine, "free some memory")
        if share is not None and pages * page_bytes > share:
            budget = f"the budget is {_size(share + needs.weight_bytes)}, the weights take {_size(needs.weight_bytes)}"
            raise _pool_too_large(config, needs, share, budget, f"raise {_budget_flag(config)}")
        return pages
    if config.memory_budget is not None and config.memory_budget > available - needs.step_bytes:
        raise ConfigError(
            f"--memory-budget {_size(config.memory_budget)} does not fit: {machine}. "
            f"Lower it to {(available - needs.step_bytes) >> 20}MiB or less, or free some memory."
        )
    pool_bytes = min(max(available // 4, page_bytes) if share is None else share, room)
    return min(pool_bytes // page_bytes, _MOST_TOKENS // config.page_size)


def _budget_share(config: Config, needs: Needs, available: int) -> int | None:
    """What the user's budget leaves for the pool."""
    if config.mem_fraction_static is not None:
        budget = int(config.mem_fraction_static * available)
        source = f" ({config.mem_fraction_static:g} of the {_size(available)} available)"
    elif config.memory_budget is not None:
        budget, source = config.memory_budget, ""
    else:
        return None
    page_bytes = config.page_size * needs.kv_bytes_per_token
    if budget < needs.weight_bytes + page_bytes:
        raise ConfigError(
            f"The weights need {_size(needs.weight_bytes)} and one KV page {_size(page_bytes)}, but the budget is "
            f"{_size(budget)}{source}. Raise {_budget_flag(config)}, or {_shrink_weights(config)}."
        )
    return budget - needs.weight_bytes


def _pool_too_large(config: Config, needs: Needs, room: int, reason: str, remedy: str) -> ConfigError:
    asked, token_bytes = config.max_total_tokens, needs.kv_bytes_per_token
    assert asked is not None
    fits = room // token_bytes // config.page_size * config.page_size
    return ConfigError(
        f"--max-total-tokens {asked} needs {_size(asked * token_bytes)} at {_size(token_bytes)} a token, but {reason}, "
        f"which leaves {_size(room)}. Lower it to {fits} or less, or {remedy}."
    )


def _budget_flag(config: Config) -> str:
    return "--mem-fraction-static" if config.memory_budget is None else "--memory-budget"


def _shrink_weights(config: Config) -> str:
    if config.quantization:
        return "choose a smaller model"
    if config.dtype in ("float32", "float") or config.kernel_backend == "reference":
        return "choose a smaller model or a 16-bit --dtype"
    return "shrink the weights with --quantization int8"


def _size(count: int) -> str:
    unit, shift = ("MiB", 20) if count >= 2**20 else ("KiB", 10)
    return f"{count / 2**shift:.1f}".removesuffix(".0") + f" {unit}"
