"""The main process's handle on one tokenizer worker."""

import asyncio
import contextlib
import socket
import subprocess

from ledgerserve.runtime.children import how_it_ended, start_child
from ledgerserve.runtime.tokenizer_workers import messages
from ledgerserve.runtime.tokenizer_workers.relay import Relay, StatusPublisher
from ledgerserve.transport.http.acceptor import Taker
from ledgerserve.transport.link import Link, socket_pair

MAX_BACKLOG_BYTES = 128 * 2**20
SLOW_AFTER_S = 1.0


class WorkerProcess:
    def __init__(self, publisher: StatusPublisher, quota_file: int, number: int) -> None:
        self._settled = asyncio.Event()  # It serves, or has ended.
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # With what became of it.
        self.open_replies = 0
        self._name, self._silent_s = f"Tokenizer worker {number}", 0.0
        (link_end, its_link_end), (channel, its_channel) = socket_pair(), socket.socketpair()
        self._link = Link[messages.ToMain, messages.ToWorker](link_end, messages.ToMain)
        self._relay, self.taker = Relay(publisher, self._send), Taker(channel)
        with its_link_end, its_channel:
            files = its_link_end.fileno(), its_channel.fileno(), quota_file
            self._process = start_child("ledgerserve.runtime.tokenizer_workers.main", *files, number, pass_fds=files)

    @property
    def is_serving(self) -> bool:
        return self._settled.is_set() and not self.ended.done()

    async def start(self, start: messages.Start, timeout_s: float) -> None:
        """Returns when it serves, or has ended."""
        self._link.listen(self._hear, on_end=self.end)
        self._relay.open()
        self._link.send(start)
        try:
            await asyncio.wait_for(self._settled.wait(), timeout_s)
        except TimeoutError:
            self.end(f"did not start within --load-timeout ({timeout_s:g} s)")

    def tick(self, tick_s: float, timeout_s: float) -> None:
        """It counts ticks, not the clock, so a main process that was itself suspended blames no one."""
        self._silent_s = self._silent_s + tick_s if self._relay.unheard else 0.0
        self.taker.is_slow = self._silent_s >= SLOW_AFTER_S
        if self._silent_s >= timeout_s:
            self.end(f"is frozen: it has not answered within --watchdog-timeout ({timeout_s:g} s)")
        elif not self._relay.unheard:
            self._relay.send_statuses()

    def count_replies(self) -> None:
        self.open_replies = 1  # Until it has said.
        self._send(messages.CountReplies())

    async def stop(self, timeout_s: float) -> None:
        """It tells its clients first."""
        self._relay.flush()
        self._send(messages.Stop())
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, timeout_s)

    def end(self, how: str | None = None) -> None:
        """Kills it, unless it has ended by itself."""
        if not self.ended.done():
            self._process.kill()
            status = self._process.wait()
            self.ended.set_result(f"{self._name} {how or how_it_ended(status)}.")
            self._settled.set()
            self._link.close()

    def close(self) -> None:
        self.end()
        self._relay.close()
        self.taker.channel.close()

    def _send(self, message: messages.ToWorker) -> None:
        if self._link.unsent_bytes > MAX_BACKLOG_BYTES:
            self.end(f"has fallen more than {MAX_BACKLOG_BYTES // 2**20} MiB of output behind")
        else:
            self._link.send(message)

    def _hear(self, message: messages.ToMain) -> None:
        if isinstance(message, messages.Serving):
            self._settled.set()
        elif isinstance(message, messages.OpenReplies):
            self.open_replies = message.count
        else:
            self._relay.hear(message)
