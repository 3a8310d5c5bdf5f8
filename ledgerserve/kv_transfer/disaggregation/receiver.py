"""A decode rank's side of KV transfers. All of it runs on the copies' event loop."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import NamedTuple

from ledgerserve.config.hosts import AllowedHosts
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.disaggregation.backend import Source, TransferBackend
from ledgerserve.kv_transfer.disaggregation.bootstrap import look_up
from ledgerserve.kv_transfer.disaggregation.link import Ask, End, Link, Pages, connect
from ledgerserve.kv_transfer.records import (
    BootstrapError,
    CopyError,
    Identity,
    KvLayout,
    Pool,
    Span,
    deadline,
    difference,
    prefix_keys,
    resplit,
    width_of,
)
from ledgerserve.protocol.copies import Copy, CopyDone
from ledgerserve.protocol.groups import GROUPS


class Team(NamedTuple):
    """The decode ranks under one scheduler."""

    layouts: tuple[KvLayout, ...]
    rank: int
    first_ticket: int  # Drawn at start. Each copy adds its id.


_Part = list[list[Span]]  # By group: what one decode rank takes from one prefill rank.


class _Source(NamedTuple):
    link: Link
    card: bytes
    layout: KvLayout
    part: _Part


class Receiver:
    """`on_other_bits` is called before a copy ends that took KV from a prefill server with other numerics."""

    def __init__(
        self,
        config: Config,
        pools: Sequence[Pool],
        backend: TransferBackend,
        team: Team,
        on_other_bits: Callable[[], None],
    ) -> None:
        self.identity: Identity = {}
        self.numerics, self._on_other_bits = "", on_other_bits
        self._config, self._pools, self._team = config, pools, team
        self._backend = backend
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
        prefix, sources = prefix_keys(b"", copy.inputs, self._config.page_size)[-1], []
        layouts = [*(rank.layout for rank in ranks), *team.layouts]  # Prefill cuts the pages as the first of us asks.
        at_once = [
            self._backend.at_once(pool, [width_of(layout.of(group)) for layout in layouts])
            for group, pool in enumerate(self._pools)
        ]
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
                    at_once=at_once,
                    spans=part,
                )
                await link.say(ask)
                sources.append(_Source(link, rank.card, rank.layout, part))
        return sources

    async def _take(self, copy: Copy, sources: list[_Source], done: CopyDone) -> None:
        """The prefill ranks are given the same sends, so they all cut the pages alike."""
        for group, left in copy.ids().items():
            while left:
                counts = {(await source.link.hear(Pages)).count for source in sources}
                if (count := counts.pop()) > len(left) or counts:
                    raise sources[0].link.broken()
                await self._fill(group, left[:count], sources, done)
                left = left[count:]
        done.pages = len(copy.pages)
        ends = [await source.link.hear(End) for source in sources]
        if copy.pages and any(end.numerics != self.numerics for end in ends):
            self._on_other_bits()
        done.drafted, done.cached_tokens = ends[0].drafted, min(ends[0].cached_tokens, len(copy.inputs.tokens))

    async def _fill(self, group: int, ids: list[int], sources: list[_Source], done: CopyDone) -> None:
        began_s, pool = time.perf_counter(), self._pools[group]
        own = [Source(one.link, one.card, width_of(one.layout.of(group)), one.part[group]) for one in sources]
        try:
            await self._backend.receive(pool, ids, own)
        finally:
            done.seconds += time.perf_counter() - began_s  # Without the waits for prefill to compute.
        done.moved_bytes += len(ids) * pool.width


@lru_cache(maxsize=16)
def _plan(senders: Sequence[KvLayout], receivers: Sequence[KvLayout]) -> list[dict[int, _Part]]:
    """For each prefill rank, the decode ranks that ask it. The first asks all, as each must learn who else does."""
    plan: list[dict[int, _Part]] = [{} for _ in senders]
    for receiver, layout in enumerate(receivers):
        by_group = [resplit([sender.of(group) for sender in senders], layout.of(group)) for group in GROUPS]
        for parts, *spans in zip(plan, *by_group, strict=True):
            if any(spans) or receiver == 0:
                parts[receiver] = spans
    return plan
