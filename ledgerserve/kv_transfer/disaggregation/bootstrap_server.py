"""The bootstrap server of a prefill server, where its ranks register and decode looks them up."""

import dataclasses
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import msgspec
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route as HttpRoute

from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.disaggregation.bootstrap import PrefillRank, Route, listen
from ledgerserve.kv_transfer.disaggregation.signing import Reply, Verifier
from ledgerserve.kv_transfer.records import Identity, difference
from ledgerserve.protocol.errors import RequestError
from ledgerserve.transport.handshake import SecretError
from ledgerserve.transport.http.server import HttpServer
from ledgerserve.transport.strangers import within_file_limit

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
MAX_BODY_BYTES, MAX_BODIES_BYTES = 2**20, 32 * 2**20


class Registry:
    def __init__(self) -> None:
        self._ranks: dict[tuple[int, int, int], PrefillRank] = {}
        self._vacated: set[tuple[int, int, int]] = set()

    def vacate(self, dp_rank: int) -> None:
        """Its ranks are restarting, and will register from other ports."""
        self._vacated.update(place for place in self._ranks if place[0] == dp_rank)

    def put(self, body: bytes) -> None:
        try:
            rank = msgspec.json.decode(body, type=PrefillRank)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise RequestError(f"This is not a rank: {error}.") from error
        if any(index >= size for index, size in zip(rank.place, rank.sizes, strict=True)):
            raise RequestError(f"There is no rank {rank.place} in the DP, PP and TP sizes {rank.sizes}.")
        known = self._ranks.get(rank.place)
        # A rank registers again when its weights change. Until all have, decode refuses those that differ from it.
        again = known is not None and (known.rank_ip, known.rank_port) == (rank.rank_ip, rank.rank_port)
        again |= rank.place in self._vacated
        if (other := known or next(iter(self._ranks.values()), None)) is not None:
            theirs = msgspec.structs.replace(other, model=rank.model) if again else other
            if wrong := difference(_terms(rank), _terms(theirs), "this rank", "the others"):
                raise RequestError(f"The prefill ranks disagree: {wrong}. Start all with the same.")
        if known is not None and not again:
            raise RequestError(f"The rank {rank.place} has registered already, from another address.", status=409)
        self._ranks[rank.place] = rank
        self._vacated.discard(rank.place)

    def get(self, query: Mapping[str, str]) -> Route:
        first = next(iter(self._ranks.values()), None)
        if first is None or len(self._ranks) < first.system_dp_size * first.pp_size * first.attn_tp_size:
            raise RequestError("Not all ranks have registered yet.", status=503)
        try:
            room, dp_rank = int(query.get("room", 0)), int(query.get("prefill_dp_rank", -1))
        except ValueError as error:
            raise RequestError("`room` and `prefill_dp_rank` are integers.") from error
        dp_rank = room % first.system_dp_size if dp_rank == -1 else dp_rank
        if not (ranks := [self._ranks[place] for place in sorted(self._ranks) if place[0] == dp_rank]):
            raise RequestError("There is no such DP rank.", status=404)
        if any(rank.place in self._vacated for rank in ranks):
            raise RequestError("That DP rank is restarting.", status=503)
        return Route(
            dp_size=first.system_dp_size,
            pp_size=first.pp_size,
            attn_tp_size=first.attn_tp_size,
            page_size=first.page_size,
            kv_cache_dtype=first.kv_cache_dtype,
            ranks=ranks,
        )


def _terms(rank: PrefillRank) -> Identity:
    return rank.identity | {"the DP, PP and TP size": str(rank.sizes)}


class _RouteEndpoint:
    def __init__(self, secret: str | None, registry: Registry) -> None:
        self._registry, self._verifier = registry, Verifier(secret)
        self._held_bytes = 0

    async def serve(self, request: Request) -> Response:
        authorization, challenge = request.headers.get("authorization", ""), self._verifier.challenge()
        if self._verifier.wants_challenge(authorization):
            return PlainTextResponse("Sign the request.", 401, {"WWW-Authenticate": challenge})
        try:
            target = f"{request.method} {request.scope['query_string'].decode('latin-1')}"
            self._verifier.check_request(authorization, target)
            reply = self._verifier.signed(authorization, await self._answer(request, authorization))
        except SecretError as error:
            error.log(f"Refused {request.client.host if request.client else 'a caller'} on the bootstrap port")
            if self._verifier.has_secret:
                return PlainTextResponse(str(error), 401, {"WWW-Authenticate": challenge})
            return PlainTextResponse(str(error), 403)
        kind = "application/json" if reply.status == 200 and request.method != "PUT" else "text/plain"
        signature = {"Authentication-Info": reply.authentication} if reply.authentication else {}
        return Response(reply.body, reply.status, signature, kind)

    async def _answer(self, request: Request, authorization: str) -> Reply:
        try:
            if request.method != "PUT":
                return Reply(200, msgspec.json.encode(self._registry.get(request.query_params)))
            self._verifier.check_body(authorization, body := await self._read(request))
            self._registry.put(body)
        except RequestError as error:
            return Reply(error.status, str(error).encode())
        return Reply(200, b"OK")

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                self._held_bytes += len(chunk)
                if len(body) > MAX_BODY_BYTES:
                    raise RequestError(f"The body exceeds the limit of {MAX_BODY_BYTES // 2**20} MiB.", status=413)
                if self._held_bytes > MAX_BODIES_BYTES:
                    raise RequestError("Too many bodies are arriving. Try again shortly.", status=503)
        except ClientDisconnect:
            raise RequestError("The body was cut short.") from None
        finally:
            self._held_bytes -= len(body)
        return bytes(body)


@asynccontextmanager
async def bootstrap_server(config: Config, registry: Registry | None = None) -> AsyncIterator[Config]:
    """Runs it, if this is node 0 of a prefill server. Gives the config with the port in use."""
    if config.disaggregation_mode != "prefill" or config.node_rank:
        yield config
        return
    endpoint = _RouteEndpoint(config.cluster_secret, registry or Registry())
    route = HttpRoute("/route", endpoint.serve, methods=["GET", "PUT"])
    app = Starlette(routes=[route, HttpRoute("/health", PlainTextResponse("OK"), methods=["GET"])])
    with listen(config.host, config.disaggregation_bootstrap_port) as listener:
        port = listener.getsockname()[1]
        async with HttpServer(app, within_file_limit(MAX_CONNECTIONS, 1 / 8)).serving(listener):
            logger.info("The bootstrap server listens on port %d.", port)
            yield dataclasses.replace(config, disaggregation_bootstrap_port=port)
