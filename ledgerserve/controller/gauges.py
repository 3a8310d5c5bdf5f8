"""The metrics that are read off a rank's latest report, at each scrape."""

from collections.abc import Iterator
from typing import NamedTuple

from ledgerserve.config.settings import Config
from ledgerserve.protocol.messages import Acceptance, PoolBooks, Report, WorkerInfo


class Reading(NamedTuple):
    name: str  # One that ends in _total is a counter.
    meaning: str
    value: float


def real_pools(report: Report, worker: WorkerInfo) -> dict[str, PoolBooks]:
    """A model without attention has pages only as the tree's unit of length."""
    pools = report.books.pools
    return pools if worker.kv_bytes_per_token else {name: pools[name] for name in pools if name.endswith("state")}


def usage(report: Report, worker: WorkerInfo) -> float:
    """The held share of the device's fullest pool."""
    pools = real_pools(report, worker)
    return max(pools[name].held / pools[name].capacity for name in ("kv", "state") if name in pools)


def accept_length(acceptance: Acceptance) -> float | None:
    """Tokens from a row that verified proposals, on average."""
    return 1 + acceptance.accepted / acceptance.rows if acceptance.rows else None


def readings(report: Report, config: Config, worker: WorkerInfo) -> Iterator[Reading]:
    books, pools, kv = report.books, report.books.pools, report.books.pools["kv"]
    yield Reading("sglang:num_running_reqs", "Admitted sequences.", books.running)
    yield Reading("sglang:num_queue_reqs", "Waiting sequences.", books.waiting)
    yield Reading("sglang:token_usage", "Held share of the fullest pool.", round(usage(report, worker), 2))
    yield Reading("sglang:page_size", "Tokens in a page.", config.page_size)
    yield Reading("sglang:num_pages", "Pages in the KV pool.", kv.capacity // config.page_size)
    yield Reading("sglang:num_used_tokens", "Held KV tokens.", kv.held)
    yield Reading("sglang:max_total_num_tokens", "KV tokens in the pool.", kv.capacity)
    yield Reading("sglang:kv_available_tokens", "Free KV tokens.", kv.free)
    yield Reading("sglang:kv_evictable_tokens", "Cached KV tokens.", kv.cached)
    yield Reading("sglang:num_retracted_requests_total", "Retractions.", books.retractions)
    yield Reading("ledgerserve:paused", "1 while generation is paused.", report.paused)
    yield Reading("ledgerserve:steps_total", "Finished steps.", report.steps)
    yield Reading("ledgerserve:computed_tokens_total", "Tokens computed.", report.computed_tokens)
    if state := pools.get("state"):
        yield Reading("sglang:mamba_usage", "Held share of the state slots.", state.held / state.capacity)
    if host := pools.get("host"):
        yield Reading("sglang:hicache_host_used_tokens", "Tokens in the host tier.", host.capacity - host.free)
        yield Reading("sglang:hicache_host_total_tokens", "The host tier's size.", host.capacity)
    if config.speculative_algorithm:
        yield from _speculation(report.acceptance)
    if config.disaggregation_mode != "null":
        yield from _handoffs(report, config)


def _speculation(acceptance: Acceptance) -> Iterator[Reading]:
    yield Reading("ledgerserve:proposed_tokens_total", "Tokens that a drafter proposed.", acceptance.proposed)
    yield Reading("ledgerserve:accepted_tokens_total", "Proposals that were accepted.", acceptance.accepted)
    if length := accept_length(acceptance):
        yield Reading("sglang:spec_accept_length", "Mean tokens from a verifying row.", length)
        yield Reading(
            "sglang:spec_accept_rate", "Accepted share of proposals.", acceptance.accepted / acceptance.proposed
        )


def _handoffs(report: Report, config: Config) -> Iterator[Reading]:
    if config.disaggregation_mode == "prefill":
        yield Reading("sglang:num_prefill_bootstrap_queue_reqs", "Awaiting decode's ask.", report.awaiting_peer)
        yield Reading("sglang:num_prefill_inflight_queue_reqs", "Sends in flight.", report.copying.get("send", 0))
    else:
        yield Reading("sglang:num_decode_prealloc_queue_reqs", "Awaiting memory.", report.books.waiting)
        yield Reading("sglang:num_decode_transfer_queue_reqs", "Awaiting their KV.", report.copying.get("receive", 0))
