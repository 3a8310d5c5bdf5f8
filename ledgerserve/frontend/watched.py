"""Tells the request log and the tracer what becomes of a request. One that neither wants has a plain `Stream`."""

from collections.abc import Sequence

from msgspec.structs import replace

from ledgerserve.frontend.prepare import Prepared
from ledgerserve.frontend.stream import Stream
from ledgerserve.observability.observer import Observer, Watch
from ledgerserve.observability.records import Record
from ledgerserve.protocol.control import LogSettings
from ledgerserve.protocol.messages import Event, Finished


class WatchedStream(Stream):
    """Its watch hears what the client gets. To the scheduler a stop string is an abort, and tokens may follow it."""

    def begin(self, observer: Observer, settings: LogSettings, began_s: float, adapters: Sequence[str | None]) -> Watch:
        self._watch = Watch(observer, settings, list(map(self._record, self.prompts, adapters)), began_s)
        return self._watch

    def hear(self, index: int, event: Event, held: int = 0) -> None:
        choice = self.choices[index]
        had_stopped = choice.matched is not None
        super().hear(index, event, held)
        if isinstance(event, Finished):
            if choice.matched is not None:
                event = replace(event, reason="stop", message="")
            elif self._failure is not None:
                event = replace(event, reason="error", message=str(self._failure))
            self._watch.hear(index, event)
        elif not had_stopped:
            self._watch.hear(index, event)

    def _record(self, prompt: Prepared, adapter: str | None) -> Record:
        request, stops = prompt.request, [*prompt.stops.strings, *prompt.stops.patterns]
        # The text of a prompt with images has their secret marks, so its tokens are shown instead.
        text = request.prompt if isinstance(request.prompt, str) and not request.images else None
        return Record(prompt.rid, text, prompt.sequences()[0], adapter, request.n, self._streaming, stops)
