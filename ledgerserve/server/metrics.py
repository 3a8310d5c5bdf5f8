"""Prometheus metrics: SGLang's names, so that its dashboards and routers work, and the ledger's."""

import time
from collections import deque
from collections.abc import Callable, Iterator

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.messages import Report

FIRST_TOKEN_BUCKETS = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
REQUEST_BUCKETS = (*FIRST_TOKEN_BUCKETS, 600, 1200, 1800, 2400)
GAP_BUCKETS_MS = (2, 4, 6, 8, 10, 15, 20, 25, 30, 35, 40, 60, 80, 100, 200, 400, 600, 800, 1e3, 2e3, 4e3, 6e3, 8e3)
THROUGHPUT_WINDOW_S = 5.0
HIT_RATE_WINDOW_SEQUENCES = 100
HTTP_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})


class Metrics(Collector):
    """Counters are fed as things happen. Gauges are read from the scheduler's latest report at each scrape."""

    def __init__(self, config: Config, latest: Callable[[], Report]) -> None:
        self._page_size, self._latest = config.page_size, latest
        self._recent_tokens: deque[tuple[float, int]] = deque()
        self._recent_prompts: deque[tuple[int, int]] = deque(maxlen=HIT_RATE_WINDOW_SEQUENCES)
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        model = {"model_name": config.model_name, "engine_type": "unified"}
        self._rank = model | {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, buckets=buckets, registry=registry)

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
        wait = histogram("sglang:queue_time_seconds", "Time to the first admission.", FIRST_TOKEN_BUCKETS, *self._rank)
        self._wait = wait.labels(**self._rank)
        cached = counter("sglang:cached_tokens_total", "Prompt tokens found in the cache.", *model, "cache_source")
        self._cached = cached.labels(**model, cache_source="device")
        self.aborted = counter("sglang:num_aborted_requests_total", "Aborted sequences.", *model).labels(**model)
        self.failed = counter("ledgerserve:failed_requests_total", "Failed sequences.", *model).labels(**model)
        self.refused = counter("ledgerserve:refused_requests_total", "Met a full queue.", *model).labels(**model)
        self._http_in = counter("sglang:http_requests_total", "HTTP requests.", "endpoint", "method")
        self._http_out = counter("sglang:http_responses_total", "HTTP replies.", "endpoint", "method", "status_code")

    def count_http(self, endpoint: str, method: str, status: int) -> None:
        """`endpoint` is a route's template: a label that clients could choose would grow without bound."""
        method = method if method in HTTP_METHODS else "other"
        self._http_in.labels(endpoint, method).inc()
        self._http_out.labels(endpoint, method, status).inc()

    def count_admission(self, waited_s: float, prompt_tokens: int, cached_tokens: int) -> None:
        self._wait.observe(waited_s)
        self._cached.inc(cached_tokens)
        self._recent_prompts.append((cached_tokens, prompt_tokens))

    def count_token(self, waited_s: float, *, first: bool, streaming: bool) -> None:
        (self._first_token[streaming] if first else self._gap).observe(waited_s)

    def count_step(self, now: float, output_tokens: int) -> None:
        self._recent_tokens.append((now, output_tokens))
        while self._recent_tokens[0][0] < now - THROUGHPUT_WINDOW_S:
            self._recent_tokens.popleft()

    def count_end(self, took_s: float, prompt_tokens: int, output_tokens: int, *, streaming: bool) -> None:
        self._latency[streaming].observe(took_s)
        self._requests[streaming].inc()
        self._prompt[streaming].inc(prompt_tokens)
        self._output[streaming].inc(output_tokens)

    @property
    def throughput(self) -> float:
        since = time.monotonic() - THROUGHPUT_WINDOW_S
        return sum(tokens for at, tokens in self._recent_tokens if at >= since) / THROUGHPUT_WINDOW_S

    @property
    def hit_rate(self) -> float:
        prompt_tokens = sum(prompt for _, prompt in self._recent_prompts)
        return sum(cached for cached, _ in self._recent_prompts) / max(prompt_tokens, 1)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        report = self._latest()
        books, kv = report.books, report.books.pools["kv"]
        names, values = list(self._rank), list(self._rank.values())
        readings = [
            (GaugeMetricFamily, "sglang:num_running_reqs", "Admitted sequences.", books.running),
            (GaugeMetricFamily, "sglang:num_queue_reqs", "Waiting sequences.", books.waiting),
            (GaugeMetricFamily, "sglang:token_usage", "Held share of the KV pool.", round(kv.held / kv.capacity, 2)),
            (GaugeMetricFamily, "sglang:page_size", "Tokens in a page.", self._page_size),
            (GaugeMetricFamily, "sglang:num_pages", "Pages in the KV pool.", kv.capacity // self._page_size),
            (GaugeMetricFamily, "sglang:gen_throughput", "Recent output tokens a second.", self.throughput),
            (GaugeMetricFamily, "sglang:cache_hit_rate", "Cached share of recent prompts.", self.hit_rate),
            (GaugeMetricFamily, "sglang:num_used_tokens", "Held KV tokens.", kv.held),
            (GaugeMetricFamily, "sglang:max_total_num_tokens", "KV tokens in the pool.", kv.capacity),
            (GaugeMetricFamily, "sglang:kv_available_tokens", "Free KV tokens.", kv.free),
            (GaugeMetricFamily, "sglang:kv_evictable_tokens", "Cached KV tokens.", kv.cached),
            (GaugeMetricFamily, "ledgerserve:paused", "1 while generation is paused.", report.paused),
            (CounterMetricFamily, "sglang:num_retracted_requests_total", "Retractions.", books.retractions),
            (CounterMetricFamily, "ledgerserve:steps_total", "Finished steps.", report.steps),
            (CounterMetricFamily, "ledgerserve:computed_tokens_total", "Tokens computed.", report.computed_tokens),
        ]
        for kind, name, meaning, reading in readings:
            family = kind(name, meaning, labels=names)
            family.add_metric(values, reading)
            yield family
        ledger = GaugeMetricFamily("ledgerserve:ledger", "The figures of /ledger.", labels=[*names, "pool", "account"])
        for pool, accounts in books.pools.items():
            for account, size in msgspec.structs.asdict(accounts).items():
                ledger.add_metric([*values, pool, account], size)
        yield ledger
