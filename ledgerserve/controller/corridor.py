"""`--min-free-memory`: moves the live budget so that each device keeps so much free for other programs."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import PARTS, Outcome, Spare

logger = logging.getLogger(__name__)

# A reading waits for the steps in flight, so a pipeline is asked less often than a quick rank.
_LEAST_PERIOD_S, _MOST_PERIOD_S, _READING_SHARE = 1.0, 5.0, 0.05
_SLACK = 1 / 64  # Of the wanted budget. It keeps a neighbour's small changes from moving the pools.


class Corridor:
    def __init__(
        self,
        models: Sequence[ModelMemory],
        budget_bytes: int,
        floor: Callable[[], int],
        move: Callable[[int], Awaitable[object]],
    ) -> None:
        self._models, self._floor, self._move = models, floor, move
        self.wanted_bytes = self._given_bytes = budget_bytes
        self.short_bytes = 0  # By which the floor keeps it from making room.
        self.lock = asyncio.Lock()  # Held by whoever moves the budget.

    def want(self, budget_bytes: int) -> None:
        """It has this one now, and should keep it."""
        self.wanted_bytes = self._given_bytes = budget_bytes
        for model in self._models:
            model.wanted_tokens = 0

    async def run(self) -> None:
        """Until it is cancelled, or the server fails."""
        with suppress(UnavailableError):
            while True:
                began_s = time.monotonic()
                with suppress(RequestError):  # The floor has just risen, or the room has gone. It will read again.
                    async with self.lock:
                        await self._follow(await self._allowed_bytes())
                period_s = (time.monotonic() - began_s) / _READING_SHARE
                await asyncio.sleep(min(max(period_s, _LEAST_PERIOD_S), _MOST_PERIOD_S))

    async def _allowed_bytes(self) -> int:
        outcomes: list[Outcome] = await asyncio.gather(*(model.measure() for model in self._models))
        if len(self._models) == 1:
            return allowed_bytes(outcomes[0].spare, self._models[0].sizes)
        spare = min(rank.spare_bytes for outcome in outcomes for rank in outcome.spare)
        return sum(outcome.resident_bytes or 0 for outcome in outcomes) + spare

    async def _follow(self, allowed: int) -> None:
        floor, given, slack = self._floor(), self._given_bytes, int(_SLACK * self.wanted_bytes)
        is_asleep = all(model.absent == PARTS for model in self._models)  # Its budget is then for its wake.
        self._note_shortfall(0 if is_asleep else max(floor - allowed, 0), floor)
        target = min(max(allowed - slack, floor), self.wanted_bytes)
        shrinks, grows = target < given and allowed < given, target > given and allowed > target
        if shrinks or (grows and target >= min(given + slack, self.wanted_bytes)):
            for model in self._models:
                model.wanted_tokens = max(model.wanted_tokens, model.pool_tokens)
            await self._move(target)
            self._given_bytes = target
            if target == self.wanted_bytes:
                self.want(target)
            logger.info(
                "The memory budget is now %d of %d bytes, to keep --min-free-memory.", target, self.wanted_bytes
            )

    def _note_shortfall(self, short_bytes: int, floor: int) -> None:
        if short_bytes and not self.short_bytes:
            logger.warning(
                "--min-free-memory is missed by %d MiB: the weights and the open requests need %d MiB, and keep them. "
                "Free some memory, or put the model to sleep.",
                -(-short_bytes >> 20),
                floor >> 20,
            )
        elif self.short_bytes and not short_bytes:
            logger.info("--min-free-memory is met again.")
        self.short_bytes = short_bytes
        for model in self._models:
            model.client.metrics.short_of_free_bytes = short_bytes


def allowed_bytes(ranks: frozenset[Spare], sizes: PoolSizes) -> int:
    """The largest budget that fits the room of each rank, if the pools keep their proportions.

    A budget is that of the fullest rank, which need not be the one that is short of room.
    """
    fullest = max((rank.footprint for rank in ranks), key=lambda rank: rank.total_bytes(sizes))

    def change(rank: Spare) -> int:
        more, pools = (
            rank.resident_bytes + rank.spare_bytes - rank.footprint.total_bytes(sizes),
            sizes.times(rank.footprint.unit_bytes),
        )
        return more * sizes.times(fullest.unit_bytes) // pools if pools else more

    return fullest.total_bytes(sizes) + min(map(change, ranks))
