"""The fake model, and the memory that it runs in.

Its KV for a position is a hash of all that leads there. Its recurrent state, its experts and a draft's KV are that too.
"""

from collections.abc import Sequence

from ledgerserve.protocol.groups import FULL, PoolSizes
from ledgerserve.protocol.inputs import Inputs
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.simulator.groups.base import Cell, FakeGroup

VOCAB_SIZE = 6  # Small, so that sequences often agree by chance.


def extend_kv(kv: list[int], tokens: Sequence[int], inputs: Inputs) -> list[int]:
    """The salt, the images and the adapter of `inputs` are part of it, so a hit across them reads as foreign."""
    images = {image.position: int.from_bytes(image.key) for image in inputs.images}
    root = sum(inputs.salt.encode()) + (int.from_bytes(inputs.adapter_digest) << 16)
    for token in tokens[len(kv) :]:
        kv.append(hash((kv[-1] if kv else root, token + images.get(len(kv), 0))))
    return kv


def sample(kv: int, sampling: Sampling) -> int:
    return hash((kv, sampling.seed)) % VOCAB_SIZE


def right_output(sequence: SequenceRequest) -> list[int]:
    """What it says with no scheduler, no cache and no company."""
    tokens, kv = list(sequence.tokens), list[int]()
    for _ in range(sequence.max_new_tokens):
        tokens.append(sample(extend_kv(kv, tokens, sequence.inputs)[-1], sequence.sampling))
        if tokens[-1] in sequence.sampling.stop_token_ids:
            break
    return tokens[len(sequence.tokens) :]


def pooled(states: list[int]) -> bytes:
    return str(hash(tuple(states))).encode()


def right_vectors(sequence: SequenceRequest) -> list[bytes]:
    """One if it is pooled, and otherwise none."""
    return [pooled(extend_kv([], sequence.tokens, sequence.inputs)[sequence.pool.first :])] if sequence.pool else []


class Memory:
    def __init__(self, page_size: int, sizes: PoolSizes, groups: dict[int, FakeGroup]) -> None:
        self.page_size, self.groups = page_size, groups
        self.kv: list[list[Cell]] = []
        self.draft_kv: list[list[Cell]] = []
        self.resize(sizes)

    def resize(self, sizes: PoolSizes) -> None:
        self.sizes = sizes
        for pool in self.kv, self.draft_kv:
            pool[sizes.pages :] = []
            pool += [[None] * self.page_size for _ in range(sizes.pages - len(pool))]
        for key, group in self.groups.items():
            group.resize(sizes[key])

    def wipe(self) -> None:
        sizes = self.sizes
        self.resize(PoolSizes(0))
        self.resize(sizes)

    def keep_only(self, in_use: dict[int, list[int]]) -> None:
        """As after a flip, which leaves the draft's KV alone."""
        for key, units in ({FULL: self.kv} | {key: group.units for key, group in self.groups.items()}).items():
            for id in set(range(len(units))).difference(in_use[key]):
                units[id] = [None] * len(units[id])

    def write(self, pool: list[list[Cell]], pages: list[int], start: int, cells: Sequence[Cell]) -> None:
        for position, cell in enumerate(cells, start):
            pool[pages[position // self.page_size]][position % self.page_size] = cell

    def read(self, pool: list[list[Cell]], pages: list[int], count: int) -> list[Cell]:
        return [cell for page in pages[: -(-count // self.page_size)] for cell in pool[page]][:count]
