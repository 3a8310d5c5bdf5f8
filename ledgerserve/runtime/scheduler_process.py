"""The parent's handle on a scheduler process."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

import msgspec

from ledgerserve.protocol.errors import ConfigError, UnavailableError
from ledgerserve.protocol.messages import Loading, Notice, Ready, Refused
from ledgerserve.runtime import scheduler_main
from ledgerserve.transport.channel import FrontEnd

MIN_LOAD_TIMEOUT_S = 300.0


class SchedulerProcess:
    """Make it on a thread that lives as long as it should: Linux ties a child to the thread that started it."""

    def __init__(self) -> None:
        self.channel = FrontEnd()
        self._loop = asyncio.get_running_loop()
        self._notices: asyncio.Queue[Notice | str] = asyncio.Queue()
        self._death: asyncio.Future[str] = self._loop.create_future()
        self.watch(self._notices.put_nowait)
        self.channel.listen(self._notices.put_nowait)
        # The child must import what we imported, not a checkout that happens to be the working directory.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-m", scheduler_main.__name__, self.channel.address]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
        self._closed = False
        threading.Thread(target=self._await_exit, name="scheduler-exit", daemon=True).start()

    def watch(self, on_death: Callable[[str], None]) -> None:
        """Calls `on_death` with the cause if the process ends, or has ended, before `close`."""
        self._death.add_done_callback(lambda death: on_death(death.result()))

    async def load(self, launch: scheduler_main.Launch, progress: Callable[[Loading], None]) -> Ready:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # Its death is reported below.
            self._process.stdin.write(msgspec.json.encode(launch) + b"\n")
            self._process.stdin.flush()
        timeout_s = max(launch.config.watchdog_timeout, MIN_LOAD_TIMEOUT_S)
        while True:
            try:
                notice = await asyncio.wait_for(self._notices.get(), timeout_s)
            except TimeoutError:
                notice = f"Loading made no progress for {timeout_s:g} s. If the disk is slow, raise --watchdog-timeout."
            match notice:
                case Ready():
                    return notice
                case Loading():
                    progress(notice)
                case Refused():
                    raise ConfigError(notice.message)
                case _:
                    raise UnavailableError(str(notice))

    def close(self) -> None:
        """It holds nothing that needs saving, and may be frozen, so it is killed."""
        self._closed = True
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self.channel.close()

    def _await_exit(self) -> None:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            how = "was killed. If memory ran out, lower --memory-budget"
        else:
            how = f"ended with status {status}. The log has the cause" if status >= 0 else f"died of signal {-status}"
        if not self._closed:
            self._loop.call_soon_threadsafe(self._death.set_result, f"The scheduler process {how}.")
