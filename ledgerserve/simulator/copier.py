"""A copier that delays, reorders and fails copies, with a fake host pool, disk and peer behind it."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ledgerserve.protocol.copies import Copy, CopyDone
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.simulator.executor import Clock
from ledgerserve.simulator.model import Cell, Memory, extend_kv, right_output
from ledgerserve.simulator.violation import require


class _Contents(NamedTuple):
    kv: list[list[Cell]]
    draft_kv: list[list[Cell]]
    states: dict[int, Cell]  # By depth.


class CheckingCopier:
    """A target holds garbage until its copy ends, and a source is read only then, so a hold let go too early shows."""

    def __init__(
        self, clock: Clock, device: Memory, host: Memory, sequences: Sequence[SequenceRequest], rng: random.Random
    ) -> None:
        self.failure_rate = 0.0
        self.hang_rate = 0.0  # Of copies that take minutes, like one whose peer never comes.
        self.in_flight: dict[int, Copy] = {}
        self.sent: dict[int, int] = {}  # By sequence: the depth up to which sends have begun.
        self._clock, self._device, self._host, self._sequences, self._rng = clock, device, host, sequences, rng
        self._due_s: dict[int, float] = {}
        self._cancelled: set[int] = set()
        # Keyed by the last KV of a page, which stands for its prefix. A page's entry says whether it holds draft KV.
        self._stored_pages: dict[Cell, bool] = {}
        self._stored_states: set[Cell] = set()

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
            _put(self._host, copy.host_pages, copy.host_states, _Contents(garbage, garbage, {}))
        elif copy.kind in ("load", "fetch", "receive"):
            _put(self._device, copy.pages, {} if copy.kind == "fetch" else copy.states, _Contents(garbage, garbage, {}))
        elif copy.kind == "send":
            self._check_order(copy)

    def cancel(self, id: int) -> None:
        if id in self.in_flight and self._rng.random() < 0.7:
            self._cancelled.add(id)
            self._due_s[id] = min(self._due_s[id], self._clock.now_s + self._rng.random())

    def follow(self, page_moves: dict[int, int], state_moves: dict[int, int]) -> None:
        for id, copy in self.in_flight.items():
            states = {depth: state_moves.get(slot, slot) for depth, slot in copy.states.items()}
            self.in_flight[id] = replace(copy, pages=[page_moves.get(page, page) for page in copy.pages], states=states)

    def take_due(self) -> list[CopyDone]:
        due = [id for id, due_s in self._due_s.items() if due_s <= self._clock.now_s]
        return [self._end(self.in_flight.pop(id)) for id in due]

    def _end(self, copy: Copy) -> CopyDone:
        del self._due_s[copy.id]
        done = CopyDone(id=copy.id, kind=copy.kind, pages=len(copy.pages), seconds=self._rng.random())
        if copy.id in self._cancelled or self._rng.random() < self.failure_rate:
            if copy.kind == "fetch":
                _put(self._device, [], copy.states, _Contents([], [], {}))
            return CopyDone(id=copy.id, kind=copy.kind, error="injected")
        if copy.kind in ("fetch", "receive"):
            self._bring(copy, done)
            return done
        inward = copy.kind == "load"
        contents = (
            _get(self._host, copy.host_pages, copy.host_states)
            if inward
            else _get(self._device, copy.pages, copy.states)
        )
        self._check(copy, contents)
        if inward:
            _put(self._device, copy.pages, copy.states, contents)
        elif copy.kind == "backup":
            _put(self._host, copy.host_pages, copy.host_states, contents)
        elif copy.kind == "store":
            self._stored_pages |= {page[-1]: depth < copy.drafted for depth, page in enumerate(contents.kv)}
            self._stored_states.update(contents.states.values())
        return done

    def _bring(self, copy: Copy, done: CopyDone) -> None:
        """A peer has all that it is asked for, and the disk has what was stored."""
        size = self._device.page_size
        kv: list[Cell] = [*extend_kv([], copy.tokens, copy.salt)]
        pages = [kv[depth * size : (depth + 1) * size] for depth in range(copy.first_page, len(kv) // size)]
        require(len(pages) == len(copy.pages), "a copy's tokens do not end where its pages do")
        filled = self._rng.randint(0, len(pages))
        if copy.kind == "fetch":
            found = next((i for i, page in enumerate(pages) if page[-1] not in self._stored_pages), len(pages))
            while found and copy.states and pages[found - 1][-1] not in self._stored_states:
                found -= 1
            del pages[found:]
            filled = next((i for i, page in enumerate(pages) if not self._stored_pages[page[-1]]), len(pages))
        done.pages, done.drafted = len(pages), copy.first_page + filled
        if pages:
            draft_kv: list[list[Cell]] = [page if i < filled else [None] * size for i, page in enumerate(pages)]
            contents = _Contents(pages, draft_kv, dict.fromkeys(copy.states, pages[-1][-1]))
            _put(self._device, copy.pages[: len(pages)], copy.states, contents)

    def _check(self, copy: Copy, contents: _Contents) -> None:
        sequence, size = self._sequences[copy.sequence], self._device.page_size
        right = extend_kv([], [*sequence.tokens, *right_output(sequence)], sequence.cache_salt)
        start, end = copy.first_page * size, (copy.first_page + len(copy.pages)) * size
        require(
            [cell for page in contents.kv for cell in page] == right[start:end], "a copy read a stale or foreign page"
        )
        draft_kv = [cell for page in contents.draft_kv[: max(copy.drafted - copy.first_page, 0)] for cell in page]
        require(draft_kv == right[start : start + len(draft_kv)], "a copy read a stale or foreign draft KV")
        for depth, state in contents.states.items():
            require(state == right[depth * size - 1], "a copy read a stale or foreign state")

    def _check_order(self, copy: Copy) -> None:
        asked, end = self._sequences[copy.sequence].kv_transfer, copy.first_page + len(copy.pages)
        assert asked is not None
        require(
            copy.first_page == self.sent.get(copy.sequence, min(asked.first_page, asked.end_page)), "a send left a gap"
        )
        require(copy.last == (end == asked.end_page), "a KV transfer did not end where it was asked to")
        require(not (self._device.states and copy.last and copy.pages) or copy.states, "a KV transfer lacks its state")
        self.sent[copy.sequence] = end


def _get(memory: Memory, pages: list[int], states: dict[int, int]) -> _Contents:
    kv, draft_kv = ([pool[page] for page in pages] for pool in (memory.kv, memory.draft_kv))
    return _Contents(kv, draft_kv, {depth: memory.states[slot] for depth, slot in states.items()})


def _put(memory: Memory, pages: list[int], states: dict[int, int], contents: _Contents) -> None:
    for page, kv, draft_kv_page in zip(pages, contents.kv, contents.draft_kv, strict=True):
        memory.kv[page], memory.draft_kv[page] = kv[:], draft_kv_page[:]
    for depth, slot in states.items():
        memory.states[slot] = contents.states.get(depth)
