"""A node's handle on one rank's process."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial

import msgspec

from ledgerserve.config.topology import Topology
from ledgerserve.runtime.launch import Launch
from ledgerserve.transport.channel import Downward, Failed, Kill, ParentEnd, Ping, Upward


class RankProcess:
    def __init__(self, rank: int, name: str) -> None:
        self._rank, self._name, self._loop = rank, name, asyncio.get_running_loop()
        self._channel = ParentEnd()
        self._death: asyncio.Future[Failed] = self._loop.create_future()
        # The child must import what we imported, not a checkout that happens to be the working directory.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        channel_fd = self._channel.other_end.fileno()
        command = [sys.executable, "-P", "-m", "ledgerserve.runtime.rank_main", str(channel_fd), str(rank)]
        self._stdin, its_end = socket.socketpair()
        self._stdin.settimeout(60)  # The event loop makes it non-blocking, and a launch may not fit its buffer.
        with its_end, self._channel.other_end:
            self._process = subprocess.Popen(command, stdin=its_end.fileno(), pass_fds=[channel_fd], env=environment)
        self._closed = False
        threading.Thread(target=self._await_exit, name="rank-exit", daemon=True).start()

    def listen(self, hear: Callable[[int, Upward], object]) -> None:
        """`hear` gets the rank and each notice, and `Failed` if the process ends, or has ended, before `close`."""
        self._channel.listen(partial(hear, self._rank))
        self._loop.add_reader(self._stdin.fileno(), self._hear_ping, hear)
        self._death.add_done_callback(lambda death: hear(self._rank, death.result()))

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

    def _hear_ping(self, hear: Callable[[int, Upward], object]) -> None:
        with contextlib.suppress(OSError):
            if self._stdin.recv(1):
                hear(self._rank, Ping())
                return
        self._loop.remove_reader(self._stdin.fileno())

    def _await_exit(self) -> None:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            how = "was killed. If memory ran out, lower --memory-budget"
        else:
            how = f"ended with status {status}. The log has the cause" if status >= 0 else f"died of signal {-status}"
        if not self._closed:
            death = Failed(f"{self._name} {how}.", killed=status == -signal.SIGKILL)
            self._loop.call_soon_threadsafe(self._death.set_result, death)


def start_ranks(topology: Topology, node: int, stack: contextlib.ExitStack) -> dict[int, RankProcess]:
    """They import torch at once, and then wait for their `Launch`."""
    ranks = [rank_info.rank for rank_info in topology.rank_infos if rank_info.node == node]
    return {rank: stack.enter_context(contextlib.closing(RankProcess(rank, topology.describe(rank)))) for rank in ranks}
