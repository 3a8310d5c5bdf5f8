"""Sizes the pools before anything is loaded, and refuses what cannot fit."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import NamedTuple

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import MOST_TOKENS
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import PoolSizes, Window

_STATES_OVER_KV = 0.9
# The window pool starts with room for the windows of long requests, those that they have cached, and chunks in flight.
_LONG_REQUEST_TOKENS, _WINDOWS_EACH, _LEAST_WINDOW_RATIO = 32768, 2.5, 0.05
_DEDICATED_SHARE = 0.9  # Of the room on a device. The rest is for fragmentation, and for libraries that load late.


@dataclass(frozen=True)
class Needs:
    weight_bytes: int
    step_bytes: int  # The peak of one step. It must fit the machine, but is no part of the budget.
    kv_bytes_per_token: int
    state_bytes: int = 0  # Of one slot.
    dedicated: bool = False  # Whether the memory is a device's own, which is there to be filled.
    fixed_bytes: int = 0  # What the back ends take beyond weights, pages and slots. It is part of the budget.
    adapter_bytes: int = 0  # Of the adapter slots. They are part of it too.
    quantized: bool = False  # Whether the weights are.
    window: Window | None = None
    window_bytes_per_token: int = 0  # Beside `kv_bytes_per_token`.

    def unit_bytes(self, page_size: int) -> PoolSizes:
        return PoolSizes(page_size * self.kv_bytes_per_token, page_size * self.window_bytes_per_token, self.state_bytes)


def logits_slice_rows(vocab_size: int, *, dedicated: bool = False) -> int:
    """How many rows of logits exist at once, however many a step samples or scores. Each slice reads the whole head."""
    # Above 32 MiB, glibc maps a block by itself. In its heap, the scores that we keep would pin each freed slice.
    return (256 if dedicated else 32) * 2**20 // (4 * vocab_size) + 1


def step_tokens(config: Config, spec: ModelSpec) -> int:
    """The most that one batch can hold, the target's or a draft's."""
    tokens = config.chunk_tokens(spec.context_length) + spec.longest_row + config.max_running_requests
    if spec.is_bidirectional:  # The last input may begin just within the budget.
        tokens = config.chunk_tokens(spec.context_length) + spec.context_length
    elif proposals := config.most_proposals:
        # A recurrent state lags by what up to two steps accepted. Drafts may share pages, so no pool bounds them.
        tokens += proposals * (3 if spec.is_recurrent else 1) + config.max_running_requests
    elif config.max_total_tokens:
        tokens = min(tokens, config.max_total_tokens)
    return min(tokens, config.max_running_requests * spec.context_length, MOST_TOKENS)


def step_bytes(config: Config, spec: ModelSpec) -> int:
    """An upper estimate: one layer's float32 activations for the largest batch, and a slice of logits with copies."""
    tokens = step_tokens(config, spec)
    width = 4 * spec.hidden_size + 3 * max(layer.widest_row(spec.hidden_size) for layer in spec.layers)
    logit_rows = 0 if spec.pooling else min(tokens, logits_slice_rows(spec.vocab_size))
    return 4 * (tokens * width + 5 * logit_rows * spec.vocab_size)


def image_bytes(spec: ModelSpec) -> tuple[int, int]:
    """On the stage with the tower: the results that it may keep, and the peak of the largest image's passes."""
    if (tower := spec.vision) is None or spec.own_layers.start:
        return 0, 0
    result = 4 * spec.hidden_size * (1 + len(tower.early_mergers))
    patch = 4 * (8 * tower.width + 2 * tower.layer.mlp.size + 2 * tower.patch_values)
    return tower.shape(spec.hidden_size).capacity * result, tower.most_tokens * (tower.merge**2 * patch + 3 * result)


def tower_crowds_out_text(config: Config, spec: ModelSpec, needs: Needs, tower_bytes: int, available: int) -> bool:
    """Whether only without its tower the model fits, or has the KV for as many tokens as an image may have."""

    def pages(needs: Needs) -> int:
        try:
            return plan_pools(config, needs, available, spec.context_length).pages
        except ConfigError:
            return 0

    assert spec.vision is not None
    kept, peak = image_bytes(spec)
    text = replace(needs, weight_bytes=needs.weight_bytes - tower_bytes - kept, step_bytes=needs.step_bytes - peak)
    return pages(needs) < min(pages(text), spec.vision.most_tokens / config.page_size)


def window_ratio(config: Config, window: Window, context_length: int) -> float:
    """The window pool's tokens over the KV pool's, at start. A size in tokens holds for every layer."""
    if config.swa_full_tokens_ratio or config.max_total_tokens:
        return config.swa_full_tokens_ratio or 1.0
    ratio = _WINDOWS_EACH * window.longest / min(context_length, _LONG_REQUEST_TOKENS)
    return min(max(ratio, _LEAST_WINDOW_RATIO), 1.0)


def plan_pools(config: Config, needs: Needs, available: int, context_length: int) -> PoolSizes:
    _refuse_idle_flags(config, needs)
    kv = _PagedPools(config, needs, context_length)
    limit, default = _limits(config, needs, available, kv.bytes(1) + needs.state_bytes)
    slots = _state_slots(config, needs, kv, limit, default)
    left = limit.size - slots * needs.state_bytes
    if not kv.bytes(1):  # Pages then cost nothing, and there are enough never to be the limit.
        pages = (slots or config.max_running_requests) * -(-context_length // config.page_size)
    elif config.max_total_tokens is None:
        # States that were asked for may take more than the default for both pools.
        kv_bytes = max(default - slots * needs.state_bytes, int(default / (1 + _ratio(config))), kv.bytes(1))
        pages = kv.pages_within(min(kv_bytes, left))
    elif (size := kv.bytes(pages := config.max_total_tokens // config.page_size)) > left:
        asked, token_bytes = config.max_total_tokens, size // (pages * config.page_size)
        states = f", the states {_size(slots * needs.state_bytes)}" if slots else ""
        raise ConfigError(
            f"--max-total-tokens {asked} needs {_size(asked * token_bytes)} at {_size(token_bytes)} a token, but "
            f"{limit.reason}{states}, which leaves {_size(left)}. "
            f"Lower it to {kv.pages_within(left) * config.page_size} or less, or {limit.remedy}."
        )
    return kv.sizes(min(pages, MOST_TOKENS // config.page_size))._replace(states=slots)


def one_sequence_bytes(config: Config, needs: Needs, context_length: int) -> int:
    """Of the smallest pools that hold a sequence of the whole context."""
    return _PagedPools(config, needs, context_length).bytes(-(-context_length // config.page_size)) + needs.state_bytes


class _PagedPools:
    """The KV pool, and the window pool that goes with each size of it."""

    def __init__(self, config: Config, needs: Needs, context_length: int) -> None:
        self._unit_bytes, self._most = needs.unit_bytes(config.page_size), MOST_TOKENS // config.page_size
        self._ratio, self._least = 0.0, 0
        if window := needs.window:
            self._ratio = window_ratio(config, window, context_length)
            self._least = window.most_pages(config.decode_lead, config.page_size)
            if not (needs.kv_bytes_per_token or config.swa_full_tokens_ratio or config.max_total_tokens):
                self._ratio = min(window.longest / context_length, self._ratio)  # A whole context for each window.

    def sizes(self, pages: int) -> PoolSizes:
        return PoolSizes(pages, max(math.ceil(pages * self._ratio), min(pages, self._least)))

    def bytes(self, pages: int) -> int:
        return self.sizes(pages).times(self._unit_bytes)

    def pages_within(self, size: int) -> int:
        return bisect_right(range(1, self._most + 1), size, key=self.bytes)


class _Limit(NamedTuple):
    """The most that the pools may take."""

    size: int
    reason: str
    remedy: str


def _refuse_idle_flags(config: Config, needs: Needs) -> None:
    size, ratio = config.max_mamba_cache_size, config.mamba_full_memory_ratio
    if not needs.state_bytes and (size or ratio):
        flag = "--max-mamba-cache-size" if size else "--mamba-full-memory-ratio"
        raise ConfigError(f"{flag} sizes the recurrent states, and this model has none. Drop it.")
    if not (needs.kv_bytes_per_token or needs.window_bytes_per_token) and (config.max_total_tokens or ratio):
        flag = "--max-total-tokens" if config.max_total_tokens else "--mamba-full-memory-ratio"
        raise ConfigError(f"{flag} is about the KV pool, and this model has none. Use --max-mamba-cache-size.")
    if size and ratio:
        raise ConfigError("--max-mamba-cache-size and --mamba-full-memory-ratio both size the states. Give only one.")


def _limits(config: Config, needs: Needs, available: int, least: int) -> tuple[_Limit, int]:
    """What the pools may take, and what they take where no flag gives their sizes."""
    taken = needs.weight_bytes + needs.adapter_bytes + needs.fixed_bytes
    fixed = {"adapter slots": needs.adapter_bytes, "fixed buffers": needs.fixed_bytes}
    buffers = "".join(f", {name} {_size(size)}" for name, size in fixed.items() if size)
    room, held = available - taken - needs.step_bytes, _size(needs.weight_bytes) + buffers
    beyond, step = " beyond --min-free-memory" * bool(config.min_free_memory), _size(needs.step_bytes)
    machine = (
        f"{_size(max(available, 0))} of memory is available{beyond}, the weights take {held} and a step up to {step}"
    )
    if room < least:
        step_flag = "--chunked-prefill-size" if least else "--context-length"  # An encoder's step holds a whole input.
        step_remedy = f"lower {step_flag}, " if needs.step_bytes > needs.weight_bytes / 4 else ""
        raise ConfigError(
            f"The model does not fit: {machine}, which leaves no room for a sequence. "
            f"Free some memory, {step_remedy}or {_shrink_weights(config, needs)}."
        )
    limit = _Limit(room, machine, "free some memory")
    if config.mem_fraction_static is not None:
        budget, flag = int(config.mem_fraction_static * available), "--mem-fraction-static"
        source = f" ({config.mem_fraction_static:g} of the {_size(available)} available)"
    elif config.memory_budget is not None:
        budget, source = config.memory_budget, ""
        flag = "--rank-gpu-memory-mib" if config.rank_gpu_memory_mib else "--memory-budget"
        if budget > available - needs.step_bytes and config.max_total_tokens is None:
            raise ConfigError(
                f"{flag} {_size(budget)} does not fit: {machine}. "
                f"Lower it to {(available - needs.step_bytes) >> 20}MiB or less, or free some memory."
            )
    else:
        return limit, min(max(int(room * _DEDICATED_SHARE) if needs.dedicated else available // 4, least), room)
    if budget < taken + least:
        if budget < 1024 and config.memory_budget is not None:
            raise ConfigError(f"--memory-budget {budget} is in bytes. Give it a unit, as in {budget}GiB.")
        raise ConfigError(
            f"The weights need {held} and the shortest sequence {_size(least)}, but the budget is "
            f"{_size(budget)}{source}. Raise {flag}, or {_shrink_weights(config, needs)}."
        )
    if budget - taken < room:
        limit = _Limit(budget - taken, f"the budget is {_size(budget)}, the weights take {held}", f"raise {flag}")
    return limit, limit.size


def _state_slots(config: Config, needs: Needs, kv: _PagedPools, limit: _Limit, default: int) -> int:
    if not needs.state_bytes:
        return 0
    page_bytes, ratio = kv.bytes(1), _ratio(config)
    fits = (limit.size - page_bytes) // needs.state_bytes
    if (asked := config.max_mamba_cache_size) is not None:
        if asked > fits:
            raise ConfigError(
                f"--max-mamba-cache-size {asked} needs {_size(asked * needs.state_bytes)} at "
                f"{_size(needs.state_bytes)} a state, but {limit.reason}, which leaves {_size(limit.size)}. "
                f"Lower it to {fits} or less, or {limit.remedy}."
            )
        return asked
    if not page_bytes:
        share: float = default
    elif config.max_total_tokens is None:
        share = default * ratio / (1 + ratio)
    else:
        kv_bytes = kv.bytes(config.max_total_tokens // config.page_size)
        share = min(kv_bytes * ratio, limit.size - kv_bytes)
    return min(max(int(share // needs.state_bytes), 1), fits)


def _ratio(config: Config) -> float:
    return config.mamba_full_memory_ratio or _STATES_OVER_KV


def _shrink_weights(config: Config, needs: Needs) -> str:
    if needs.adapter_bytes > needs.weight_bytes / 4:
        return "lower --max-loras-per-batch or --max-lora-rank"
    if config.dtype in ("float32", "float") or config.kernel_backend == "reference":
        return "choose a smaller model or a 16-bit --dtype"
    if needs.quantized or needs.dedicated:
        return "choose a smaller model"
    return "shrink the weights with --quantization int8"


def _size(count: int) -> str:
    unit, shift = ("MiB", 20) if count >= 2**20 else ("KiB", 10)
    return f"{count / 2**shift:.1f}".removesuffix(".0") + f" {unit}"
