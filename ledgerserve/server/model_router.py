"""Several models on one port: each has an app of its own, and a request's `model` chooses one."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ledgerserve.controller.ledger_view import ledger_row
from ledgerserve.controller.model_memory import LENT
from ledgerserve.frontend.body import decode_body
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.limits import SMALL_BODY_BYTES
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.native.info import model_card
from ledgerserve.server.wire import json_response

# Without a name, these go to every model, and these to the keeper of all. Other reads go to the first model.
_FOR_EACH = frozenset(
    {"/flush_cache", "/abort_request", "/pause_generation", "/continue_generation", "/health_generate"}
)
_FOR_ALL = frozenset({"/memory_budget", "/release_memory_occupation", "/resume_memory_occupation"})


class _Named(msgspec.Struct):
    model: str | None = None


def unknown_model(name: str, served: Iterable[str]) -> RequestError:
    message = f"The model {name[:200]!r} is not served here. This server has {', '.join(map(repr, served))}."
    return RequestError(message, "model", status=404, code="model_not_found")


class ModelRouter:
    """It stands behind the gate, which has read the body and gives it whole at each `receive`."""

    def __init__(self, apps: Mapping[str, ASGIApp]) -> None:
        self._apps, self._first = apps, next(iter(apps.values()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._first(scope, receive, send)
        elif (name := await _name(scope, (await receive())["body"])) is not None:
            if name not in self._apps:
                raise unknown_model(name, self._apps)
            await self._apps[name](scope, receive, send)
        elif scope["path"] in _FOR_EACH:
            await self._ask_each(scope, receive, send)
        elif scope["method"] in ("POST", "PUT") and scope["path"] not in _FOR_ALL:
            served = ", ".join(map(repr, self._apps))
            raise RequestError(f"This server has several models. Name one in `model`: {served}.", "model")
        else:
            await self._first(scope, receive, send)

    async def _ask_each(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers as the first that failed, if any did."""

        async def ask(app: ASGIApp) -> list[Message]:
            messages: list[Message] = []

            async def keep(message: Message) -> None:
                messages.append(message)

            await app(scope if app is self._first else dict(untouched), receive, keep)
            return messages

        untouched = dict(scope)
        replies = await asyncio.gather(*map(ask, self._apps.values()))
        for message in max(replies, key=lambda reply: reply[0]["status"] != 200):
            await send(message)


async def _name(scope: Scope, body: bytes) -> str | None:
    if name := QueryParams(scope["query_string"]).get("model"):
        return name
    if len(body) <= SMALL_BODY_BYTES:
        return decode_body(body, _Named).model
    return (await asyncio.to_thread(decode_body, body, _Named)).model


def joint_router(frontends: Sequence[Frontend]) -> APIRouter:
    """These speak for all the models. They go in front of each app's own routes."""
    router, by_name = APIRouter(include_in_schema=False), {one.config.model_name: one for one in frontends}

    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card(frontend) for frontend in frontends]})

    @router.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        if model not in by_name:
            raise unknown_model(model, by_name)
        return json_response(model_card(by_name[model]))

    @router.get("/health")
    async def health() -> Response:
        reason = next(filter(None, (frontend.client.unhealthy() for frontend in frontends)), None)
        return PlainTextResponse(reason or "", status_code=503 if reason else 200)

    @router.get("/ready")
    async def ready() -> Response:
        return PlainTextResponse(LENT, 503) if all(one.memory.lent for one in frontends) else await health()

    @router.get("/ledger")
    async def ledger(model: str = "") -> Response:
        ranks = [
            {"model": name, **ledger_row(report.stats, one.client.worker)}
            for name, one in by_name.items()
            for report in one.client.reports
            if model in ("", name)
        ]
        return json_response({"ranks": ranks})

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(_Merged(frontends)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


class _Merged(Collector):
    """A family may be written only once. The models' samples differ in `model_name`."""

    def __init__(self, frontends: Sequence[Frontend]) -> None:
        self._registries = [frontend.client.metrics.registry for frontend in frontends]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for family in (family for registry in self._registries for family in registry.collect()):
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
        yield from families.values()
