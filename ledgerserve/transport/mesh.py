"""Typed messages between ranks. Unlike a collective, waiting for one has no deadline and takes no CPU."""

import threading
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import zmq

M = TypeVar("M")

_FRAME_BYTES = 2**16  # ZMQ buffers a whole frame, even a stranger's, so messages travel in small ones.
_FRAME_OVERHEAD_BYTES = 64


class Address(NamedTuple):
    endpoint: str
    key: bytes  # CURVE's public key. Only ranks are told it, and nobody can connect without it.


class Mesh(Generic[M]):
    """What one rank sends to another arrives in order. Any thread may send, and one may receive."""

    def __init__(self, host: str, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(kind)
        self._ipv6 = ":" in host
        self._inbox = self._socket(zmq.PULL)
        key, self._inbox.curve_secretkey = zmq.curve_keypair()
        self._inbox.curve_server = True
        self._inbox.bind(f"tcp://[{host}]:*" if self._ipv6 else f"tcp://{host}:*")
        self.address = Address(self._inbox.getsockopt_string(zmq.LAST_ENDPOINT), key)
        self.addresses: Sequence[Address] = ()  # By rank. To be set before the first `send`.
        self._outboxes: dict[int, zmq.Socket[bytes]] = {}
        self._sending = threading.Lock()

    def send(self, ranks: Iterable[int], message: M) -> None:
        data = msgspec.msgpack.encode(message, enc_hook=_tokens_as_list)
        frames = [data[at : at + _FRAME_BYTES] for at in range(0, len(data), _FRAME_BYTES)]
        with self._sending:
            for rank in ranks:
                if rank not in self._outboxes:
                    self._outboxes[rank] = self._connect(self.addresses[rank])
                self._outboxes[rank].send_multipart(frames)

    def receive(self) -> M:
        return self._decoder.decode(b"".join(self._inbox.recv_multipart()))

    def _connect(self, address: Address) -> "zmq.Socket[bytes]":
        socket = self._socket(zmq.PUSH)
        socket.curve_serverkey = address.key
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.connect(address.endpoint)
        return socket

    def _socket(self, kind: int) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        socket.setsockopt(zmq.IPV6, self._ipv6)
        socket.setsockopt(zmq.MAXMSGSIZE, _FRAME_BYTES + _FRAME_OVERHEAD_BYTES)
        # Sending never blocks. The steps and copies in flight bound what can pile up.
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.setsockopt(zmq.TCP_KEEPALIVE, 1)  # A firewall would forget an idle connection.
        socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 60)
        return socket


def _tokens_as_list(tokens: "array[int]") -> list[int]:
    return tokens.tolist()
