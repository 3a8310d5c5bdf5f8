"""Logprobs as OpenAI writes them, and which tokens belong to a reply's text."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import msgspec

from ledgerserve.frontend.generation import Delta, Score
from ledgerserve.frontend.stream import Utf8Decoder
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.server.rows import Rows
from ledgerserve.server.wire import Json


def token_names(tokenizer: Tokenizer, *, as_ids: bool | None) -> Callable[[int], str]:
    return "token_id:{}".format if as_ids else tokenizer.token_text


def logprob_rows(scores: Sequence[Score], tokenizer: Tokenizer, name: Callable[[int], str]) -> Rows:
    def entry(score: Score) -> Json:
        spell = tokenizer.token_bytes
        top = [{"token": name(other), "logprob": logprob, "bytes": list(spell(other))} for other, logprob in score.top]
        return {"token": name(score.token_id), "logprob": score.logprob, "bytes": list(score.raw), "top_logprobs": top}

    return Rows(entry, scores)


class TextScores:
    """Gives a parser one token at a time, so that text is told from reasoning and calls alike whole and streamed."""

    def __init__(self) -> None:
        self._utf8, self._text = Utf8Decoder(errors="replace"), ""
        self._waiting: deque[tuple[Score, str]] = deque()  # For their text, which may be withheld as a possible stop.
        self._unclaimed: list[tuple[Score, str]] = []

    def split(self, delta: Delta) -> Iterator[Delta]:
        self._waiting += [(score, self._utf8.decode(score.raw)) for score in delta.scores]
        text, at = self._text + delta.text, 0
        while self._waiting and (text.startswith(self._waiting[0][1], at) or (delta.finish and at < len(text))):
            score, own = self._waiting.popleft()
            own = text[at : (at := at + len(own))]  # A stop may have cut it.
            self._unclaimed.append((score, own))
            yield msgspec.structs.replace(delta, text=own, token_ids=[score.token_id], finish=None)
        self._text = text[at:]
        if delta.finish:
            yield msgspec.structs.replace(delta, text=self._text, token_ids=[one.token_id for one, _ in self._waiting])

    def claim(self, piece: str) -> list[Score]:
        """The tokens of what the parser has just given. Those before them were markers or layout."""
        tokens, self._unclaimed = self._unclaimed, []
        first, text = len(tokens), ""
        # A token without text may begin the next one's character.
        while first and (piece not in text or (tokens[first - 1][0].raw and not tokens[first - 1][1])):
            first -= 1
            text = tokens[first][1] + text
        return [score for score, _ in tokens[first:]]
