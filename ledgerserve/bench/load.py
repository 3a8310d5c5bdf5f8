"""Sends conversations at their arrival times and records when each piece of each reply came.

The client may share its cores with the server, so whatever can be done before or after the timed run is.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter

import aiohttp

from ledgerserve.bench.datasets import BenchConversation
from ledgerserve.bench.dialects import Chunk, Prompt, ReplyError, RequestFormat, error_message


@dataclass(slots=True)
class TimedReply:
    """Times are perf_counter readings. The counts are the server's, and None where it gave none."""

    prompt: Prompt
    sent_s: float
    ended_s: float = 0.0
    token_times_s: list[float] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None
    has_images: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True)
class TimedRun:
    started_s: float
    duration_s: float
    replies: list[TimedReply]


def open_session(headers: dict[str, str], timeout_s: float) -> aiohttp.ClientSession:
    # A kept connection that the server closes just as it is reused would count as the server's failure.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_connect=timeout_s, sock_read=timeout_s)
    return aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers)


class LoadGenerator:
    def __init__(self, session: aiohttp.ClientSession, base_url: str, request_format: RequestFormat) -> None:
        self._session, self._url, self._format = session, base_url + request_format.route, request_format

    async def run(
        self,
        conversations: Sequence[BenchConversation],
        max_concurrency: int | None = None,
        on_reply: Callable[[TimedReply], None] = lambda reply: None,
    ) -> TimedRun:
        """Replies come back in the order of the conversations, each one's turns together."""
        prompts = [self._format.prompt(one) for one in conversations]
        bodies = [self._format.body(p, one) for p, one in zip(prompts, conversations, strict=True)]
        slots = asyncio.Semaphore(max_concurrency or len(conversations))

        async def converse(index: int) -> list[TimedReply]:
            async with slots:
                replies = [await self._send(prompts[index], bodies[index])]
                replies[0].has_images = bool(conversations[index].images)
                on_reply(replies[0])
                for _ in conversations[index].follow_ups:
                    replies.append(await self._follow_up(conversations[index], replies))
                    on_reply(replies[-1])
                return replies

        tasks = []
        started_s = perf_counter()
        async with asyncio.TaskGroup() as group:
            for index, conversation in enumerate(conversations):
                # Against the start, not the send before: delays must not add up to a lower rate.
                if (wait_s := started_s + conversation.arrival_s - perf_counter()) > 0:
                    await asyncio.sleep(wait_s)
                tasks.append(group.create_task(converse(index)))
        return TimedRun(started_s, perf_counter() - started_s, [reply for task in tasks for reply in task.result()])

    async def _follow_up(self, conversation: BenchConversation, replies: list[TimedReply]) -> TimedReply:
        """Asks the question that comes after these replies."""
        turns = zip(replies, conversation.follow_ups, strict=False)
        later = [text for reply, question in turns for text in (reply.text, question)]
        if replies[-1].error:
            now = perf_counter()
            return TimedReply(later[-1], now, now, error="not sent, because an earlier turn failed")
        prompt = self._format.prompt(conversation, later)
        return await self._send(prompt, self._format.body(prompt, conversation))

    async def _send(self, prompt: Prompt, body: bytes) -> TimedReply:
        reply = TimedReply(prompt, perf_counter())
        try:
            # The session's own timeout starts only once the request is written, which a stalled server can prevent.
            async with asyncio.timeout(self._session.timeout.sock_read):
                http = await self._session.post(self._url, data=body, headers={"Content-Type": "application/json"})
            async with http:
                if http.status != 200:
                    raise ReplyError(f"HTTP {http.status}: {error_message(await http.read())}")
                if self._format.stream and http.content_type != "application/json":
                    await self._read_stream(http.content, reply)
                else:
                    self._record(reply, self._format.parse(await http.read()), perf_counter())
        except ReplyError as error:
            reply.error = str(error)
        except TimeoutError:
            reply.error = f"the server sent nothing for {self._session.timeout.sock_read:g} s (--request-timeout)"
        except aiohttp.ClientPayloadError:
            reply.error = "the connection broke in the middle of the reply"
        except (aiohttp.ClientError, OSError) as error:
            reply.error = f"the connection failed: {error}"
        except ValueError as error:
            reply.error = f"the reply cannot be read: {error}"
        reply.ended_s = perf_counter()
        return reply

    async def _read_stream(self, content: aiohttp.StreamReader, reply: TimedReply) -> None:
        finished, chunks = False, 0
        rest = b""
        while True:
            data = await content.readany()
            now = perf_counter()
            *lines, rest = (rest + (data or b"\n")).split(b"\n")
            for line in lines:
                if line.startswith(b"error:"):
                    raise ReplyError(error_message(line[6:]))
                if not line.startswith(b"data:") or not (payload := line[5:].strip()):
                    continue
                if payload == b"[DONE]":
                    finished |= chunks > 0
                    continue
                chunk = self._format.parse(payload)
                self._record(reply, chunk, now)
                finished, chunks = finished or chunk.finished, chunks + 1
            if not data:
                break
        if not finished:
            raise ReplyError("the stream ended before the reply did")

    def _record(self, reply: TimedReply, chunk: Chunk, now: float) -> None:
        times = reply.token_times_s
        if self._format.route == "/generate":
            if self._format.cumulative_text:
                reply.pieces.clear()
            if (new_tokens := (chunk.output_tokens or 0) - len(times)) > 0:
                # Tokens that came together share the gap before them.
                gap_s = (now - times[-1]) / new_tokens if times else 0.0
                times += [now - gap_s * later for later in reversed(range(new_tokens))]
        elif chunk.text:
            times.append(now)
        reply.pieces.append(chunk.text)
        if chunk.output_tokens is not None:
            reply.prompt_tokens, reply.output_tokens = chunk.prompt_tokens, chunk.output_tokens
            reply.cached_tokens = chunk.cached_tokens
