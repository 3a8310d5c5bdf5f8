"""The disk tier: an entry for each page and each state, under the key of the prefix that it ends.

A page is stored whole. If the windowed layers have let go of theirs, the rest of it is stored under another key.
"""

import asyncio
import hashlib
import itertools
import logging
import shlex
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.disk_store import DiskStore, Entry, has_entries, stored_bytes
from ledgerserve.kv_transfer.migration import Install, read_note, this_install
from ledgerserve.kv_transfer.records import CopyError, KvLayout, Pool, Records, deadline, prefix_keys, slices
from ledgerserve.kv_transfer.whole_pages import WholePages
from ledgerserve.protocol.copies import TIER_TIMEOUT_S, Copy, CopyDone
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL, STATE, WINDOW, Window

logger = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_FOLDER, DEFAULT_CAP_BYTES = "~/.cache/ledgerserve/kv", 16 * 2**30
TIMEOUT_S = TIER_TIMEOUT_S
DRAFTED = 1  # The flag of a page that holds the draft's KV.
_TOO_SLOW = f"The storage tier did not finish a copy in {TIMEOUT_S:g} s."


class _Entries:
    """Those of one copy's prefix, by depth."""

    def __init__(self, roots: list[bytes], copy: Copy, page_size: int) -> None:
        chains = (prefix_keys(root, copy.inputs, page_size) for root in roots)
        self._keys, self._now_ns, self._drafted = list(zip(*chains, strict=True)), time.time_ns(), copy.drafted

    def page(self, depth: int) -> Entry:
        return self._entry(self._keys[depth], depth, DRAFTED * (depth <= self._drafted))

    def windowless(self, depth: int) -> Entry:
        return self.page(depth)._replace(key=hashlib.sha256(self._keys[depth][0] + b"full").digest(), old_keys=())

    def state(self, depth: int) -> Entry:
        return self._entry([hashlib.sha256(key + b"state").digest() for key in self._keys[depth]], depth, 0)

    def _entry(self, keys: Sequence[bytes], depth: int, flags: int) -> Entry:
        # A page is useless without those before it, so the deeper is evicted first.
        return Entry(keys[0], self._now_ns - 1000 * depth, flags, keys[1:])


class DiskTier:
    """Its threads touch only buffers, so a disk that hangs cannot keep a copy from ending."""

    def __init__(
        self, config: Config, backend: str, pools: Sequence[Pool], layout: KvLayout, window: Window | None
    ) -> None:
        # Each stands for all that KV depends on, besides the `Inputs`. New entries go under the first.
        self.roots: list[bytes] = []
        self.warnings: list[str] = []
        self.read_only = self.has_old_entries = False
        self._page_size, self._pools, self._window = config.page_size, pools, window
        self._whole = WholePages(pools, layout)
        cap = config.hicache_storage_size or DEFAULT_CAP_BYTES
        least = stored_bytes(self._whole.width) + stored_bytes(pools[STATE].width)
        if cap < least:
            raise ConfigError(
                f"--hicache-storage-size is {cap} bytes, but the shortest prefix takes {least}. Raise it."
            )
        self._store = DiskStore(Path(config.hicache_storage_dir or DEFAULT_FOLDER).expanduser(), cap)
        self._reader, self._writer = (ThreadPoolExecutor(1, thread_name_prefix=name) for name in ("fetch", "store"))
        self._failing = False
        self.old_installs = self._old_installs(backend)

    async def store(self, copy: Copy) -> CopyDone:
        if self.read_only:
            return CopyDone(id=copy.id, kind=copy.kind)
        try:
            async with deadline(TIMEOUT_S, _TOO_SLOW):
                moved = await self._store_all(copy, _Entries(self.roots, copy, self._page_size))
        except CopyError as error:
            if not self._failing:
                logger.warning("%s Requests go on without it.", error)
            self._failing = True
            raise
        self._failing = self._failing and not moved
        return CopyDone(id=copy.id, kind=copy.kind, pages=len(copy.pages), moved_bytes=moved)

    async def fetch(self, copy: Copy) -> CopyDone:
        entries, first = _Entries(self.roots, copy, self._page_size), copy.first_page
        async with deadline(TIMEOUT_S, _TOO_SLOW):
            end = await _on(self._reader, self._present_end, copy, entries)
            flags = await self._fetch_pages(copy, entries, await _on(self._reader, self._resumable, copy, entries, end))
            end = first + len(flags)
            while copy.units and (end := await _on(self._reader, self._resumable, copy, entries, end)) > first:
                if await self._fetch_units(copy, entries, end):
                    break
                end -= 1
        drafted = sum(1 for _ in itertools.takewhile(lambda flag: flag & DRAFTED, flags[: end - first]))
        moved = (end - first) * self._pools[FULL].width
        moved += sum(len(self._needs(group, first, end)) * self._pools[group].width for group in copy.units)
        return CopyDone(id=copy.id, kind=copy.kind, pages=end - first, drafted=first + drafted, moved_bytes=moved)

    def _old_installs(self, backend: str) -> list[Install]:
        """Those of release 0.1.0 whose entries may be here. Only the cpu back end cannot guess one."""
        folder, guessed = self._store.folder, [] if backend == "cpu" else [this_install()]
        try:
            noted = read_note(folder)
        except ConfigError as error:
            self.warnings.append(str(error))
            return guessed
        self.has_old_entries = has_entries(folder) if noted is None else bool(noted)
        if noted is None and not guessed and self.has_old_entries:
            self.warnings.append(
                f"{folder} holds entries of ledgerserve 0.1.0. They are misses until you run `ledgerserve "
                f"migrate-cache {shlex.quote(str(folder))} --from OLD`, with OLD its virtual environment. Or delete "
                "the folder."
            )
        return (noted or []) + guessed

    def _find(self, entry: Entry) -> Entry | None:
        """The entry under the first of its keys that is there."""
        return next((entry._replace(key=key) for key in (entry.key, *entry.old_keys) if self._store.expect(key)), None)

    async def _store_all(self, copy: Copy, entries: _Entries) -> int:
        """Gives the bytes written. A stage that lacks a group stores empty units, so that all fetches end alike."""
        pools, whole, pages = self._pools, self._whole, dict(enumerate(copy.pages, copy.first_page + 1))
        windows, states = copy.units.get(WINDOW, pages), copy.units.get(STATE, {})
        moved = await self._store_new(
            {depth: entries.page(depth) for depth in sorted(windows) if whole.width or self._window},
            whole,
            lambda depths: whole.read([pages[depth] for depth in depths], [windows[depth] for depth in depths]),
        )
        rest = [depth for depth in pages if depth not in windows and pools[FULL].width]
        rest = await _on(self._writer, lambda: [at for at in rest if not self._renew(entries.page(at), whole.width)])
        moved += await self._store_new(
            {depth: entries.windowless(depth) for depth in rest},
            pools[FULL],
            lambda depths: pools[FULL].read([pages[depth] for depth in depths]),
        )
        return moved + await self._store_new(
            {depth: entries.state(depth) for depth in states},
            pools[STATE],
            lambda depths: pools[STATE].read([states[depth] for depth in depths]),
        )

    async def _store_new(
        self, entries: dict[int, Entry], source: Pool | WholePages, read: Callable[[list[int]], Awaitable[Records]]
    ) -> int:
        new = await _on(self._writer, lambda: [at for at in entries if not self._renew(entries[at], source.width)])
        for part in slices(len(new), source.at_once):
            await _on(self._writer, self._store.write, [entries[at] for at in new[part]], await read(new[part]))
        return len(new) * source.width

    def _renew(self, entry: Entry, width: int) -> bool:
        for key in (entry.key, *entry.old_keys):
            if (flags := self._store.flags(key, width)) is not None and flags >= entry.flags:
                self._store.touch(entry._replace(key=key))
                return True
        return False

    def _needs(self, group: int, first: int, end: int) -> range:
        """The depths of a group's units that it takes to get from one depth to another."""
        start = self._window.needs(end, self._page_size).start if self._window and group == WINDOW else end
        return range(max(start, first + 1), end + 1)

    def _present_end(self, copy: Copy, entries: _Entries) -> int:
        """The depth up to which the full group's pages are there."""
        end = copy.first_page + len(copy.pages)
        for depth in range(copy.first_page + 1, end + 1) if self._pools[FULL].width else ():
            if not (self._is_windowless(entries, depth) or self._find(entries.page(depth))):
                return depth - 1
        return end

    def _is_windowless(self, entries: _Entries, depth: int) -> bool:
        return bool(self._window and self._find(entries.windowless(depth)))

    def _resumable(self, copy: Copy, entries: _Entries, end: int) -> int:
        """The deepest point up to `end` for which the other groups' units are there."""

        def missing(group: int) -> int:
            entry = entries.page if group == WINDOW else entries.state
            return next(
                (at for at in reversed(self._needs(group, copy.first_page, end)) if not self._find(entry(at))), 0
            )

        while gap := max(map(missing, copy.units), default=0):
            end = gap - 1
        return end

    async def _fetch_pages(self, copy: Copy, entries: _Entries, end: int) -> list[int]:
        """Gives the flags of those before the first that is gone or damaged."""
        pool, depths, flags = self._pools[FULL], range(copy.first_page + 1, end + 1), list[int]()
        if not pool.width:
            return [0] * len(depths)
        kinds = await _on(self._reader, lambda: [self._is_windowless(entries, depth) for depth in depths])
        for windowless, run in itertools.groupby(kinds):
            part = slice(len(flags), len(flags) + len(list(run)))
            wanted = list(map(entries.windowless if windowless else entries.page, depths[part]))
            flags += await self._fetch_into(FULL, copy.pages[part], wanted, whole=not windowless)
            if len(flags) < part.stop:
                break
        return flags

    async def _fetch_units(self, copy: Copy, entries: _Entries, end: int) -> bool:
        """False if one is gone or damaged. The state comes last, so that a miss leaves it alone."""
        short = copy.first_page + len(copy.pages) - end
        for group, targets in sorted(copy.units.items()):
            depths = self._needs(group, copy.first_page, end)
            wanted = list(map(entries.page if group == WINDOW else entries.state, depths))
            ids = [targets[depth + short] for depth in depths]
            if len(await self._fetch_into(group, ids, wanted, whole=group == WINDOW)) < len(ids):
                return False
        return True

    async def _fetch_into(self, group: int, ids: list[int], entries: list[Entry], *, whole: bool) -> list[int]:
        """Gives the flags of those that it could read. With `whole`, the entries are whole pages."""
        pool, flags = self._pools[group], list[int]()
        source = self._whole if whole else pool
        for part in slices(len(ids), source.at_once):
            records = source.buffer(len(ids[part]))
            found = await _on(self._reader, self._read, entries[part], records)
            await pool.write(ids[part][: len(found)], self._whole.part(records, group) if whole else records)
            flags += found
            if len(found) < len(records):
                break
        return flags

    def _read(self, entries: Sequence[Entry], records: Records) -> list[int]:
        found = []
        for entry, record in zip(map(self._find, entries), records, strict=True):
            if entry is None or (flags := self._store.read(entry.key, record)) is None:
                break
            self._store.touch(entry)
            found.append(flags)
        return found


async def _on(thread: ThreadPoolExecutor, job: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(thread, job, *arguments)
