"""The ZMQ channel between the front end and a scheduler: typed msgpack over two Unix sockets."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from ledgerserve.protocol.messages import Command, Notice

# A scheduler that outruns the front end must not keep the event loop from its other tasks.
NOTICES_PER_TURN = 32


class _End:
    def __init__(self) -> None:
        self._context = zmq.Context()
        self._out = self._context.socket(zmq.PUSH)
        self._in = self._context.socket(zmq.PULL)
        self._encoder = msgspec.msgpack.Encoder()


class FrontEnd(_End):
    """Binds in `folder`, which only this user may enter. Lives on one event loop."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._decoder = msgspec.msgpack.Decoder(Notice)
        self._loop = asyncio.get_running_loop()
        # Never block the event loop. The request queue's own bound limits what can pile up here.
        self._out.setsockopt(zmq.SNDHWM, 0)
        self._out.bind(f"ipc://{folder}/commands")
        self._in.bind(f"ipc://{folder}/notices")
        self._fd = self._in.fileno()

    def send(self, commands: list[Command]) -> bool:
        """False if the scheduler has gone."""
        try:
            self._out.send(self._encoder.encode(commands), zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def listen(self, receive: Callable[[Notice], None]) -> None:
        """Calls `receive` on the event loop with each notice, in place of any earlier listener."""
        self._receive = receive
        self._loop.add_reader(self._fd, self._drain)
        self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        # The descriptor signals edges only, so it stays silent until the socket has been read dry.
        for _ in range(NOTICES_PER_TURN):
            if self._in.closed or not int(self._in.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
                return
            self._receive(self._decoder.decode(self._in.recv()))
        self._loop.call_soon(self._drain)

    def close(self) -> None:
        self._loop.remove_reader(self._fd)
        self._context.destroy(linger=0)


class SchedulerEnd(_End):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._decoder = msgspec.msgpack.Decoder(list[Command])
        self._in.connect(f"ipc://{folder}/commands")
        self._out.connect(f"ipc://{folder}/notices")

    def drain(self, timeout_s: float | None) -> list[Command]:
        """All commands that have arrived, after waiting up to `timeout_s` (None: for ever) for the first."""
        commands: list[Command] = []
        if timeout_s != 0:
            self._in.poll(None if timeout_s is None else round(timeout_s * 1000))
        while int(self._in.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
            commands += self._decoder.decode(self._in.recv())
        return commands

    def send(self, notice: Notice) -> None:
        self._out.send(self._encoder.encode(notice))
