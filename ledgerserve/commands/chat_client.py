"""Streams an answer from a server's chat route to the terminal."""

import contextlib
import json
import re
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from ledgerserve.protocol.errors import LedgerserveError, UnavailableError

# A model can write anything, and a terminal would obey its escape codes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=10, sock_read=600)


@dataclass
class Answer:
    """Keeps what came, even if the rest was interrupted."""

    pieces: list[str] = field(default_factory=list)
    speed: str = ""  # Once it is whole.


@dataclass(frozen=True)
class ChatClient:
    url: str
    key: str | None
    fields: dict[str, Any]

    async def ask(self, messages: list[dict[str, str]], answer: Answer) -> None:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        body = self.fields | {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        sent_s, first_s = time.monotonic(), 0.0
        try:
            async with (
                aiohttp.ClientSession(headers=headers, timeout=_TIMEOUT) as session,
                session.post(f"{self.url}/v1/chat/completions", json=body) as reply,
            ):
                if reply.status != 200:
                    raise _refusal(await reply.text())
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        first_s = first_s or time.monotonic()
                        if usage := _show(line[6:].decode(), answer):
                            answer.speed = _speed(usage["completion_tokens"], sent_s, first_s)
        except (aiohttp.ClientError, TimeoutError) as error:
            remedy = "Check --url, start a server with `ledgerserve serve MODEL`, or name a MODEL here."
            raise UnavailableError(f"No answer from {self.url}: {error}. {remedy}") from error


def _show(data: str, answer: Answer) -> dict[str, int] | None:
    """Gives the chunk's usage."""
    chunk = json.loads(data)
    if "error" in chunk:
        raise _refusal(data)
    delta = chunk["choices"][0]["delta"] if chunk["choices"] else {}
    answer.pieces.append(delta.get("content") or "")
    if reasoning := delta.get("reasoning_content"):
        print(_CONTROL.sub("", reasoning), end="", file=sys.stderr, flush=True)
    print(_CONTROL.sub("", answer.pieces[-1]), end="", flush=True)
    usage: dict[str, int] | None = chunk.get("usage")
    return usage


def _speed(tokens: int, sent_s: float, first_s: float) -> str:
    """The first token's time is mostly the prompt's, so the rate leaves it out."""
    rate = f"{tokens} tokens, {(tokens - 1) / (time.monotonic() - first_s):.1f} tokens/s" if tokens > 1 else "1 token"
    return f"[{rate}, the first after {first_s - sent_s:.2f} s]"


def _refusal(text: str) -> LedgerserveError:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        text = str(json.loads(text)["error"]["message"])
    return LedgerserveError(_CONTROL.sub("", text[:1000]))
