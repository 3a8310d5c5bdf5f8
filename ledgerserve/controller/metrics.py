"""Prometheus metrics: SGLang's names, so that its dashboards and routers work, and the ledger's."""

import math
import time
from bisect import bisect_left
from collections import Counter as Tally
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, get_args

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ledgerserve.config.settings import Config
from ledgerserve.controller.gauges import readings
from ledgerserve.controller.ledger_view import real_pools
from ledgerserve.protocol.control import HttpReply
from ledgerserve.protocol.copies import CopyDone
from ledgerserve.protocol.messages import Report, Started, WorkerInfo

FIRST_TOKEN_BUCKETS = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
REQUEST_BUCKETS = (*FIRST_TOKEN_BUCKETS, 600, 1200, 1800, 2400)
GAP_BUCKETS_MS = (2, 4, 6, 8, 10, 15, 20, 25, 30, 35, 40, 60, 80, 100, 200, 400, 600, 800, 1e3, 2e3, 4e3, 6e3, 8e3)
TRANSFER_BUCKETS_MS = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000)
TRANSFER_BUCKETS_GB_S = (0.1, 0.5, 1, 5, 10, 25, 50, 100, 200, 400)
STAGE_BUCKETS = tuple(0.001 * 1.62**power for power in range(30))
TOKEN_BUCKETS = (
    *(100, 300, 500, 700, 1000, 1500, *range(2000, 10_000, 1000), *range(10_000, 30_000, 2500), 30_000, 35_000),
    *(*range(40_000, 100_000, 20_000), 100_000, 200_000, 300_000, 400_000, 600_000, 800_000, 1_000_000, 1_100_000),
)
RETRACTION_BUCKETS = (*range(11), 15, 20, 25, 30, 40, 50, 75, 100)
THROUGHPUT_WINDOW_S = 5.0
HIT_RATE_WINDOW_SEQUENCES = 100
HTTP_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})

Stage = Literal["request_process", "prefill_waiting", "prefill_forward", "chunked_prefill", "decode_forward"]


class _Histogram(Histogram):
    def observe_many(self, amount: float, count: int = 1) -> None:
        """A step gives hundreds of tokens the same gap, and observing each would cost more than delivering it."""
        self._sum.inc(amount * count)
        self._buckets[bisect_left(self._upper_bounds, amount)].inc(count)


class Metrics(Collector):
    """Counters are fed as things happen. Gauges are read from the ranks' latest reports at each scrape."""

    def __init__(self, config: Config, worker: WorkerInfo, latest: Callable[[], Sequence[Report]]) -> None:
        """`latest` gives a report for each live rank, and at first all are live."""
        self._config, self._worker, self._latest, self._ranks = config, worker, latest, range(len(latest()))
        self._recent_tokens = [deque[tuple[float, int]]() for _ in self._ranks]
        self._recent_prompts = [deque[tuple[int, int]](maxlen=HIT_RATE_WINDOW_SEQUENCES) for _ in self._ranks]
        self._recent_retractions = [deque([(-math.inf, 0)]) for _ in self._ranks]  # Times, and totals until then.
        self.short_of_free_bytes = 0
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        side = config.disaggregation_mode
        self.model_labels = model = {
            "model_name": config.model_name,
            "engine_type": "unified" if side == "null" else side,
        }
        rank = list(self._labels(0))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> _Histogram:
            return _Histogram(name, meaning, labels, buckets=buckets, registry=registry)

        def by_streaming(family: "Counter | Histogram") -> list:  # type: ignore[type-arg]
            return [family.labels(**model, is_streaming=flag) for flag in ("false", "true")]

        mode = (*model, "is_streaming")
        self._first_token: list[Histogram] = by_streaming(
            histogram("sglang:time_to_first_token_seconds", "Time to the first token.", FIRST_TOKEN_BUCKETS, *mode)
        )
        self._latency: list[Histogram] = by_streaming(
            histogram("sglang:e2e_request_latency_seconds", "Time to the last token.", REQUEST_BUCKETS, *mode)
        )
        self._requests: list[Counter] = by_streaming(counter("sglang:num_requests_total", "Ended sequences.", *mode))
        self._prompt: list[Counter] = by_streaming(counter("sglang:prompt_tokens_total", "Prompt tokens.", *mode))
        self._output: list[Counter] = by_streaming(counter("sglang:generation_tokens_total", "Output tokens.", *mode))
        gap_buckets = tuple(ms / 1000 for ms in GAP_BUCKETS_MS)
        gap = histogram("sglang:inter_token_latency_seconds", "Time between tokens.", gap_buckets, *model)
        self._gap = gap.labels(**model)
        wait = histogram("sglang:queue_time_seconds", "Time to the first admission.", FIRST_TOKEN_BUCKETS, *rank)
        self._wait = [wait.labels(**self._labels(one)) for one in self._ranks]
        stage = histogram("sglang:per_stage_req_latency_seconds", "Time in each stage.", STAGE_BUCKETS, *rank, "stage")
        self._stages = [
            {name: stage.labels(**self._labels(one), stage=name) for name in get_args(Stage)} for one in self._ranks
        ]
        self._prompt_length, self._uncached_length, self._output_length = (
            histogram(f"sglang:{name}_tokens_histogram", f"A sequence's {what}.", TOKEN_BUCKETS, *model).labels(**model)
            for name, what in (("prompt", "prompt"), ("uncached_prompt", "uncached prompt"), ("generation", "output"))
        )
        retractions = histogram("sglang:num_retractions", "A sequence's retractions.", RETRACTION_BUCKETS, *model)
        self._retractions = retractions.labels(**model)
        cached = counter("sglang:cached_tokens_total", "Prompt tokens found in the cache.", *model, "cache_source")
        self._cached = {tier: cached.labels(**model, cache_source=tier) for tier in ("device", "host", "storage")}
        self._copies = counter("ledgerserve:copies_total", "Copies that ended.", *rank, "kind", "outcome")
        self._copied_bytes = counter("ledgerserve:copied_bytes_total", "What they moved.", *rank, "kind")
        self._bootstrap_failed = counter("sglang:num_bootstrap_failed_reqs_total", "KV transfers never begun.", *rank)
        self._transfer_failed = counter("sglang:num_transfer_failed_reqs_total", "KV transfers broken off.", *rank)
        self._transfer_ms = histogram("sglang:kv_transfer_latency_ms", "A transfer's time.", TRANSFER_BUCKETS_MS, *rank)
        self._transfer_speed = histogram("sglang:kv_transfer_speed_gb_s", "Its speed.", TRANSFER_BUCKETS_GB_S, *rank)
        for one in self._ranks if side != "null" else ():
            self._bootstrap_failed.labels(**self._labels(one))
            self._transfer_failed.labels(**self._labels(one))
        self.aborted = counter("sglang:num_aborted_requests_total", "Aborted sequences.", *model).labels(**model)
        self.failed = counter("ledgerserve:failed_requests_total", "Failed sequences.", *model).labels(**model)
        self.refused = counter("ledgerserve:refused_requests_total", "Met a full queue.", *model).labels(**model)
        self._http_in = counter("sglang:http_requests_total", "HTTP requests.", "endpoint", "method")
        self._http_out = counter("sglang:http_responses_total", "HTTP replies.", "endpoint", "method", "status_code")
        self._http_counters: dict[HttpReply, tuple[Counter, Counter]] = {}

    def count_http(self, reply: HttpReply) -> None:
        if reply.method not in HTTP_METHODS:
            reply = HttpReply(reply.endpoint, "other", reply.status)
        if reply not in self._http_counters:
            labels = reply.endpoint, reply.method
            self._http_counters[reply] = self._http_in.labels(*labels), self._http_out.labels(*labels, reply.status)
        for counter in self._http_counters[reply]:
            counter.inc()

    def count_admission(self, rank: int, waited_s: float, prompt_tokens: int, started: Started) -> None:
        self._wait[rank].observe(waited_s)
        self.count_stage(rank, "prefill_waiting", waited_s)
        self._prompt_length.observe_many(prompt_tokens)
        self._uncached_length.observe_many(prompt_tokens - started.cached_tokens)
        self._cached["device"].inc(started.cached_tokens - started.from_host - started.from_storage)
        self._cached["host"].inc(started.from_host)
        self._cached["storage"].inc(started.from_storage)
        self._recent_prompts[rank].append((started.cached_tokens, prompt_tokens))

    def count_stage(self, rank: int, stage: Stage, took_s: float) -> None:
        self._stages[rank][stage].observe_many(took_s)

    def count_output(self, tokens: int, retractions: int) -> None:
        """At the end of a sequence that was admitted."""
        self._output_length.observe_many(tokens)
        self._retractions.observe_many(retractions)

    def count_first_token(self, waited_s: float, *, streaming: bool) -> None:
        self._first_token[streaming].observe(waited_s)

    def count_gaps(self, now: float, last_token_times: list[float]) -> None:
        for last_at, count in Tally(last_token_times).items():
            self._gap.observe_many(now - last_at, count)

    def count_step(self, report: Report, now: float, output_tokens: int) -> None:
        recent = self._recent_tokens[report.stats.dp_rank]
        recent.append((now, output_tokens))
        while recent[0][0] < now - THROUGHPUT_WINDOW_S:
            recent.popleft()
        retractions = self._recent_retractions[report.stats.dp_rank]
        if report.stats.retractions != retractions[-1][1]:
            retractions.append((now, report.stats.retractions))
            while retractions[1][0] < now - THROUGHPUT_WINDOW_S:
                retractions.popleft()
        if report.failed_bootstraps:
            self._bootstrap_failed.labels(**self._labels(report.stats.dp_rank)).inc(report.failed_bootstraps)
        for done in report.copied:
            self._count_copy(done, self._labels(report.stats.dp_rank))

    def _count_copy(self, done: CopyDone, labels: dict[str, str]) -> None:
        self._copies.labels(**labels, kind=done.kind, outcome="failed" if done.error else "done").inc()
        self._copied_bytes.labels(**labels, kind=done.kind).inc(done.moved_bytes)
        if done.kind not in ("send", "receive"):
            return
        if done.error:
            (self._bootstrap_failed if done.in_bootstrap else self._transfer_failed).labels(**labels).inc()
        elif done.moved_bytes and done.seconds:
            self._transfer_ms.labels(**labels).observe(1000 * done.seconds)
            self._transfer_speed.labels(**labels).observe(done.moved_bytes / done.seconds / 1e9)

    def count_end(self, took_s: float, prompt_tokens: int, output_tokens: int, *, streaming: bool) -> None:
        self._latency[streaming].observe(took_s)
        self._requests[streaming].inc()
        self._prompt[streaming].inc(prompt_tokens)
        self._output[streaming].inc(output_tokens)

    def throughput(self, rank: int | None = None) -> float:
        """Of one rank, or of all."""
        since, ranks = time.monotonic() - THROUGHPUT_WINDOW_S, self._ranks if rank is None else [rank]
        return (
            sum(tokens for one in ranks for at, tokens in self._recent_tokens[one] if at >= since) / THROUGHPUT_WINDOW_S
        )

    def hit_rate(self, rank: int | None = None) -> float:
        recent = [entry for one in (self._ranks if rank is None else [rank]) for entry in self._recent_prompts[one]]
        return sum(cached for cached, _ in recent) / max(sum(prompt for _, prompt in recent), 1)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        names = list(self._labels(0))
        ledger = GaugeMetricFamily("ledgerserve:ledger", "The figures of /ledger.", labels=[*names, "pool", "account"])
        for report in self._latest():
            rank = report.stats.dp_rank
            values = list(self._labels(rank).values())
            recent = [
                ("sglang:gen_throughput", "Recent output tokens a second.", self.throughput(rank)),
                ("sglang:cache_hit_rate", "Cached share of recent prompts.", self.hit_rate(rank)),
                ("sglang:num_retracted_reqs", "Recent retractions.", self._lately_retracted(rank)),
            ]
            if self._config.min_free_memory:
                missing = "What --min-free-memory is missed by."
                recent.append(("ledgerserve:free_memory_short_bytes", missing, self.short_of_free_bytes))
            for name, meaning, value in (*readings(report, self._config, self._worker), *recent):
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families.setdefault(name, kind(name, meaning, labels=names)).add_metric(values, value)
            for pool, accounts in real_pools(report.stats, self._worker).items():
                for account, size in msgspec.structs.asdict(accounts).items():
                    ledger.add_metric([*values, pool, account], size)
        live = GaugeMetricFamily("ledgerserve:live_dp_ranks", "DP ranks in service.", labels=list(self.model_labels))
        live.add_metric(list(self.model_labels.values()), len(self._latest()))
        yield from (*families.values(), ledger, live)

    def _lately_retracted(self, rank: int) -> int:
        since, totals = time.monotonic() - THROUGHPUT_WINDOW_S, pairwise(self._recent_retractions[rank])
        return sum(max(total - before, 0) for (_, before), (at, total) in totals if at >= since)  # A new replica has 0.

    def _labels(self, rank: int) -> dict[str, str]:
        labels = self.model_labels | {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}
        return labels | {"dp_rank": str(rank)} if len(self._ranks) > 1 else labels


def render(models: Sequence[Metrics]) -> bytes:
    return generate_latest(_Merged(models))


class _Merged(Collector):
    """A family may be written only once. The models' samples differ in `model_name`."""

    def __init__(self, models: Sequence[Metrics]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for family in (family for model in self._models for family in model.registry.collect()):
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
        yield from families.values()
