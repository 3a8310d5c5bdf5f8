"""Several processes behind one port: one accepts the connections, and passes each on over a Unix socket.

Were all to accept for themselves, the first to wake would take most of a router's long-lived connections. With
SO_REUSEPORT, one that is frozen or starting would still get its share.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

MAX_UNTAKEN = 64  # For each process. Further connections wait in the port's backlog.
_RETRY_S = 0.1


@dataclass(eq=False)
class Taker:
    """A process that serves connections. It answers each with a byte before it reads from it."""

    channel: socket.socket
    is_slow: bool = False  # Then it gets connections only if no other can.
    untaken: deque[socket.socket] = field(default_factory=deque)


class Acceptor:
    """Takers get connections in turn, unless one is behind. What a removed one has not taken goes to the others."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._loop = listener, asyncio.get_running_loop()
        self._takers: list[Taker] = []
        self._returned: deque[socket.socket] = deque()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)

    def add(self, taker: Taker) -> None:
        taker.channel.setblocking(False)
        self._takers.append(taker)
        self._loop.add_reader(taker.channel.fileno(), self._hear, taker)
        self._resume()

    def remove(self, taker: Taker) -> None:
        """Once its process has ended."""
        if taker in self._takers:
            self._count_taken(taker)
            self._takers.remove(taker)
            self._loop.remove_reader(taker.channel.fileno())
            self._returned += taker.untaken
            self._deal()

    def close(self) -> None:
        self._pause()
        for taker in self._takers:
            self._loop.remove_reader(taker.channel.fileno())
            self._returned += taker.untaken
        self._takers = []
        while self._returned:
            self._returned.pop().close()

    def _deal(self) -> None:
        while takers := [taker for taker in self._takers if len(taker.untaken) < MAX_UNTAKEN]:
            try:
                connection = self._returned.popleft() if self._returned else self._listener.accept()[0]
            except BlockingIOError:
                return
            except OSError:  # As when no file can be opened.
                break
            taker = min(takers, key=lambda taker: (taker.is_slow, len(taker.untaken)))
            self._takers.append(self._takers.pop(self._takers.index(taker)))
            try:
                socket.send_fds(taker.channel, [b"\0"], [connection.fileno()])
            except OSError:  # It has died, and is about to be removed.
                self._returned.append(connection)
                break
            taker.untaken.append(connection)
        self._pause()
        self._retry = self._loop.call_later(_RETRY_S, self._resume)

    def _hear(self, taker: Taker) -> None:
        if not self._count_taken(taker):
            self._loop.remove_reader(taker.channel.fileno())
        elif self._retry:
            self._resume()

    def _count_taken(self, taker: Taker) -> int:
        with suppress(OSError):
            for _ in (answers := taker.channel.recv(MAX_UNTAKEN)):
                taker.untaken.popleft().close()
            return len(answers)
        return 0

    def _pause(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        if self._retry:
            self._retry.cancel()
            self._retry = None

    def _resume(self) -> None:
        self._pause()
        self._loop.add_reader(self._listener.fileno(), self._deal)
        self._deal()


@contextmanager
def taking(channel: socket.socket, serve: Callable[[socket.socket], object]) -> Iterator[None]:
    """The other end of a `Taker`."""

    def take() -> None:
        with suppress(BlockingIOError):
            while (passed := socket.recv_fds(channel, 1, 1))[0]:
                channel.send(b"\0")
                for descriptor in passed[1]:  # None, if no more files can be opened.
                    serve(socket.socket(fileno=descriptor))
            loop.remove_reader(channel.fileno())

    loop = asyncio.get_running_loop()
    channel.setblocking(False)
    loop.add_reader(channel.fileno(), take)
    try:
        yield
    finally:
        loop.remove_reader(channel.fileno())
