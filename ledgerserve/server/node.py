"""The port of a node other than node 0. It answers the same probes, so that all nodes can share one template."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import psutil
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ledgerserve.config.settings import Config
from ledgerserve.server.access import AccessLog


def node_app(config: Config, is_stopping: Callable[[], bool]) -> ASGIApp:
    """Node 0 judges the ranks, and the node ends when it says so. Until then it is healthy."""

    async def ready(request: Request) -> Response:
        return PlainTextResponse("The node is shutting down.", 503) if is_stopping() else PlainTextResponse()

    async def health(request: Request) -> Response:
        return PlainTextResponse()

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(_Ranks(config)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def elsewhere(request: Request, error: Exception) -> Response:
        return PlainTextResponse(f"Node {config.node_rank} has only probes and /metrics. Ask node 0.", 404)

    routes = [Route("/health", health), Route("/health_generate", health), Route("/metrics", metrics)]
    routes += [Route("/ready", ready), Route("/ping", ready, methods=["GET", "POST"])]
    return AccessLog(Starlette(routes=routes, exception_handlers={404: elsewhere}), config)


class _Ranks(Collector):
    """Node 0 has the figures of every scheduler, so a sum over all nodes counts nothing twice."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def collect(self) -> Iterator[Metric]:
        config, used = self._config, list[tuple[int, float]]()
        for rank in psutil.Process().children():  # A node starts no other processes.
            with suppress(psutil.NoSuchProcess):
                used.append((rank.memory_info().rss, sum(rank.cpu_times()[:2])))
        planned = sum(one.node == config.node_rank for one in config.topology.rank_infos)
        for name, meaning, value in (
            ("node_ranks", "The ranks that this node is to run.", planned),
            ("node_live_ranks", "Those whose processes live.", len(used)),
            ("node_resident_bytes", "Their resident memory.", sum(size for size, _ in used)),
            ("node_cpu_seconds_total", "Their CPU time.", sum(seconds for _, seconds in used)),
        ):
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"ledgerserve:{name}", meaning, labels=["model_name", "node_rank"])
            family.add_metric([config.model_name, str(config.node_rank)], value)
            yield family
