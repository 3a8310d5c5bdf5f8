"""Typed msgpack messages between two of our processes on one machine, over a pair of Unix sockets.

No thread stands between the two, as ZMQ's would: a round trip would wake four more, which a short request feels.
"""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import msgspec

In = TypeVar("In")
Out = TypeVar("Out")

_LENGTH = struct.Struct("<Q")  # It comes before each message.
_READ_BYTES = 2**16  # A sender that outruns us must not keep the event loop from its other tasks.
_BUFFER_BYTES = 2**22  # The system may grant less.
_encoder = msgspec.msgpack.Encoder()


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return ends


def framed(message: object) -> bytearray:
    frame = bytearray(_LENGTH.size)
    _encoder.encode_into(message, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


class Reader(Generic[In]):
    def __init__(self, source: socket.socket, kind: Any) -> None:
        self._source, self._decoder, self._buffer = source, msgspec.msgpack.Decoder(kind), bytearray()

    @property
    def in_message(self) -> bool:
        return bool(self._buffer)

    def read(self) -> bool:
        """Takes some of what has arrived. False if the other end has gone."""
        try:
            data = self._source.recv(_READ_BYTES)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        self._buffer += data
        return bool(data)

    def messages(self) -> Iterator[In]:
        buffer = self._buffer
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            with memoryview(buffer) as view:
                message = self._decoder.decode(view[_LENGTH.size : end])
            del buffer[:end]
            yield message


class Link(Generic[In, Out]):
    """One end, which lives on an event loop. `kind` is the type of what it receives."""

    def __init__(self, end: socket.socket, kind: Any) -> None:
        end.setblocking(False)
        self._loop, self._socket = asyncio.get_running_loop(), end
        self._reader, self._is_open = Reader[In](end, kind), True
        self._unsent: deque[memoryview] = deque()
        self.unsent_bytes = 0  # The sender must bound this.

    def send(self, message: Out) -> bool:
        """Never blocks. False if the other end has gone."""
        if self._is_open:
            self._unsent.append(memoryview(framed(message)))
            self.unsent_bytes += len(self._unsent[-1])
            if len(self._unsent) == 1 and not self._write():
                self._loop.add_writer(self._socket.fileno(), self._write_on)
        return self._is_open

    def listen(self, receive: Callable[[In], object], on_end: Callable[[], object] = lambda: None) -> None:
        """Calls `receive` on the event loop with each message, and `on_end` after the last."""
        self._loop.add_reader(self._socket.fileno(), self._read, receive, on_end)

    def close(self) -> None:
        self._is_open = False
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _write(self) -> bool:
        """False if some is left."""
        try:
            while self._unsent:
                sent = self._socket.send(self._unsent[0])
                self._unsent[0], self.unsent_bytes = self._unsent[0][sent:], self.unsent_bytes - sent
                if not self._unsent[0]:
                    self._unsent.popleft()
        except BlockingIOError:
            return False
        except ConnectionError:
            self._is_open, self.unsent_bytes = False, 0
            self._unsent.clear()
        return True

    def _write_on(self) -> None:
        if self._write():
            self._loop.remove_writer(self._socket.fileno())

    def _read(self, receive: Callable[[In], object], on_end: Callable[[], object]) -> None:
        if not self._reader.read():
            self._loop.remove_reader(self._socket.fileno())
            on_end()
        for message in self._reader.messages():
            if self._socket.fileno() >= 0:  # The one before may have closed it.
                receive(message)
