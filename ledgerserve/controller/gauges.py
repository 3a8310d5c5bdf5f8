"""The metrics that are read off a rank's latest report, at each scrape."""

from collections.abc import Iterator
from typing import NamedTuple

from ledgerserve.config.settings import Config
from ledgerserve.controller.ledger_view import real_pools
from ledgerserve.protocol.messages import Acceptance, Report, WorkerInfo


class GaugeValue(NamedTuple):
    name: str  # One that ends in _total is a counter.
    meaning: str
    value: float


def usage(report: Report, worker: WorkerInfo) -> float:
    """The held share of the device's fullest pool."""
    pools = real_pools(report.stats, worker)
    return max(pools[name].held / pools[name].capacity for name in ("kv", "state") if name in pools)


def accept_length(acceptance: Acceptance) -> float | None:
    """Tokens from a row that verified proposals, on average."""
    return 1 + acceptance.accepted / acceptance.rows if acceptance.rows else None


def readings(report: Report, config: Config, worker: WorkerInfo) -> Iterator[GaugeValue]:
    stats, pools, kv = report.stats, report.stats.pools, report.stats.pools["kv"]
    yield GaugeValue("sglang:num_running_reqs", "Admitted sequences.", stats.running)
    yield GaugeValue("sglang:num_queue_reqs", "Waiting sequences.", stats.waiting)
    yield GaugeValue("sglang:token_usage", "Held share of the fullest pool.", round(usage(report, worker), 2))
    yield GaugeValue("sglang:page_size", "Tokens in a page.", config.page_size)
    yield GaugeValue("sglang:num_pages", "Pages in the KV pool.", kv.capacity // config.page_size)
    yield GaugeValue("sglang:num_used_tokens", "Held KV tokens.", kv.held)
    yield GaugeValue("sglang:max_total_num_tokens", "KV tokens in the pool.", kv.capacity)
    yield GaugeValue("sglang:kv_available_tokens", "Free KV tokens.", kv.free)
    yield GaugeValue("sglang:kv_evictable_tokens", "Cached KV tokens.", kv.cached)
    yield GaugeValue("sglang:num_retracted_requests_total", "Retractions.", stats.retractions)
    yield GaugeValue("ledgerserve:paused", "1 while generation is paused.", report.paused)
    yield GaugeValue("ledgerserve:steps_total", "Finished steps.", report.steps)
    yield GaugeValue("ledgerserve:computed_tokens_total", "Tokens computed.", report.computed_tokens)
    if state := pools.get("state"):
        yield GaugeValue("sglang:mamba_usage", "Held share of the state slots.", state.held / state.capacity)
    if host := pools.get("host"):
        yield GaugeValue("sglang:hicache_host_used_tokens", "Tokens in the host tier.", host.capacity - host.free)
        yield GaugeValue("sglang:hicache_host_total_tokens", "The host tier's size.", host.capacity)
    if config.speculative_algorithm:
        yield from _speculation(report.acceptance)
    if config.disaggregation_mode != "null":
        yield from _kv_transfers(report, config)


def _speculation(acceptance: Acceptance) -> Iterator[GaugeValue]:
    yield GaugeValue("ledgerserve:proposed_tokens_total", "Tokens that a drafter proposed.", acceptance.proposed)
    yield GaugeValue("ledgerserve:accepted_tokens_total", "Proposals that were accepted.", acceptance.accepted)
    if length := accept_length(acceptance):
        yield GaugeValue("sglang:spec_accept_length", "Mean tokens from a verifying row.", length)
        yield GaugeValue(
            "sglang:spec_accept_rate", "Accepted share of proposals.", acceptance.accepted / acceptance.proposed
        )


def _kv_transfers(report: Report, config: Config) -> Iterator[GaugeValue]:
    if config.disaggregation_mode == "prefill":
        yield GaugeValue(
            "sglang:num_prefill_bootstrap_queue_reqs", "Awaiting decode's ask.", report.blocked.get("peer", 0)
        )
        yield GaugeValue("sglang:num_prefill_inflight_queue_reqs", "Sends in flight.", report.copying.get("send", 0))
    else:
        yield GaugeValue("sglang:num_decode_prealloc_queue_reqs", "Awaiting memory.", report.stats.waiting)
        yield GaugeValue(
            "sglang:num_decode_transfer_queue_reqs", "Awaiting their KV.", report.copying.get("receive", 0)
        )
