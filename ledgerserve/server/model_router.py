"""Several models on one port: each has an app of its own, and a request's `model` chooses one."""

import asyncio
from collections.abc import Mapping, Sequence

import msgspec
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ledgerserve.frontend.body import decode_body
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.limits import SMALL_BODY_BYTES
from ledgerserve.protocol.errors import RequestError, unknown_model
from ledgerserve.server.model_names import owner_of, untagged
from ledgerserve.server.wire import OLLAMA_PREFIX

# Without a name, these go to every model, and these to the memory manager of all. Other reads go to the first model.
_FOR_EACH = frozenset(
    {"/flush_cache", "/abort_request", "/pause_generation", "/continue_generation", "/health_generate"}
    | {"/configure_logging", "/set_trace_level"}
)
_FOR_ALL = frozenset({"/memory_budget", "/release_memory_occupation", "/resume_memory_occupation"})


class _Named(msgspec.Struct):
    model: str | None = None


class ModelRouter:
    """It stands behind the middleware, which has read the body and gives it whole at each `receive`."""

    def __init__(
        self, apps: Mapping[str, ASGIApp], served: Sequence[Frontend], models_by_path: Mapping[str, Sequence[str]]
    ) -> None:
        """`models_by_path` names those that can serve a route, unless all can."""
        self._apps, self._first, self._models_by_path = apps, next(iter(apps.values())), models_by_path
        self._served = served

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._first(scope, receive, send)
        elif name := QueryParams(scope["query_string"]).get("model"):
            if name not in self._apps:  # No route would see an adapter that is named here.
                raise unknown_model(name, self._apps)
            await self._apps[name](scope, receive, send)
        elif (name := await _name_in((await receive())["body"])) is not None:
            name = untagged(name, self._served) if scope["path"].startswith(OLLAMA_PREFIX) else name
            await self._apps[name if name in self._apps else owner_of(name, self._served)](scope, receive, send)
        elif scope["path"] in _FOR_EACH:
            await self._ask_each(scope, receive, send)
        elif scope["method"] in ("POST", "PUT") and scope["path"] not in _FOR_ALL:
            able = self._models_by_path.get(scope["path"], list(self._apps))
            if len(able) > 1:
                served = ", ".join(map(repr, able))
                raise RequestError(f"This server has several models. Name one in `model`: {served}.", "model")
            await (self._apps[able[0]] if able else self._first)(scope, receive, send)  # The first says that none can.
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


async def _name_in(body: bytes) -> str | None:
    if len(body) <= SMALL_BODY_BYTES:
        return decode_body(body, _Named).model
    return (await asyncio.to_thread(decode_body, body, _Named)).model
