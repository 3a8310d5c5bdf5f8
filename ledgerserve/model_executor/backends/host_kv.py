"""The KV pools in host memory. A back end says how it cuts each stored row into lines of bytes."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ledgerserve.model_executor.backends.base import MOST_TOKENS
from ledgerserve.model_executor.backends.host_store import Bytes, HostPool


class Lines(NamedTuple):
    """Of one stored row."""

    group: int
    number: int
    token_bytes: int  # In each line.


class HostKv:
    """Lines of one group and one width lie in one pool, whose units are pages."""

    def __init__(self, rows: Sequence[Lines], page_size: int, unit: int = 1) -> None:
        """A line holds a multiple of `unit` tokens."""
        self.row_bytes = [row.number * row.token_bytes for row in rows]
        self.limit = MOST_TOKENS // page_size
        self._places: list[tuple[tuple[int, int], slice]] = []
        counts: Counter[tuple[int, int]] = Counter()
        for group, number, width in rows:
            self._places.append(((group, width), slice(counts[group, width], counts[group, width] + number)))
            counts[group, width] += number

        def pool(count: int, width: int) -> HostPool:
            return HostPool(count, lambda pages: -(-pages * page_size // unit) * unit * width, self.limit)

        self.pools = {key: pool(count, key[1]) for key, count in counts.items()}

    def of_group(self, group: int) -> list[HostPool]:
        return [pool for key, pool in self.pools.items() if key[0] == group]

    def lines(self, row: int) -> Bytes:
        """As far as they are allocated. They keep their addresses and their stride."""
        key, lines = self._places[row]
        return self.pools[key].bytes[lines]
