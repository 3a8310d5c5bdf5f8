"""A scheduler's mailbox: the channel, and a waiting room for sequences whose grammar is being compiled."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.messages import Abort, Command, Finished, Pause, Report, Submit
from ledgerserve.transport.channel import RankEnd
from ledgerserve.transport.event_publisher import Publisher

COMPILE_POLL_S = 0.002


class ChannelMailbox:
    """The scheduler sees a sequence only once its grammar is ready, so no step ever waits for a compiler."""

    def __init__(
        self, channel: RankEnd, compile_grammar: Callable[[str], Future[object]], publisher: Publisher | None
    ) -> None:
        self._channel, self._compile, self._publisher = channel, compile_grammar, publisher
        self._posted: deque[Command] = deque()
        self._compiling: dict[int, tuple[Submit, Future[object]]] = {}
        # The worker's cache of grammars is weak: these references keep one there while a sequence needs it.
        self._grammars: dict[int, object] = {}

    def post(self, command: Command) -> None:
        """From any thread of this process."""
        self._posted.append(command)
        self._channel.wake()

    def drain(self, *, block: bool) -> list[Command]:
        commands: list[Command] = []
        for command in self._channel.drain((COMPILE_POLL_S if self._compiling else None) if block else 0):
            if isinstance(command, Submit) and command.sequence.sampling.grammar is not None:
                self._compiling[command.id] = command, self._compile(command.sequence.sampling.grammar)
                continue
            # A sequence that is about to be aborted is let through, so that it ends as any other does.
            if isinstance(command, Abort) and command.id in self._compiling:
                commands.append(self._compiling.pop(command.id)[0])
            elif isinstance(command, Pause) and command.mode == "abort":
                commands += [submit for submit, _ in self._compiling.values()]
                self._compiling.clear()
            commands.append(command)
        while self._posted:
            commands.append(self._posted.popleft())
        return commands + self._compiled() if self._compiling else commands

    def send(self, report: Report) -> None:
        if self._grammars:
            for event in report.events:
                if isinstance(event, Finished):
                    self._grammars.pop(event.id, None)
        if report.kv_events:
            assert self._publisher is not None
            self._publisher.publish(report.kv_events)
            report.kv_events = []
        self._channel.send(report)

    def _compiled(self) -> list[Command]:
        commands: list[Command] = []
        for submit, grammar in [entry for entry in self._compiling.values() if entry[1].done()]:
            del self._compiling[submit.id]
            commands.append(submit)
            try:
                self._grammars[submit.id] = grammar.result()
            except RequestError as error:
                commands.append(Abort(submit.id, error=str(error)))
        return commands
