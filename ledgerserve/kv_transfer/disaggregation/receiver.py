"""A decode rank's side of KV transfers. All of it runs on the copies' event loop."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ledgerserve.config.hosts import AllowedHosts
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.disaggregation.bootstrap import look_up
from ledgerserve.kv_transfer.disaggregation.link import Ask, End, Link, Pages, State, connect
from ledgerserve.kv_transfer.disaggregation.nixl_backend import open_backend
from ledgerserve.kv_transfer.records import (
    BootstrapError,
    CopyError,
    Identity,
    KvLayout,
    Pool,
    Records,
    Span,
    deadline,
    difference,
    prefix_keys,
    resplit,
)
from ledgerserve.protocol.copies import Copy, CopyDone


class Team(NamedTuple):
    """The decode ranks under one scheduler."""

    layouts: tuple[KvLayout, ...]
    rank: int
    first_ticket: int  # Drawn at start. Each copy adds its id.


class _Part(NamedTuple):
    """What one decode rank takes from one prefill rank."""

    page_spans: list[Span]
    state_spans: list[Span]


class _Source(NamedTuple):
    link: Link
    card: bytes
    part: _Part


class Receiver:
    """`on_other_bits` is called before a copy ends that took KV from a prefill server with other numerics."""

    def __init__(
        self, config: Config, pages: Pool, states: Pool, team: Team, on_other_bits: Callable[[], None]
    ) -> None:
        self.identity: Identity = {}
        self.numerics, self._on_other_bits = "", on_other_bits
        self._config, self._pages, self._states, self._team = config, pages, states, team
        self._backend = open_backend(config)
        self._allowed = AllowedHosts(config.disaggregation_allowed_hosts)
        self._too_slow = (
            f"The prefill server did not hand over the prompt within --disaggregation-timeout "
            f"({config.disaggregation_timeout:g} s). Check that it got the request, with the same `bootstrap_room`."
        )

    async def receive(self, copy: Copy) -> CopyDone:
        done = CopyDone(id=copy.id, kind=copy.kind)
        try:
            with ExitStack() as links:
                async with deadline(self._config.disaggregation_timeout, self._too_slow):
                    await self._take(copy, await self._ask(copy, links), done)
        except CopyError as error:
            raise error if done.seconds else BootstrapError(str(error)) from error.__cause__
        return done

    async def _ask(self, copy: Copy, links: ExitStack) -> list[_Source]:
        assert copy.kv_transfer is not None
        secret, team = self._config.cluster_secret, self._team
        ranks = await look_up(copy.kv_transfer, self._allowed, secret)
        for rank in ranks:
            if wrong := difference(rank.identity, self.identity, "prefill", "decode"):
                raise CopyError(f"The two sides cannot exchange KV: {wrong}. Start both with the same.")
        prefix, sources = prefix_keys(b"", copy.salt, copy.tokens, self._config.page_size)[-1], []
        for rank, parts in zip(ranks, _plan(tuple(rank.layout for rank in ranks), team.layouts), strict=True):
            if (part := parts.get(team.rank)) is not None:
                link = await connect(rank.rank_ip, rank.rank_port, secret)
                links.callback(link.close)
                ask = Ask(
                    room=copy.kv_transfer.room,
                    ticket=team.first_ticket + copy.id,
                    generation=rank.generation,
                    first_page=copy.first_page,
                    end_page=copy.first_page + len(copy.pages),
                    prefix=prefix,
                    receiver=team.rank,
                    receivers=len(parts),
                    pages_at_once=self._pages.at_once,
                    page_spans=part.page_spans,
                    state_spans=part.state_spans,
                )
                await link.say(ask)
                sources.append(_Source(link, rank.card, part))
        return sources

    async def _take(self, copy: Copy, sources: list[_Source], done: CopyDone) -> None:
        """The prefill ranks are given the same sends, so they all cut the pages alike."""
        while done.pages < len(copy.pages):
            counts = {(await source.link.hear(Pages)).count for source in sources}
            if (count := counts.pop()) > len(copy.pages) - done.pages or counts:
                raise sources[0].link.broken()
            parts = [source.part.page_spans for source in sources]
            await self._fill(self._pages, copy.pages[done.pages : done.pages + count], sources, parts, done)
            done.pages += count
        for slot in copy.states.values():
            for source in sources:
                await source.link.hear(State)
            await self._fill(self._states, [slot], sources, [source.part.state_spans for source in sources], done)
        ends = [await source.link.hear(End) for source in sources]
        if copy.pages and any(end.numerics != self.numerics for end in ends):
            self._on_other_bits()
        done.drafted, done.cached_tokens = ends[0].drafted, min(ends[0].cached_tokens, len(copy.tokens))

    async def _fill(
        self, pool: Pool, ids: list[int], sources: list[_Source], parts: list[list[Span]], done: CopyDone
    ) -> None:
        began_s, records = time.perf_counter(), pool.buffer(len(ids))
        try:
            for source, spans in zip(sources, parts, strict=True):
                await self._read_spans(source, spans, records)
            await pool.write(ids, records)
        finally:
            done.seconds += time.perf_counter() - began_s  # Without the waits for prefill to compute.
        done.moved_bytes += records.size

    async def _read_spans(self, source: _Source, spans: list[Span], records: Records) -> None:
        if [span.size for span in spans] == [records.shape[1]]:
            await self._backend.receive(source.link, source.card, records)
            return
        packed, offset = np.empty((len(records), sum(span.size for span in spans)), np.uint8), 0
        await self._backend.receive(source.link, source.card, packed)
        for span in spans:
            records[:, span.target : span.target + span.size] = packed[:, offset : (offset := offset + span.size)]


@lru_cache(maxsize=16)
def _plan(senders: Sequence[KvLayout], receivers: Sequence[KvLayout]) -> list[dict[int, _Part]]:
    """For each prefill rank, the decode ranks that ask it. The first asks all, as each must learn who else does."""
    plan: list[dict[int, _Part]] = [{} for _ in senders]
    for receiver, layout in enumerate(receivers):
        pages = resplit([sender.page for sender in senders], layout.page)
        states = resplit([sender.state for sender in senders], layout.state)
        for parts, page_spans, state_spans in zip(plan, pages, states, strict=True):
            if page_spans or state_spans or receiver == 0:
                parts[receiver] = _Part(page_spans, state_spans)
    return plan
