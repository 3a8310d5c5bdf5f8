"""A node's handle on one rank's process."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial

import msgspec

from ledgerserve.config.topology import Topology
from ledgerserve.runtime.launch import Launch
from ledgerserve.transport.channel import Failed, ParentEnd, Upward


class RankProcess:
    def __init__(self, rank: int, name: str) -> None:
        self._rank, self._name, self._loop = rank, name, asyncio.get_running_loop()
        self._channel = ParentEnd()
        self.send = self._channel.send
        self._death: asyncio.Future[Failed] = self._loop.create_future()
        # The child must import what we imported, not a checkout that happens to be the working directory.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-m", "ledgerserve.runtime.rank_main", self._channel.address, str(rank)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
        self._closed = False
        threading.Thread(target=self._await_exit, name="rank-exit", daemon=True).start()

    def listen(self, hear: Callable[[int, Upward], object]) -> None:
        """`hear` gets the rank and each notice, and `Failed` if the process ends, or has ended, before `close`."""
        self._channel.listen(partial(hear, self._rank))
        self._death.add_done_callback(lambda death: hear(self._rank, death.result()))

    def launch(self, launch: Launch) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # Its death is reported anyway.
            self._process.stdin.write(msgspec.json.encode(launch) + b"\n")
            self._process.stdin.flush()

    def close(self) -> None:
        """It holds nothing that needs saving, and may be frozen, so it is killed."""
        self._closed = True
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._channel.close()

    def _await_exit(self) -> None:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            how = "was killed. If memory ran out, lower --memory-budget"
        else:
            how = f"ended with status {status}. The log has the cause" if status >= 0 else f"died of signal {-status}"
        if not self._closed:
            self._loop.call_soon_threadsafe(self._death.set_result, Failed(f"{self._name} {how}."))


def start_ranks(topology: Topology, node: int, stack: contextlib.ExitStack) -> dict[int, RankProcess]:
    """They import torch at once, and then wait for their `Launch`."""
    ranks = [rank_info.rank for rank_info in topology.rank_infos if rank_info.node == node]
    return {rank: stack.enter_context(contextlib.closing(RankProcess(rank, topology.describe(rank)))) for rank in ranks}
