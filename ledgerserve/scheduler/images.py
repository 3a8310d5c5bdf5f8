"""The vision tower's work, and the accounts of its results.

A run holds its next images until it has computed their tokens. A result that nobody holds stays cached, by digest: a
prefix hit ends at a page, and so often a little before an image does. A run takes its images in order, and all that are
held get encoded, so every holder can go on and give them back.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ledgerserve.protocol.inputs import Image, without_pixels
from ledgerserve.protocol.messages import PoolStats
from ledgerserve.protocol.step import Encode, StepResult, TowerShape
from ledgerserve.scheduler.pacing import LEARNING_RATE
from ledgerserve.scheduler.request import Run

UNPACED_S = 0.25  # The tower's part of a step without --target-itl-ms.


@dataclass(slots=True, eq=False)
class _Result:
    image: Image  # It keeps its pixels until the tower has them.
    holders: int = 0
    stage: int = 0  # The first that is not planned.
    is_ready: bool = False


@dataclass(slots=True)
class _Holding:
    lacking: deque[Image]
    held: deque[tuple[Image, _Result]] = field(default_factory=deque)


class Images:
    def __init__(self, tower: TowerShape) -> None:
        self.tower = tower
        self.had_turn = False
        self._results: dict[bytes, _Result] = {}
        self._cached: OrderedDict[_Result, None] = OrderedDict()  # The coldest first.
        self._unplanned: dict[_Result, None] = {}  # In order. Only the first can be half done.
        self._holdings: dict[Run, _Holding] = {}
        self._held_tokens = self._cached_tokens = 0
        self._dropped: list[bytes] = []
        self._in_flight: list[_Result] = []  # Only one step at a time has any.
        self._work_in_flight = 0
        self._seconds_per_work: float | None = None

    @property
    def has_turn(self) -> bool:
        return bool(self._unplanned) and not (self._in_flight or self.had_turn)

    def stats(self) -> PoolStats:
        capacity, cached, held = self.tower.capacity, self._cached_tokens, self._held_tokens
        return PoolStats(capacity, capacity - cached - held, cached, held, 0)

    def hold(self, runs: Iterable[Run]) -> None:
        """Gives them their next images, and sets how far each can go. None overtakes one that finds no room."""
        has_room = True
        for run in runs:
            if run.loading or not run.request.inputs.images:
                continue
            if run not in self._holdings:
                self._holdings[run] = _Holding(deque(i for i in run.request.inputs.images if i.end > run.computed))
            lacking, held = self._holdings[run].lacking, self._holdings[run].held
            while lacking and has_room:
                if has_room := (result := self._take(lacking[0])) is not None:
                    assert result is not None
                    held.append((lacking.popleft(), result))
            awaited = (image for image, result in held if not result.is_ready)
            image = next(awaited, lacking[0] if lacking else None)
            run.awaited_image = None if image is None else image.position

    def plan(self, seconds: float) -> list[Encode]:
        """The stages that fit in this time, and at least one."""
        if self._in_flight:
            return []
        encodes, work, stages = list[Encode](), 0, len(self.tower.stages)
        budget = seconds / self._seconds_per_work if self._seconds_per_work else 0
        for result in list(self._unplanned):
            first = result.stage
            while result.stage < stages:
                more = self.tower.work(result.stage, result.image.tokens)
                if work and work + more > budget:
                    break
                work, result.stage = work + more, result.stage + 1
            if result.stage > first:
                encodes.append(Encode(result.image, first, result.stage))
                (result.image,) = without_pixels([result.image])
                self._in_flight.append(result)
            if result.stage < stages:
                break
            del self._unplanned[result]
        self._work_in_flight, self.had_turn = work, bool(encodes)
        return encodes

    def commit(self, step: StepResult) -> list[Run]:
        """After the step that had encodes. Gives the runs that fail with it."""
        results, self._in_flight = self._in_flight, []
        if step.encode_failure:
            for result in results:
                self._unplanned.pop(result, None)
                if self._results.get(result.image.digest) is result:
                    self._forget(result)
            return [run for run, own in self._holdings.items() if any(result in results for _, result in own.held)]
        for result in results:
            result.is_ready = result.stage == len(self.tower.stages)
        rate = step.encode_seconds / self._work_in_flight
        earlier = self._seconds_per_work or rate
        self._seconds_per_work = earlier + LEARNING_RATE * (min(rate, 2 * earlier) - earlier)
        return []

    def advance(self, run: Run) -> None:
        held = self._holdings[run].held if run in self._holdings else None
        while held and held[0][0].end <= run.computed:
            self._let_go(held.popleft()[1])

    def release(self, run: Run) -> None:
        for _, result in self._holdings.pop(run).held if run in self._holdings else ():
            self._let_go(result)

    def flush(self) -> None:
        while self._cached:
            self._evict()

    def take_dropped(self) -> list[bytes]:
        dropped, self._dropped = self._dropped, []
        return dropped

    def _take(self, image: Image) -> _Result | None:
        result = self._results.get(image.digest)
        if result is None:
            if self._held_tokens + image.tokens > self.tower.capacity:
                return None
            while self._held_tokens + self._cached_tokens + image.tokens > self.tower.capacity:
                self._evict()
            result = self._results[image.digest] = _Result(image)
            self._unplanned[result] = None
        elif not result.holders:
            del self._cached[result]
            self._cached_tokens -= image.tokens
        self._held_tokens += 0 if result.holders else image.tokens
        result.holders += 1
        return result

    def _let_go(self, result: _Result) -> None:
        result.holders -= 1
        if result.holders:
            return
        self._held_tokens -= result.image.tokens
        if result.is_ready:
            self._cached[result] = None
            self._cached_tokens += result.image.tokens
        elif self._results.get(result.image.digest) is result:
            self._unplanned.pop(result, None)
            self._forget(result)

    def _evict(self) -> None:
        result, _ = self._cached.popitem(last=False)
        self._cached_tokens -= result.image.tokens
        self._forget(result)

    def _forget(self, result: _Result) -> None:
        del self._results[result.image.digest]
        if result.stage:
            self._dropped.append(result.image.digest)


def whole_images(chunks: dict[Run, int], wanted: dict[Run, int]) -> dict[Run, int]:
    """Moves each chunk's end out of an image: back to its start or, for one run in a step, on to its end."""
    moved, may_exceed = {}, True
    for run, count in chunks.items():
        start, end = run.scheduled, run.scheduled + count
        if image := next((image for image in run.request.inputs.images if image.position < end < image.end), None):
            end = image.position
            if end <= start and may_exceed and image.end <= start + wanted[run]:
                end, may_exceed = image.end, False
        if end > start:
            moved[run] = end - start
    return moved
