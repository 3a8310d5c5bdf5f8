"""Typed messages between ranks. Unlike a collective, waiting for one has no deadline and takes no CPU."""

import hmac
import secrets
import threading
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import zmq

M = TypeVar("M")

_PASSWORD_BYTES = 16


class Address(NamedTuple):
    endpoint: str
    password: bytes  # Each message begins with it. ZMQ makes messages even of a port scan's bytes.


class Mesh(Generic[M]):
    """What one rank sends to another arrives in order. Any thread may send, and one may receive."""

    def __init__(self, host: str, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(kind)
        self._ipv6 = ":" in host
        self._inbox = self._socket(zmq.PULL)
        self._inbox.bind(f"tcp://[{host}]:*" if self._ipv6 else f"tcp://{host}:*")
        self.address = Address(self._inbox.getsockopt_string(zmq.LAST_ENDPOINT), secrets.token_bytes(_PASSWORD_BYTES))
        self.addresses: Sequence[Address] = ()  # By rank. To be set before the first `send`.
        self._outboxes: dict[int, zmq.Socket[bytes]] = {}
        self._sending = threading.Lock()

    def send(self, ranks: Iterable[int], message: M) -> None:
        data = msgspec.msgpack.encode(message, enc_hook=_tokens_as_list)
        with self._sending:
            for rank in ranks:
                endpoint, password = self.addresses[rank]
                if rank not in self._outboxes:
                    self._outboxes[rank] = self._socket(zmq.PUSH)
                    self._outboxes[rank].connect(endpoint)
                self._outboxes[rank].send(password + data)

    def receive(self) -> M:
        while True:
            data = self._inbox.recv()
            if hmac.compare_digest(data[:_PASSWORD_BYTES], self.address.password):
                return self._decoder.decode(data[_PASSWORD_BYTES:])

    def _socket(self, kind: int) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        socket.setsockopt(zmq.IPV6, self._ipv6)
        # Sending never blocks. The steps and copies in flight bound what can pile up.
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.setsockopt(zmq.TCP_KEEPALIVE, 1)  # A firewall would forget an idle connection.
        socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 60)
        return socket


def _tokens_as_list(tokens: "array[int]") -> list[int]:
    return tokens.tolist()
