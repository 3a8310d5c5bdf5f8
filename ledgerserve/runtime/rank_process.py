"""A node's handles on the processes of its ranks."""

import asyncio
import contextlib
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial

import msgspec

from ledgerserve.config.topology import Topology
from ledgerserve.runtime.children import how_it_ended, start_child
from ledgerserve.runtime.launch import Launch
from ledgerserve.transport.channel import Downward, Failed, Kill, ParentEnd, Ping, Restart, Upward


class RankProcess:
    def __init__(self, rank: int, name: str) -> None:
        self._name, self._loop = name, asyncio.get_running_loop()
        self._channel = ParentEnd()
        self._death: asyncio.Future[Failed] = self._loop.create_future()
        channel_fd = self._channel.other_end.fileno()
        self._stdin, its_end = socket.socketpair()
        self._stdin.settimeout(60)  # The event loop makes it non-blocking, and a launch may not fit its buffer.
        with its_end, self._channel.other_end:
            self._process = start_child(
                "ledgerserve.runtime.rank_main", channel_fd, rank, stdin=its_end.fileno(), pass_fds=[channel_fd]
            )
        self._closed = False
        threading.Thread(target=self._await_exit, name="rank-exit", daemon=True).start()

    def listen(self, hear: Callable[[Upward], object]) -> None:
        """`hear` gets each notice, and `Failed` if the process ends, or has ended, before `close`."""
        self._channel.listen(hear)
        self._loop.add_reader(self._stdin.fileno(), self._hear_ping, hear)
        self._death.add_done_callback(lambda death: hear(death.result()))

    async def ended(self) -> None:
        await asyncio.shield(self._death)

    def launch(self, launch: Launch) -> None:
        self._write_line(msgspec.json.encode(launch))

    def send(self, message: Downward) -> bool:
        """False if it has gone. A ping goes around the channel, which is read only between steps."""
        if isinstance(message, Kill):
            self._process.kill()
            return True
        return self._write_line(b"") if isinstance(message, Ping) else self._channel.send(message)

    def close(self) -> None:
        """It holds nothing that needs saving, and may be frozen, so it is killed."""
        self._closed = True
        self._process.kill()
        self._process.wait()
        self._loop.remove_reader(self._stdin.fileno())
        self._stdin.close()
        self._channel.close()

    def _write_line(self, line: bytes) -> bool:
        with contextlib.suppress(OSError):  # Its death is reported anyway.
            self._stdin.sendall(line + b"\n")
            return True
        return False

    def _hear_ping(self, hear: Callable[[Upward], object]) -> None:
        with contextlib.suppress(OSError):
            if self._stdin.recv(1):
                hear(Ping())
                return
        self._loop.remove_reader(self._stdin.fileno())

    def _await_exit(self) -> None:
        status = self._process.wait()
        if not self._closed:
            death = Failed(f"{self._name} {how_it_ended(status)}.", killed=status == -signal.SIGKILL)
            self._loop.call_soon_threadsafe(self._death.set_result, death)


class NodeRanks:
    """They import torch at once, and then wait for their `Launch`."""

    def __init__(self, topology: Topology, node: int) -> None:
        self._topology = topology
        self._processes: dict[int, RankProcess] = {}
        self._restarts: dict[int, asyncio.Task[None]] = {}
        try:
            for rank in (rank_info.rank for rank_info in topology.rank_infos if rank_info.node == node):
                self._processes[rank] = RankProcess(rank, topology.describe(rank))
        except BaseException:
            self.close()
            raise

    def listen(self, hear: Callable[[int, int, Upward], object]) -> None:
        """`hear` gets a rank, its epoch and its notice."""
        self._hear = hear
        for rank, process in self._processes.items():
            process.listen(partial(hear, rank, 0))

    def launch(self, launch: Launch) -> None:
        self._launch = launch
        for process in self._processes.values():
            process.launch(launch)

    def send(self, rank: int, message: Downward) -> bool:
        if isinstance(message, Kill | Restart) and (restart := self._restarts.pop(rank, None)):
            restart.cancel()
        if not isinstance(message, Restart):
            return self._processes[rank].send(message)
        self._restarts[rank] = asyncio.create_task(self._restart(rank, message.epoch))
        return True

    def close(self) -> None:
        for restart in self._restarts.values():
            restart.cancel()
        for process in self._processes.values():
            process.close()

    async def _restart(self, rank: int, epoch: int) -> None:
        old, name = self._processes[rank], self._topology.describe(rank)
        await old.ended()  # Until then it has its memory and its ports.
        try:
            self._processes[rank] = new = RankProcess(rank, name)
        except OSError as error:
            self._hear(rank, epoch, Failed(f"{name} cannot be started: {error.strerror}."))
            return
        old.close()
        new.listen(partial(self._hear, rank, epoch))
        new.launch(self._launch)
