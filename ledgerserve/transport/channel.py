"""The channel between a rank and the process that started it."""

import contextlib
import math
import os
import select
import socket
import threading
import time
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from ledgerserve.protocol.messages import Command, Notice, Submit
from ledgerserve.protocol.packing import pack, unpack
from ledgerserve.transport.link import Link, Reader, framed, socket_pair

T = TypeVar("T")

_TOKENS_PER_MESSAGE = 2**19  # Each side makes passing copies of a message.
_REST_S = 0.005  # How long a rank that has steps to run waits for the rest of a long message.


class Offer(msgspec.Struct, tag=True):
    """A rank's part in a start-up exchange."""

    value: bytes
    once: bool = False


class Gathered(msgspec.Struct, tag=True):
    values: list[bytes]


class Failed(msgspec.Struct, tag=True):
    """A rank cannot go on, so neither can its replica."""

    message: str
    killed: bool = False  # By SIGKILL, which a process seldom sends itself.


class Ping(msgspec.Struct, tag=True):
    """A rank's process sends it back, whatever its main thread is doing."""


class Kill(msgspec.Struct, tag=True):
    """For the parent of a rank whose replica has failed."""


class Restart(msgspec.Struct, tag=True):
    """For the parent of a rank that it has killed. What the new process says bears this epoch."""

    epoch: int


Upward = Notice | Offer | Failed | Ping
Downward = list[Command] | Gathered | Ping | Kill | Restart


def messages_of(commands: list[Command]) -> Iterator[list[Command]]:
    """Packs the commands for `RankEnd.drain`. Only a very large batch makes several messages."""
    start, tokens, prompt = 0, 0, None
    for at, command in enumerate(commands):
        if isinstance(command, Submit) and command.sequence.tokens is not prompt:
            if tokens > _TOKENS_PER_MESSAGE:
                yield _packed(commands[start:at])
                start, tokens = at, 0
            prompt = command.sequence.tokens
            tokens += len(prompt)
    yield _packed(commands[start:])


def _packed(commands: list[Command]) -> list[Command]:
    sequences = pack(command.sequence for command in commands if isinstance(command, Submit))
    return [Submit(command.id, next(sequences)) if isinstance(command, Submit) else command for command in commands]


class ParentEnd(Link[Upward, Downward]):
    """The rank is to inherit `other_end`, which is then closed here. The request queue bounds what can be unsent."""

    def __init__(self) -> None:
        own_end, self.other_end = socket_pair()
        super().__init__(own_end, Upward)


class Bell:
    """Lets any thread wake one that polls `fd`."""

    def __init__(self) -> None:
        self.fd, self._ringer = os.pipe()
        os.set_blocking(self.fd, False)
        os.set_blocking(self._ringer, False)

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):  # It is ringing already.
            os.write(self._ringer, b"\0")

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.fd, 2**16)

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._ringer)


class RankEnd:
    """Any thread may call `wake`, which makes the `drain` that waits, or else the next one to wait, return."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._reader = Reader[list[Command] | Gathered](self._socket, list[Command] | Gathered)
        self._bell, self._arrivals, self._either = Bell(), select.poll(), select.poll()
        self.wake = self._bell.ring
        for poller, source in (self._arrivals, fd), (self._either, fd), (self._either, self._bell.fd):
            poller.register(source, select.POLLIN)

    def gather(self, value: T, kind: type[T], /, *, once: bool = False) -> list[T]:
        """A `topology.Gather`. The supervisor has the deadline."""
        self.send(Offer(msgspec.msgpack.encode(value), once))
        while (gathered := next(self._reader.messages(), None)) is None:
            self._read()
        assert isinstance(gathered, Gathered)
        return [msgspec.msgpack.decode(one, type=kind) for one in gathered.values]

    def drain(self, timeout_s: float | None) -> list[Command]:
        """All commands that have arrived, after waiting up to `timeout_s` (None: for ever) for the first."""
        if timeout_s != 0:
            ready = self._either.poll(None if timeout_s is None else math.ceil(min(timeout_s, 3600) * 1000))
            if any(fd == self._bell.fd for fd, _ in ready):
                self._bell.silence()
        commands, patient_until = list[Command](), time.monotonic() + _REST_S
        while self._arrivals.poll(1 if self._reader.in_message and time.monotonic() < patient_until else 0):
            self._read()
            for message in self._reader.messages():
                assert isinstance(message, list)
                unpack(command.sequence for command in message if isinstance(command, Submit))
                commands += message
        return commands

    def send(self, notice: Upward) -> None:
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(framed(notice))

    def _read(self) -> None:
        if not self._reader.read():
            threading.Event().wait()  # The parent has gone, which is about to end this process.
