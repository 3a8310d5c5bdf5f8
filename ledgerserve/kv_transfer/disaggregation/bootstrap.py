"""Calls to a prefill server's bootstrap server: its ranks register there, and decode looks them up."""

import socket
from functools import partial
from typing import Annotated

import aiohttp
import msgspec
from yarl import URL

from ledgerserve.config.hosts import AllowedHosts
from ledgerserve.config.scale_out import meeting_address
from ledgerserve.config.settings import Config, Ranks
from ledgerserve.kv_transfer.disaggregation.link import Decline, Natural, connect
from ledgerserve.kv_transfer.disaggregation.signing import Reply, call_signed
from ledgerserve.kv_transfer.records import KV_DTYPE, PAGE_SIZE, BootstrapError, Identity, KvLayout, deadline
from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.transport.handshake import SecretError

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
    generation: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0  # New at each start, and with new weights.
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
        address = own_host(config), config.disaggregation_bootstrap_port
        status, reply, _ = await _call("PUT", *address, config.cluster_secret, msgspec.json.encode(rank))
    except BootstrapError as error:
        raise ConfigError(f"{error} With --nnodes, node 0's --host must be one that the others reach.") from error
    if status != 200:
        raise ConfigError(reply.decode(errors="replace"))


async def look_up(kv_transfer: KvTransfer, allowed: AllowedHosts, secret: str | None = None) -> list[PrefillRank]:
    """The ranks that have this KV transfer's other half, each with a host that is allowed."""
    _check_allowed(kv_transfer.host, allowed)
    query = {
        "room": kv_transfer.room,
        "prefill_dp_rank": -1 if kv_transfer.prefill_rank is None else kv_transfer.prefill_rank,
    }
    status, reply, _ = await _call("GET", kv_transfer.host, kv_transfer.port, secret, b"", **query)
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


async def decline(kv_transfer: KvTransfer, allowed: AllowedHosts, message: str, secret: str | None = None) -> None:
    """Tells the prefill side that this KV transfer will never take place. Raises CopyError."""
    first, *_ = await look_up(kv_transfer, allowed, secret)
    async with deadline(TIMEOUT_S, "The prefill rank did not answer."):
        link = await connect(first.rank_ip, first.rank_port, secret)
        try:
            await link.say(Decline(kv_transfer.room, message))
        finally:
            link.close()


def _check_allowed(host: str, allowed: AllowedHosts) -> None:
    if host not in allowed:
        raise BootstrapError(f"A prefill rank is on {host[:80]!r}, which --disaggregation-allowed-hosts does not list.")


async def _call(method: str, host: str, port: int, secret: str | None, body: bytes, **query: int) -> Reply:
    try:
        url = URL.build(scheme="http", host=host, port=port, path="/route", query=query)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_S)) as session:
            send = partial(_send, session, method, url, body)
            return await call_signed(secret, send, f"{method} {url.raw_query_string}", body)
    except SecretError as error:
        error.log(f"The bootstrap server at {host}, port {port} cannot be used")
        raise BootstrapError(str(error)) from error
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise BootstrapError(
            f"No bootstrap server answers at {host}, port {port}. Check that the prefill server is running, and its "
            "--disaggregation-bootstrap-port."
        ) from error


async def _send(session: aiohttp.ClientSession, method: str, url: URL, body: bytes, authorization: str) -> Reply:
    headers, reply = {"Authorization": authorization} if authorization else {}, bytearray()
    async with session.request(method, url, data=body or None, headers=headers, allow_redirects=False) as response:
        while len(reply) < MAX_REPLY_BYTES and (chunk := await response.content.readany()):
            reply += chunk
        name = "WWW-Authenticate" if response.status == 401 else "Authentication-Info"
        return Reply(response.status, bytes(reply), response.headers.get(name, ""))
