"""The bootstrap server of a prefill server, where its ranks register and decode looks them up."""

import dataclasses
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from ledgerserve.config.hosts import AllowedHosts
from ledgerserve.config.settings import Config, Ranks
from ledgerserve.config.topology import meeting_address
from ledgerserve.kv_transfer.disaggregation.link import Decline, Natural, connect
from ledgerserve.kv_transfer.records import (
    KV_DTYPE,
    PAGE_SIZE,
    BootstrapError,
    Identity,
    KvLayout,
    deadline,
    difference,
)
from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

TIMEOUT_S = 30.0
MAX_REPLY_BYTES = 16 << 20


class PrefillRank(msgspec.Struct, frozen=True, kw_only=True):
    """The body of PUT /route. The names are SGLang's, as far as it has them."""

    system_dp_size: Ranks = 1
    system_dp_rank: Natural = 0
    pp_size: Ranks = 1
    pp_rank: Natural = 0
    attn_tp_size: Ranks = 1
    attn_tp_rank: Natural = 0
    rank_ip: str  # Empty for the bootstrap server's own machine, by whatever name decode reaches that.
    rank_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    page_size: int
    kv_cache_dtype: str
    model: Identity = {}
    generation: int = 0  # New at each start, and with new weights.
    layout: KvLayout = KvLayout()
    card: bytes = b""

    @property
    def identity(self) -> Identity:
        return self.model | {KV_DTYPE: self.kv_cache_dtype, PAGE_SIZE: str(self.page_size)}

    @property
    def place(self) -> tuple[int, int, int]:
        return self.system_dp_rank, self.pp_rank, self.attn_tp_rank

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.system_dp_size, self.pp_size, self.attn_tp_size


class Route(msgspec.Struct, kw_only=True):
    """The reply to GET /route."""

    dp_size: int
    pp_size: int
    attn_tp_size: int
    page_size: int
    kv_cache_dtype: str
    follow_bootstrap_room: bool = True
    # Of one DP rank. The first has its scheduler.
    ranks: Annotated[list[PrefillRank], msgspec.Meta(min_length=1, max_length=1024)]


class Registry:
    def __init__(self) -> None:
        self._ranks: dict[tuple[int, int, int], PrefillRank] = {}

    async def put(self, request: web.Request) -> web.Response:
        try:
            rank = msgspec.json.decode(await request.read(), type=PrefillRank)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"This is not a rank: {error}.") from error
        if any(index >= size for index, size in zip(rank.place, rank.sizes, strict=True)):
            raise web.HTTPBadRequest(text=f"There is no rank {rank.place} in the DP, PP and TP sizes {rank.sizes}.")
        known = self._ranks.get(rank.place)
        # A rank registers again when its weights change. Until all have, decode refuses those that differ from it.
        again = known is not None and (known.rank_ip, known.rank_port) == (rank.rank_ip, rank.rank_port)
        if (other := known or next(iter(self._ranks.values()), None)) is not None:
            theirs = msgspec.structs.replace(other, model=rank.model) if again else other
            if wrong := difference(_terms(rank), _terms(theirs), "this rank", "the others"):
                raise web.HTTPBadRequest(text=f"The prefill ranks disagree: {wrong}. Start all with the same.")
        if known is not None and not again:
            raise web.HTTPConflict(text=f"The rank {rank.place} has registered already, from another address.")
        self._ranks[rank.place] = rank
        return web.Response(text="OK")

    async def get(self, request: web.Request) -> web.Response:
        first = next(iter(self._ranks.values()), None)
        if first is None or len(self._ranks) < first.system_dp_size * first.pp_size * first.attn_tp_size:
            raise web.HTTPServiceUnavailable(text="Not all ranks have registered yet.")
        try:
            room, dp_rank = int(request.query.get("room", 0)), int(request.query.get("prefill_dp_rank", -1))
        except ValueError as error:
            raise web.HTTPBadRequest(text="`room` and `prefill_dp_rank` are integers.") from error
        dp_rank = room % first.system_dp_size if dp_rank == -1 else dp_rank
        if not (ranks := [self._ranks[place] for place in sorted(self._ranks) if place[0] == dp_rank]):
            raise web.HTTPNotFound(text="There is no such DP rank.")
        route = Route(
            dp_size=first.system_dp_size,
            pp_size=first.pp_size,
            attn_tp_size=first.attn_tp_size,
            page_size=first.page_size,
            kv_cache_dtype=first.kv_cache_dtype,
            ranks=ranks,
        )
        return web.Response(body=msgspec.json.encode(route), content_type="application/json")

    async def health(self, request: web.Request) -> web.Response:
        return web.Response(text="OK")


def _terms(rank: PrefillRank) -> Identity:
    return rank.identity | {"the DP, PP and TP size": str(rank.sizes)}


@asynccontextmanager
async def bootstrap_server(config: Config) -> AsyncIterator[Config]:
    """Runs it, if this is node 0 of a prefill server. Gives the config with the port in use."""
    if config.disaggregation_mode != "prefill" or config.node_rank:
        yield config
        return
    app, registry = web.Application(), Registry()
    app.add_routes(
        [web.put("/route", registry.put), web.get("/route", registry.get), web.get("/health", registry.health)]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0)
    with listen(config.host, config.disaggregation_bootstrap_port) as listener:
        port = listener.getsockname()[1]
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            logger.info("The bootstrap server listens on port %d.", port)
            yield dataclasses.replace(config, disaggregation_bootstrap_port=port)
        finally:
            await runner.cleanup()


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot listen for decode servers on {host}, port {port}: {error}. "
            "Check --host, or pick another --disaggregation-bootstrap-port."
        ) from error


def own_host(config: Config) -> str:
    """Where a prefill server's own processes find its bootstrap server."""
    if config.node_rank:
        return meeting_address(config)[0]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)


async def register(config: Config, rank: PrefillRank) -> None:
    try:
        status, reply = await _call("PUT", own_host(config), config.disaggregation_bootstrap_port, rank)
    except BootstrapError as error:
        raise ConfigError(f"{error} With --nnodes, node 0's --host must be one that the others reach.") from error
    if status != 200:
        raise ConfigError(reply.decode(errors="replace"))


async def look_up(kv_transfer: KvTransfer, allowed: AllowedHosts) -> list[PrefillRank]:
    """The ranks that have this KV transfer's other half, each with a host that is allowed."""
    _check_allowed(kv_transfer.host, allowed)
    query = {
        "room": kv_transfer.room,
        "prefill_dp_rank": -1 if kv_transfer.prefill_rank is None else kv_transfer.prefill_rank,
    }
    status, reply = await _call("GET", kv_transfer.host, kv_transfer.port, None, **query)
    # The client chose the address, so nothing of a stranger's reply may get back to it.
    where = f"{kv_transfer.host}, port {kv_transfer.port}"
    if status == 503:
        raise BootstrapError(f"The prefill server at {where} is still starting. Send the request again.")
    try:
        ranks = msgspec.json.decode(reply, type=Route).ranks
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BootstrapError(
            f"No prefill rank for this request is registered at {where}. "
            "Check `bootstrap_host`, `bootstrap_port` and `disagg_prefill_dp_rank`."
        ) from None
    ranks = [msgspec.structs.replace(rank, rank_ip=rank.rank_ip or kv_transfer.host) for rank in ranks]
    for rank in ranks:
        _check_allowed(rank.rank_ip, allowed)
    return ranks


async def decline(kv_transfer: KvTransfer, allowed: AllowedHosts, message: str) -> None:
    """Tells the prefill side that this KV transfer will never take place. Raises CopyError."""
    first, *_ = await look_up(kv_transfer, allowed)
    async with deadline(TIMEOUT_S, "The prefill rank did not answer."):
        link = await connect(first.rank_ip, first.rank_port)
        try:
            await link.say(Decline(kv_transfer.room, message))
        finally:
            link.close()


def _check_allowed(host: str, allowed: AllowedHosts) -> None:
    if host not in allowed:
        raise BootstrapError(f"A prefill rank is on {host[:80]!r}, which --disaggregation-allowed-hosts does not list.")


async def _call(method: str, host: str, port: int, rank: PrefillRank | None, **query: int) -> tuple[int, bytes]:
    body, timeout = None if rank is None else msgspec.json.encode(rank), aiohttp.ClientTimeout(total=TIMEOUT_S)
    try:
        url, reply = URL.build(scheme="http", host=host, port=port, path="/route", query=query), bytearray()
        async with aiohttp.request(method, url, data=body, timeout=timeout, allow_redirects=False) as response:
            while len(reply) < MAX_REPLY_BYTES and (chunk := await response.content.readany()):
                reply += chunk
            return response.status, bytes(reply)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise BootstrapError(
            f"No bootstrap server answers at {host}, port {port}. Check that the prefill server is running, and its "
            "--disaggregation-bootstrap-port."
        ) from error
