"""Keeps a sequence blocked while its grammar compiles, so that no step ever waits for a compiler."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ledgerserve.model_executor.sampling.grammars import Grammars
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.messages import Abort, Command, Finished, Submit, Unblock

logger = logging.getLogger(__name__)


class GrammarUnblocker:
    def __init__(self, grammars: Grammars, post: Callable[[Command], None]) -> None:
        self._grammars, self._post = grammars, post
        # The cache of grammars is weak: these references keep one there while a sequence needs it.
        self._in_use: dict[int, Future[object]] = {}

    def begin(self, submit: Submit) -> bool:
        if (grammar := submit.sequence.sampling.grammar) is None:
            return False
        compiled = self._in_use[submit.id] = self._grammars.compile(grammar)
        if compiled.done() and compiled.exception() is None:
            return False
        compiled.add_done_callback(partial(self._answer, submit.id))
        return True

    def end(self, event: Finished) -> None:
        self._in_use.pop(event.id, None)

    def _answer(self, id: int, compiled: Future[object]) -> None:
        if (error := compiled.exception()) is None:
            self._post(Unblock(id, "grammar"))
        elif isinstance(error, RequestError):
            self._post(Abort(id, str(error), error.status))
        else:
            logger.error("A grammar failed to compile.", exc_info=error)
            self._post(Abort(id, f"The grammar failed with {type(error).__name__}. The server's log has the cause."))
