"""One KV transfer's TCP connection from a decode rank to a prefill rank, and what is said on it.

Pages travel on the connection that asked for them, and it closes with its copy. So nothing can arrive late.
"""

import asyncio
import socket
import struct
import sys
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

import msgspec

from ledgerserve.kv_transfer.disaggregation.signing import CALLER, LISTENER
from ledgerserve.kv_transfer.records import CopyError, Span
from ledgerserve.protocol.groups import GROUPS
from ledgerserve.transport.handshake import SecretError, demand_proof, prove

Natural = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
_BY_GROUP = msgspec.Meta(min_length=len(GROUPS), max_length=len(GROUPS))

MAX_MESSAGE_BYTES = 4 << 20
MAX_UNHEARD = 4
_PIECE_BYTES = 2**16
KEEPALIVE_S, KEEPALIVE_MISSES = 5, 2
_LENGTH = struct.Struct("<I")


class Ask(msgspec.Struct, tag=True, kw_only=True):
    """Decode has committed its memory, and wants these pages and what the other groups need at their end."""

    room: int
    ticket: int  # Unlike a room, which a client picks, it is never used twice.
    generation: int  # Of the prefill rank, as the bootstrap server gave it.
    first_page: Natural
    end_page: Natural
    prefix: bytes  # The key of the `Inputs` up to `end_page`.
    receiver: Natural
    receivers: Positive  # How many decode ranks ask this prefill rank.
    at_once: Annotated[list[Positive], _BY_GROUP]
    spans: Annotated[list[list[Span]], _BY_GROUP]


class Decline(msgspec.Struct, tag=True):
    """In place of an ask: the other half of this room's request has ended, and will never come."""

    room: int
    message: str


class Failure(msgspec.Struct, tag=True):
    message: str


class Pages(msgspec.Struct, tag=True):
    """The bytes of the next records follow: the full pages, and then each other group's."""

    count: Positive


class End(msgspec.Struct, tag=True):
    drafted: Natural
    cached_tokens: Natural
    numerics: str  # It may differ from decode's. If it does not, their KV has the same bits.


class Want(msgspec.Struct, tag=True):
    """These three move bytes over NIXL."""


class Offer(msgspec.Struct, tag=True):
    """Where the announced records lie, whole."""

    kind: Literal["DRAM", "VRAM"]
    device: Natural
    address: Natural


class Got(msgspec.Struct, tag=True):
    pass


Message = Ask | Decline | Failure | Pages | End | Want | Offer | Got
M = TypeVar("M", bound=Message)
_DECODER = msgspec.msgpack.Decoder(Message)


class Link:
    """Every method raises CopyError once the other side has gone."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self._socket, self._peer, self._loop = connection, peer, asyncio.get_running_loop()
        self._heard: asyncio.Queue[Message | CopyError] | None = None
        self._torn = False  # A write is under way or was cancelled, so the next bytes would not be read as a message.
        connection.setblocking(False)
        with suppress(OSError):  # A connection that is already reset fails at its first use.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if sys.platform == "linux":
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_S)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_S)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_MISSES)

    async def authenticate(self, secret: str | None, *, calling: bool) -> None:
        """Comes before any message."""
        try:
            if secret is not None:
                await (prove if calling else demand_proof)(secret, self._read_bytes, self.write, CALLER, LISTENER)
        except SecretError as error:
            error.log("A connection for a KV transfer was refused")
            self.hang_up(str(error))
            raise CopyError(str(error)) from error

    async def say(self, message: Message) -> None:
        await self.write(_frame(message))

    async def hear(self, *kinds: type[M]) -> M:
        message = await (self._next() if self._heard is None else self._heard.get())
        if isinstance(message, CopyError):
            raise message
        if isinstance(message, Failure):
            raise CopyError(message.message)
        if not isinstance(message, kinds):
            raise self.broken()
        return message

    async def listen(self) -> None:
        """Reads ahead of `hear`, and returns as soon as the other side hangs up."""
        heard: asyncio.Queue[Message | CopyError] = asyncio.Queue()
        self._heard = heard
        with suppress(CopyError):
            while heard.qsize() < MAX_UNHEARD:
                heard.put_nowait(await self._next())
        heard.put_nowait(self._lost())

    async def write(self, data: bytes | memoryview) -> None:
        self._torn = True
        try:
            await self._loop.sock_sendall(self._socket, data)
        except OSError as error:
            raise self._lost() from error
        self._torn = False

    async def read(self, into: memoryview) -> None:
        while len(into):
            try:
                count = await self._loop.sock_recv_into(self._socket, into)
            except OSError as error:
                raise self._lost() from error
            if not count:
                raise self._lost()
            into = into[count:]

    def hang_up(self, why: str) -> None:
        """Says why if that is possible at once, and wakes whoever is using the link."""
        if not self._torn:
            with suppress(OSError):
                self._socket.send(_frame(Failure(why)))
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def broken(self) -> CopyError:
        return CopyError(
            f"The {self._peer} does not follow the protocol of KV transfers. Run one version on both sides."
        )

    def _lost(self) -> CopyError:
        return CopyError(f"The connection to the {self._peer} was lost during the KV transfer. Send the request again.")

    async def _read_bytes(self, size: int) -> bytes:
        """Memory is taken as they come, not as they are announced."""
        pieces = []
        for at in range(0, size, _PIECE_BYTES):
            pieces.append(bytearray(min(size - at, _PIECE_BYTES)))
            await self.read(memoryview(pieces[-1]))
        return b"".join(pieces)

    async def _next(self) -> Message:
        if (size := _LENGTH.unpack(await self._read_bytes(_LENGTH.size))[0]) > MAX_MESSAGE_BYTES:
            raise self.broken()
        body = await self._read_bytes(size)
        try:
            message: Message = _DECODER.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.broken() from error
        return message


async def connect(host: str, port: int, secret: str | None = None) -> Link:
    link = await _dial(host, port)
    try:
        await link.authenticate(secret, calling=True)
    except BaseException:
        link.close()
        raise
    return link


async def _dial(host: str, port: int) -> Link:
    loop, cause = asyncio.get_running_loop(), ""
    try:
        addresses = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        addresses, cause = [], str(error)
    for family, kind, protocol, _, address in addresses:
        connection = socket.socket(family, kind, protocol)
        try:
            connection.setblocking(False)
            await loop.sock_connect(connection, address)
            return Link(socket.socket(fileno=connection.detach()), "prefill server")
        except OSError as error:
            cause = str(error)
        finally:
            connection.close()
    raise CopyError(f"Cannot reach the prefill rank at {host}, port {port}: {cause}. Check that it is running.")


def _frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body
