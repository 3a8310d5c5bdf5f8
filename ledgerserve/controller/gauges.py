"""The metrics that are read off a rank's latest report, at each scrape."""

from collections.abc import Iterator
from typing import get_args

from ledgerserve.config.settings import Config
from ledgerserve.controller.ledger_view import real_pools
from ledgerserve.protocol.messages import Acceptance, PoolName, Report, WorkerInfo

GaugeValue = tuple[str, str, float]  # Name, meaning and value. A name that ends in _total is a counter.


def usage(report: Report, worker: WorkerInfo) -> float:
    """The held share of the device's fullest pool. An encoder has none."""
    pools = real_pools(report.stats, worker)
    return max((pools[name].held / pools[name].capacity for name in get_args(PoolName) if name in pools), default=0.0)


def accept_length(acceptance: Acceptance) -> float | None:
    """Tokens from a row that verified proposals, on average."""
    return 1 + acceptance.accepted / acceptance.rows if acceptance.rows else None


def readings(report: Report, config: Config, worker: WorkerInfo) -> Iterator[GaugeValue]:
    stats, pools, kv = report.stats, report.stats.pools, report.stats.pools["kv"]
    yield "sglang:num_running_reqs", "Admitted sequences.", stats.running
    yield "sglang:num_queue_reqs", "Waiting sequences.", stats.waiting
    yield "sglang:token_usage", "Held share of the fullest pool.", round(usage(report, worker), 2)
    yield "sglang:page_size", "Tokens in a page.", config.page_size
    yield "sglang:num_pages", "Pages in the KV pool.", kv.capacity // config.page_size
    yield "sglang:num_used_tokens", "Held KV tokens.", kv.held
    yield "sglang:max_total_num_tokens", "KV tokens in the pool.", kv.capacity
    yield "sglang:kv_available_tokens", "Free KV tokens.", kv.free
    yield "sglang:kv_evictable_tokens", "Cached KV tokens.", kv.cached
    yield "sglang:num_retracted_requests_total", "Retractions.", stats.retractions
    yield "sglang:num_retracted_input_tokens_total", "Prompt tokens at each retraction.", report.retracted_tokens[0]
    yield "sglang:num_retracted_output_tokens_total", "Output tokens at each retraction.", report.retracted_tokens[1]
    yield "sglang:num_paused_reqs", "Sequences that a pause holds.", (stats.running + stats.waiting) * report.paused
    yield "ledgerserve:paused", "1 while generation is paused.", report.paused
    yield "ledgerserve:steps_total", "Finished steps.", report.steps
    yield "ledgerserve:computed_tokens_total", "Tokens computed.", report.computed_tokens
    if window := pools.get("window"):
        yield "sglang:swa_token_usage", "Held share of the window pool.", window.held / window.capacity
    if state := pools.get("state"):
        yield "sglang:mamba_usage", "Held share of the state slots.", state.held / state.capacity
    if slots := pools.get("adapter"):
        yield "sglang:lora_pool_slots_used", "Held adapter slots.", slots.held
        yield "sglang:lora_pool_slots_total", "Adapter slots.", slots.capacity
        yield "sglang:lora_pool_utilization", "Held share of the adapter slots.", slots.held / slots.capacity
    if host := pools.get("host"):
        yield "sglang:hicache_host_used_tokens", "Tokens in the host tier.", host.capacity - host.free
        yield "sglang:hicache_host_total_tokens", "The host tier's size.", host.capacity
    if phase := report.phase:
        yield "ledgerserve:phase_pipelined", "1 in the PP layout, and 0 in TP.", phase.layout == "pp"
        yield "ledgerserve:phase_flips_total", "Flips, either way.", phase.flips
        yield "ledgerserve:phase_flip_refusals_total", "Flips that a rank refused.", phase.refusals
        yield "ledgerserve:phase_flip_seconds_total", "Time that flips took.", phase.seconds
    if config.speculative_algorithm:
        yield from _speculation(report.acceptance)
    if config.disaggregation_mode != "null":
        yield from _kv_transfers(report, config)


def _speculation(acceptance: Acceptance) -> Iterator[GaugeValue]:
    yield "ledgerserve:proposed_tokens_total", "Tokens that a drafter proposed.", acceptance.proposed
    yield "ledgerserve:accepted_tokens_total", "Proposals that were accepted.", acceptance.accepted
    if length := accept_length(acceptance):
        yield "sglang:spec_accept_length", "Mean tokens from a verifying row.", length
        yield "sglang:spec_accept_rate", "Accepted share of proposals.", acceptance.accepted / acceptance.proposed


def _kv_transfers(report: Report, config: Config) -> Iterator[GaugeValue]:
    if config.disaggregation_mode == "prefill":
        yield "sglang:num_prefill_bootstrap_queue_reqs", "Awaiting decode's ask.", report.blocked.get("peer", 0)
        yield "sglang:num_prefill_inflight_queue_reqs", "Sends in flight.", report.copying.get("send", 0)
    else:
        yield "sglang:num_decode_prealloc_queue_reqs", "Awaiting memory.", report.stats.waiting
        yield "sglang:num_decode_transfer_queue_reqs", "Awaiting their KV.", report.copying.get("receive", 0)
