"""How a KV transfer's records get from pool to pool, and the way over its own TCP connections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ledgerserve.config.fast_paths import FastPath
from ledgerserve.kv_transfer.disaggregation.link import Link, Pages
from ledgerserve.kv_transfer.records import Pool, Records, Span


class Source(NamedTuple):
    """A prefill rank, for one cache group."""

    link: Link
    card: bytes
    width: int  # Of its records.
    spans: list[Span]


class TransferBackend:
    card = b""  # What the other side needs to know of this one.

    def fast_paths(self) -> tuple[set[FastPath], dict[FastPath, str]]:
        """Those that it takes, and why it gave others up."""
        return set(), {}

    def at_once(self, pool: Pool, widths: Sequence[int]) -> int:
        """How many records it takes at a time when the ranks of both sides have records so wide."""
        return pool.at_once

    async def send(self, pool: Pool, ids: Sequence[int], receivers: Sequence[tuple[Link, list[Span]]]) -> None:
        """Announces them to each in turn."""
        records = await pool.read(ids)
        for link, spans in receivers:
            own = records
            if not is_whole(spans, pool.width):
                parts = [records[:, span.source : span.source + span.size] for span in spans]
                own = np.concatenate([records[:, :0], *parts], axis=1)
            await link.say(Pages(len(ids)))
            await link.write(own.reshape(-1).data)

    async def receive(self, pool: Pool, ids: Sequence[int], sources: Sequence[Source]) -> None:
        """Once all have announced them."""
        records = pool.buffer(len(ids))
        for source in sources:
            await _read_spans(source, records)
        await pool.write(ids, records)


def is_whole(spans: list[Span], width: int) -> bool:
    return [span.size for span in spans] == [width]


async def _read_spans(source: Source, records: Records) -> None:
    if is_whole(source.spans, records.shape[1]):
        await source.link.read(records.reshape(-1).data)
        return
    packed, offset = np.empty((len(records), sum(span.size for span in source.spans)), np.uint8), 0
    await source.link.read(packed.reshape(-1).data)
    for span in source.spans:
        records[:, span.target : span.target + span.size] = packed[:, offset : (offset := offset + span.size)]
