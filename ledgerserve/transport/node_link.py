"""The TCP connection between node 0 and another node: typed msgpack, with a heartbeat."""

import asyncio
from typing import Any

import msgspec

from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.transport.channel import Downward, Upward
from ledgerserve.transport.handshake import MAGIC, SecretError

MAX_GREETING_BYTES = 2**22
CALLER, LISTENER = "the joining node", "node 0"


class Hello(msgspec.Struct, tag=True):
    node: int
    facts: dict[str, str]  # All that the nodes must agree on.


class Welcome(msgspec.Struct, tag=True):
    settings: dict[str, Any]  # Those that node 0 has settled since it started.


class Up(msgspec.Struct, tag=True):
    rank: int
    epoch: int
    notice: Upward


class Down(msgspec.Struct, tag=True):
    rank: int
    message: Downward


class Bye(msgspec.Struct, tag=True):
    failure: str | None
    mendable: bool = False  # The failure is a `ConfigError`.


NodeMessage = Hello | Welcome | Up | Down | Bye
_DECODER = msgspec.msgpack.Decoder(NodeMessage)


class NodeLink:
    """A frame is a 4-byte length and a message. An empty one is a heartbeat."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, timeout_s: float) -> None:
        self._reader, self._writer, self._timeout_s = reader, writer, timeout_s
        self.own_host: str = writer.get_extra_info("sockname")[0]
        self.peer_host: str = (writer.get_extra_info("peername") or ["?"])[0]
        self.peer = f"The peer at {self.peer_host}"
        self._beating = asyncio.create_task(self._beat())

    def send(self, message: NodeMessage) -> bool:
        """False if the link has closed. What a silent peer leaves unread piles up only until the deadline."""
        return self._write(msgspec.msgpack.encode(message))

    async def receive(self, *, greeting: bool = False) -> NodeMessage:
        """Raises UnavailableError once the peer has gone, or has been silent for too long."""
        try:
            while True:
                async with asyncio.timeout(self._timeout_s):
                    size = int.from_bytes(length := await self._reader.readexactly(4))
                    if greeting and length == MAGIC:
                        raise SecretError.one_sided(CALLER, LISTENER)
                    if greeting and size > MAX_GREETING_BYTES:
                        raise msgspec.DecodeError(f"a message of {size} bytes")
                    if size:
                        return _DECODER.decode(await self._reader.readexactly(size))
        except TimeoutError:
            wrong = f"has been silent past --dist-timeout {self._timeout_s:g}. Check it and the network"
        except (OSError, EOFError):
            wrong = "has gone. Its log may have the cause"
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            wrong = f"is no node of this version of ledgerserve ({error}). Check --dist-init-addr"
        raise UnavailableError(f"{self.peer} {wrong}.")

    def close(self) -> None:
        self._beating.cancel()
        self._writer.close()

    def _write(self, data: bytes) -> bool:
        if self._writer.is_closing():
            return False
        self._writer.write(len(data).to_bytes(4) + data)
        return True

    async def _beat(self) -> None:
        while self._write(b""):
            await asyncio.sleep(min(self._timeout_s / 5, 1.0))
