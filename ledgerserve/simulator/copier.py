"""A copier that delays, reorders and fails copies, with a fake host pool, disk and peer behind it."""

import random
from collections.abc import Mapping
from typing import NamedTuple

from ledgerserve.protocol.copies import Copy, CopyDone, Units
from ledgerserve.protocol.groups import Moves
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.simulator.executor import Clock
from ledgerserve.simulator.groups.base import Cell
from ledgerserve.simulator.model import Memory, extend_kv, right_output
from ledgerserve.simulator.violation import require


class _Contents(NamedTuple):
    kv: list[list[Cell]]
    draft_kv: list[list[Cell]]
    units: dict[tuple[int, int], list[Cell]]  # By group and depth.


class CheckingCopier:
    """A target holds garbage until its copy ends, and a source is read only then, so a hold let go too early shows."""

    def __init__(
        self, clock: Clock, device: Memory, host: Memory, sequences: Mapping[int, SequenceRequest], rng: random.Random
    ) -> None:
        self.failure_rate = 0.0
        self.hang_rate = 0.0  # Of copies that take minutes, like one whose peer never comes.
        self.loss_rate = 0.0  # Of fetches that find a part of what was stored evicted.
        self.in_flight: dict[int, Copy] = {}
        self.sent: dict[int, int] = {}  # By sequence: the depth up to which sends have begun.
        self._clock, self._device, self._host, self._sequences, self._rng = clock, device, host, sequences, rng
        self._due_s: dict[int, float] = {}
        self._cancelled: set[int] = set()
        # Keyed by the last KV of a page, which stands for its prefix. A page's entry says whether it holds draft KV.
        self._stored_pages: dict[Cell, bool] = {}
        self._stored_units: set[tuple[int, Cell]] = set()

    @property
    def next_due_s(self) -> float | None:
        return min(self._due_s.values(), default=None)

    def start(self, copy: Copy) -> None:
        self.in_flight[copy.id] = copy
        self._due_s[copy.id] = self._clock.now_s + self._rng.choice([0.0, 0.1, 2.0, 15.0]) * self._rng.random()
        if self.hang_rate and self._rng.random() < self.hang_rate:
            self._due_s[copy.id] += 200.0
        garbage: list[list[Cell]] = [[None] * self._device.page_size for _ in copy.pages]
        if copy.kind == "backup":
            _put(self._host, copy.host_pages, copy.host_units, _Contents(garbage, garbage, {}))
        elif copy.kind in ("load", "fetch", "receive"):
            _put(self._device, copy.pages, {} if copy.kind == "fetch" else copy.units, _Contents(garbage, garbage, {}))
        elif copy.kind == "send":
            self._check_order(copy)

    def cancel(self, id: int) -> None:
        if id in self.in_flight and self._rng.random() < 0.7:
            self._cancelled.add(id)
            self._due_s[id] = min(self._due_s[id], self._clock.now_s + self._rng.random())

    def follow(self, moves: Moves) -> None:
        self.in_flight = {id: copy.follow(moves) for id, copy in self.in_flight.items()}

    def take_due(self) -> list[CopyDone]:
        due = [id for id, due_s in self._due_s.items() if due_s <= self._clock.now_s]
        return [self._end(self.in_flight.pop(id)) for id in due]

    def _end(self, copy: Copy) -> CopyDone:
        del self._due_s[copy.id]
        done = CopyDone(id=copy.id, kind=copy.kind, pages=len(copy.pages), seconds=self._rng.random())
        if copy.id in self._cancelled or self._rng.random() < self.failure_rate:
            if copy.kind == "fetch":
                _put(self._device, [], copy.units, _Contents([], [], {}))
            return CopyDone(id=copy.id, kind=copy.kind, error="injected")
        if copy.kind in ("fetch", "receive"):
            self._bring(copy, done)
            return done
        inward = copy.kind == "load"
        contents = (
            _get(self._host, copy.host_pages, copy.host_units) if inward else _get(self._device, copy.pages, copy.units)
        )
        self._check(copy, contents)
        if inward:
            _put(self._device, copy.pages, copy.units, contents)
        elif copy.kind == "backup":
            _put(self._host, copy.host_pages, copy.host_units, contents)
        elif copy.kind == "store":
            self._stored_pages |= {page[-1]: depth < copy.drafted for depth, page in enumerate(contents.kv)}
            self._stored_units.update((group, cells[-1]) for (group, _), cells in contents.units.items())
        return done

    def _bring(self, copy: Copy, done: CopyDone) -> None:
        """A peer has all that it is asked for, and the disk has what was stored."""
        size = self._device.page_size
        kv: list[Cell] = [*extend_kv([], copy.inputs.tokens, copy.inputs)]
        pages = [kv[depth * size : (depth + 1) * size] for depth in range(copy.first_page, len(kv) // size)]
        require(len(pages) == len(copy.pages), "a copy's tokens do not end where its pages do")
        filled = self._rng.randint(0, len(pages))
        if copy.kind == "fetch":
            found = next((i for i, page in enumerate(pages) if page[-1] not in self._stored_pages), len(pages))
            if self._rng.random() < self.loss_rate:
                found = self._rng.randint(0, found)
            while found and not self._has_units(copy, kv, copy.first_page + found):
                found -= 1
            del pages[found:]
            filled = next((i for i, page in enumerate(pages) if not self._stored_pages[page[-1]]), len(pages))
        done.pages, done.drafted = len(pages), copy.first_page + filled
        if pages:
            draft_kv: list[list[Cell]] = [page if i < filled else [None] * size for i, page in enumerate(pages)]
            short, groups = len(copy.pages) - len(pages), self._device.groups
            units = {
                (key, depth + short): groups[key].right(kv, depth)
                for key, depth in self._needed(copy, copy.first_page + len(pages))
            }
            _put(self._device, copy.pages[: len(pages)], copy.units, _Contents(pages, draft_kv, units))

    def _needed(self, copy: Copy, end: int) -> list[tuple[int, int]]:
        """The groups and depths of what the model reads when it goes on from `end`, and a tier must bring."""
        groups = self._device.groups.items()
        return [(key, at) for key, group in groups for at in {*group.needs(end), end} if at > copy.first_page]

    def _has_units(self, copy: Copy, kv: list[Cell], end: int) -> bool:
        size = self._device.page_size
        return all((key, kv[depth * size - 1]) in self._stored_units for key, depth in self._needed(copy, end))

    def _check(self, copy: Copy, contents: _Contents) -> None:
        sequence, size = self._sequences[copy.sequence], self._device.page_size
        right = extend_kv([], [*sequence.tokens, *right_output(sequence)], sequence.inputs)
        start, end = copy.first_page * size, (copy.first_page + len(copy.pages)) * size
        require(
            [cell for page in contents.kv for cell in page] == right[start:end], "a copy read a stale or foreign page"
        )
        draft_kv = [cell for page in contents.draft_kv[: max(copy.drafted - copy.first_page, 0)] for cell in page]
        require(draft_kv == right[start : start + len(draft_kv)], "a copy read a stale or foreign draft KV")
        for (key, depth), cells in contents.units.items():
            group = self._device.groups[key]
            require(cells == group.right(right, depth), f"a copy read a stale or foreign {group.name}")
        if copy.kind in ("backup", "load"):
            ends = [{key: set(ids) for key, ids in units.items()} for units in (copy.units, copy.host_units)]
            require(ends[0] == ends[1], "the two ends of a copy do not match")

    def _check_order(self, copy: Copy) -> None:
        asked, end = self._sequences[copy.sequence].kv_transfer, copy.first_page + len(copy.pages)
        assert asked is not None
        require(
            copy.first_page == self.sent.get(copy.sequence, min(asked.first_page, asked.end_page)), "a send left a gap"
        )
        require(copy.last == (end == asked.end_page), "a KV transfer did not end where it was asked to")
        for key, group in self._device.groups.items() if copy.last and copy.pages else ():
            require(set(group.needs(end)) <= set(copy.units.get(key, ())), f"a KV transfer lacks its {group.name}")
        self.sent[copy.sequence] = end


def _get(memory: Memory, pages: list[int], units: Units) -> _Contents:
    kv, draft_kv = ([pool[page] for page in pages] for pool in (memory.kv, memory.draft_kv))
    cells = {(key, depth): memory.groups[key].units[id] for key, ids in units.items() for depth, id in ids.items()}
    return _Contents(kv, draft_kv, cells)


def _put(memory: Memory, pages: list[int], units: Units, contents: _Contents) -> None:
    for page, kv, draft_kv_page in zip(pages, contents.kv, contents.draft_kv, strict=True):
        memory.kv[page], memory.draft_kv[page] = kv[:], draft_kv_page[:]
    for key, ids in units.items():
        for depth, id in ids.items():
            memory.groups[key].units[id] = contents.units.get((key, depth), memory.groups[key].garbage())[:]
