"""The ZMQ channel between a rank and the process that started it: typed msgpack over a Unix socket."""

import asyncio
import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec
import zmq

from ledgerserve.protocol.messages import Command, Notice, Submit
from ledgerserve.protocol.packing import pack, unpack

T = TypeVar("T")

# A scheduler that outruns the front end must not keep the event loop from its other tasks.
NOTICES_PER_TURN = 32
_TOKENS_PER_MESSAGE = 2**19  # Each side makes passing copies of a message.
_POLLIN = int(zmq.POLLIN)  # Arithmetic on the enum costs microseconds.


class Offer(msgspec.Struct, tag=True):
    """A rank's part in a start-up exchange."""

    value: bytes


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


Upward = Notice | Offer | Failed | Ping
Downward = list[Command] | Gathered | Ping | Kill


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


class ParentEnd:
    """Lives on one event loop. Binds in a folder that only this user may enter."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(Upward)
        self._folder: str | None = _private_folder()
        self.address = f"ipc://{self._folder}/channel"
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PAIR)
        # Never block the event loop. The request queue's own bound limits what can pile up here.
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.bind(self.address)

    def send(self, message: Downward) -> bool:
        """False if the rank has gone."""
        if self._socket.closed:
            return False
        try:
            self._socket.send(self._encoder.encode(message), zmq.NOBLOCK)
        except zmq.Again:
            return False
        finally:
            self._loop.call_soon(self._drain)  # Sending may have consumed the edge of a notice.
        return True

    def listen(self, receive: Callable[[Upward], object]) -> None:
        """Calls `receive` on the event loop with each notice."""
        self._receive = receive
        self._loop.add_reader(self._socket.fileno(), self._drain)
        self._loop.call_soon(self._drain)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._context.destroy(linger=0)
        self._remove_folder()

    def _drain(self) -> None:
        # The descriptor signals edges only, so it stays silent until the socket has been read dry.
        for _ in range(NOTICES_PER_TURN):
            if self._socket.closed or not _readable(self._socket):
                return
            self._remove_folder()  # Connected. From here on, not even a kill leaves a file behind.
            self._receive(self._decoder.decode(self._socket.recv()))
        self._loop.call_soon(self._drain)

    def _remove_folder(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None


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

    def __init__(self, address: str) -> None:
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(list[Command])
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        self._socket.connect(address)
        self._bell, self._poller = Bell(), zmq.Poller()
        self.wake = self._bell.ring
        for source in self._socket, self._bell.fd:
            self._poller.register(source, zmq.POLLIN)

    def gather(self, value: T, kind: type[T], /) -> list[T]:
        """A `topology.Gather`. The supervisor has the deadline."""
        self.send(Offer(self._encoder.encode(value)))
        gathered = msgspec.msgpack.decode(self._socket.recv(), type=Gathered)
        return [msgspec.msgpack.decode(one, type=kind) for one in gathered.values]

    def drain(self, timeout_s: float | None) -> list[Command]:
        """All commands that have arrived, after waiting up to `timeout_s` (None: for ever) for the first."""
        commands: list[Command] = []
        if timeout_s != 0:
            self._poller.poll(None if timeout_s is None else math.ceil(min(timeout_s, 3600) * 1000))
            self._bell.silence()
        while _readable(self._socket):
            message = self._decoder.decode(self._socket.recv())
            unpack(command.sequence for command in message if isinstance(command, Submit))
            commands += message
        return commands

    def send(self, notice: Upward) -> None:
        self._socket.send(self._encoder.encode(notice))


def _readable(socket: "zmq.Socket[bytes]") -> bool:
    return bool(int(socket.getsockopt(zmq.EVENTS)) & _POLLIN)


def _private_folder() -> str:
    # A socket's path is limited to about 100 bytes, which a deep TMPDIR would use up.
    return tempfile.mkdtemp(prefix="ledgerserve-", dir=None if len(tempfile.gettempdir()) < 64 else "/tmp")
