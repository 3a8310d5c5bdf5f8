"""`--load-balance-method`: which DP rank gets a sequence. The controller and the simulator run the same policy."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ledgerserve.config.scale_out import balance_method
from ledgerserve.config.settings import Config
from ledgerserve.protocol.inputs import Inputs, without_pixels
from ledgerserve.protocol.messages import Event, Finished, SequenceRequest, Token

BLOCK_TOKENS = 64  # A shorter prefix is not worth following.
# Cache-aware dispatch weighs everything in prompt tokens that wait for prefill. A cached token counts for several,
# since computing it again also delays what comes later, and takes room in a second cache.
CACHED_TOKEN_WEIGHT = 8
OPEN_SEQUENCE_WEIGHT = 256


class _Prefixes:
    """A guess at one rank's cache: the prompts that were sent to it last, computed yet or not."""

    def __init__(self) -> None:
        self.blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, keys: list[int]) -> int:
        return BLOCK_TOKENS * sum(1 for _ in itertools.takewhile(self.blocks.__contains__, keys))

    def add(self, keys: list[int], capacity_tokens: int) -> None:
        for key in reversed(keys):  # A prompt's end is forgotten first, as in the cache.
            self.blocks[key] = None
            self.blocks.move_to_end(key)
        while len(self.blocks) * BLOCK_TOKENS > capacity_tokens:
            self.blocks.popitem(last=False)


@dataclass(slots=True)
class _Load:
    sequences: int = 0
    tokens: int = 0  # Of their prompts and their output so far.
    backlog: int = 0  # Uncached prompt tokens of those that have no output yet.

    def add(self, other: "_Load", sign: int) -> None:
        self.sequences += sign * other.sequences
        self.tokens += sign * other.tokens
        self.backlog += sign * other.backlog


class Dispatcher:
    """Counts what it has sent, and not what ranks report, which would be a step late for a burst."""

    def __init__(self, config: Config, ranks: int) -> None:
        self._method = balance_method(config)
        self._loads = [_Load() for _ in range(ranks)]
        self._prefixes = [_Prefixes() for _ in range(ranks)]
        self._open: dict[int, _Load] = {}
        self._last_hashed: tuple[Inputs, list[int]] | None = None
        self._next = 0  # Ties go round.
        self._prefills = config.disaggregation_mode == "prefill"
        self.live = set(range(ranks))  # Nothing may be placed that is pinned to another.
        self.avoided: set[int] = set()  # These get only what is pinned to them, while there is another rank.

    def pinned_to(self, sequence: SequenceRequest) -> int | None:
        return self.room_rank(sequence) if sequence.dp_rank is None else sequence.dp_rank

    def room_rank(self, sequence: SequenceRequest) -> int | None:
        """Decode looks for a prompt on the prefill rank that its room names."""
        return sequence.kv_transfer.room % len(self._loads) if self._prefills and sequence.kv_transfer else None

    def place(self, id: int, sequence: SequenceRequest, cache_tokens: Sequence[int]) -> int:
        """`cache_tokens` is how much each rank can cache."""
        keys = self._keys(sequence) if self._method == "cache_aware" and not sequence.is_whole else []
        cached = [prefixes.match(keys) for prefixes in self._prefixes]
        if (rank := self.pinned_to(sequence)) is None:
            rank = self._choose(sequence, cached)
        self._prefixes[rank].add(keys, cache_tokens[rank])
        self._open[id] = own = _Load(1, len(sequence.tokens), len(sequence.tokens) - cached[rank])
        self._loads[rank].add(own, 1)
        return rank

    def hear(self, rank: int, events: Iterable[Event]) -> None:
        load, tokens = self._loads[rank], 0
        for event in events:
            if isinstance(event, Token):
                own = self._open[event.id]
                own.tokens += 1
                tokens += 1
                if own.backlog:
                    load.backlog, own.backlog = load.backlog - own.backlog, 0
            elif isinstance(event, Finished):
                load.add(self._open.pop(event.id), -1)
        load.tokens += tokens

    def forget(self, rank: int) -> None:
        """Its cache has been emptied."""
        self._prefixes[rank].blocks.clear()

    def _keys(self, sequence: SequenceRequest) -> list[int]:
        """The choices of a prompt come in a row, and share its tokens."""
        last, inputs = self._last_hashed, sequence.inputs
        if last is None or last[0].tokens is not inputs.tokens or last[0].alike_until(inputs) < len(inputs.tokens):
            last = self._last_hashed = replace(inputs, images=without_pixels(inputs.images)), _block_keys(inputs)
        return last[1]

    def _choose(self, sequence: SequenceRequest, cached: list[int]) -> int:
        ranks = len(self._loads)
        if self._method == "follow_bootstrap_room" and sequence.kv_transfer is not None:
            by_room = sequence.kv_transfer.room % ranks
            if by_room in self.live - self.avoided:
                return by_room
        in_turn = sorted(self.live, key=lambda rank: (rank - self._next) % ranks)
        chosen = min(in_turn, key=lambda rank: (rank in self.avoided, self._cost(self._loads[rank], cached[rank])))
        self._next = chosen + 1
        return chosen

    def _cost(self, load: _Load, cached: int) -> int:
        match self._method:
            case "cache_aware":
                return load.backlog + OPEN_SEQUENCE_WEIGHT * load.sequences - CACHED_TOKEN_WEIGHT * cached
            case "total_requests":
                return load.sequences
            case "total_tokens":
                return load.tokens
        return 0


def _block_keys(inputs: Inputs) -> list[int]:
    """Each stands for the prompt up to the end of one whole block."""
    keys, key, extras = [], hash(inputs.salt) if inputs.salt else 0, inputs.extra_keys(BLOCK_TOKENS)
    for at, block in enumerate(zip(*[iter(inputs.tokens)] * BLOCK_TOKENS, strict=False)):
        keys.append(key := hash((key, block, extras[at]) if at in extras else (key, block)))
    return keys
