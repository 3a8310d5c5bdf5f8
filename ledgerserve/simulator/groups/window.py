"""Fake windowed and chunked layers, which read their own page table and only as far back as they see."""

from ledgerserve.config.settings import Config
from ledgerserve.mem_cache.group import Hold
from ledgerserve.protocol.groups import WINDOW, Window
from ledgerserve.protocol.step import StepPlan
from ledgerserve.scheduler.request import Run
from ledgerserve.simulator.groups.base import FakeGroup, Row
from ledgerserve.simulator.violation import require


class FakeWindow(FakeGroup):
    name = "window"

    def __init__(self, config: Config, window: Window, chunk_tokens: int) -> None:
        super().__init__(config.page_size, cells_each=config.page_size)
        self._window, self._decode_lead = window, config.decode_lead
        self._prefill_lead = max(config.topology.pipeline_length, 2) * chunk_tokens
        self._tables: dict[int, dict[int, int]] = {}  # By slot, and then by depth.

    def needs(self, depth: int) -> range:
        return range(self._oldest(depth * self.page_size) // self.page_size + 1, depth + 1)

    def begin(self, plan: StepPlan) -> None:
        self._tables |= {new.slot: {} for new in plan.new_sequences}
        for run in plan.page_runs:
            if run.group == WINDOW:
                self._tables[run.slot].update(enumerate(run.pages, run.index + 1))

    def write(self, row: Row) -> None:
        for position, cell in enumerate(row.cells, row.start):
            self.units[self._page(row.slot, position)][position % self.page_size] = cell

    def read(self, row: Row) -> dict[int, int]:
        size, seen = self.page_size, range(self._oldest(row.start), row.end)
        pages = {position // size + 1: self._page(row.slot, position) for position in (*seen[::size], seen[-1])}
        cells = [cell for page in pages.values() for cell in self.units[page]][seen.start % size :][: len(seen)]
        require(row.failed or cells == row.kv[seen.start : row.end], f"slot {row.slot} read a stale or foreign window")
        return pages

    def check(self, hold: Hold, run: Run) -> None:
        size, depths, longest = self.page_size, hold.ids(), self._window.longest
        if run.loading:
            lead = longest + size  # The old window, and the one that is coming.
        else:
            lead = max(self._prefill_lead * (run.computed < run.prefill_end), 2 * self._decode_lead)
        require(len(depths) <= (longest + lead) // size + 5, "a window's held pages are not bounded")
        chunk_end = run.scheduled + run.longest_chunk(size) if run.unscheduled_prompt else 0
        covered = max(depths, default=0) + hold.committed
        require(run.loading or -(-chunk_end // size) <= covered, "a chunk's window pages are not wholly covered")
        stuck = run.unscheduled_prompt and run.scheduled == run.computed == chunk_end and not run.loading
        waits = run.request.barrier(size) == run.computed or run.awaited_image is not None
        require(not stuck or waits, "a prompt has no room in its window to go on")

    def _oldest(self, position: int) -> int:
        starts = [position // chunk * chunk for chunk in self._window.chunks]
        return max(min(position, position + 1 - self._window.size, *starts), 0)

    def _page(self, slot: int, position: int) -> int:
        page = self._tables[slot].get(position // self.page_size + 1, len(self.units))
        require(page < len(self.units), f"slot {slot} has no window page, or one beyond the pool")
        return page
