"""A scheduler's mailbox: the channel to its controller, and what its own threads post."""

from collections import deque

from ledgerserve.protocol.messages import Command, Report
from ledgerserve.transport.channel import RankEnd
from ledgerserve.transport.event_publisher import Publisher


class ChannelMailbox:
    def __init__(self, channel: RankEnd, publisher: Publisher | None) -> None:
        self._channel, self._publisher = channel, publisher
        self._posted: deque[Command] = deque()

    def post(self, command: Command) -> None:
        """From any thread of this process."""
        self._posted.append(command)
        self._channel.wake()

    def drain(self, timeout_s: float | None) -> list[Command]:
        commands = self._channel.drain(timeout_s)
        while self._posted:
            commands.append(self._posted.popleft())
        return commands

    def send(self, report: Report) -> None:
        if report.kv_events:
            assert self._publisher is not None
            self._publisher.publish(report.kv_events)
            report.kv_events = []
        self._channel.send(report)
