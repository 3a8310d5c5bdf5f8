"""The disk tier: an entry for each page and each state, under the key of the prefix that it ends."""

import asyncio
import hashlib
import itertools
import logging
import shlex
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.disk_store import DiskStore, Entry, has_entries, stored_bytes
from ledgerserve.kv_transfer.migration import Install, read_note, this_install
from ledgerserve.kv_transfer.records import CopyError, Pool, Records, deadline, prefix_keys, slices
from ledgerserve.protocol.copies import TIER_TIMEOUT_S, Copy, CopyDone
from ledgerserve.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_FOLDER, DEFAULT_CAP_BYTES = "~/.cache/ledgerserve/kv", 16 * 2**30
TIMEOUT_S = TIER_TIMEOUT_S
DRAFTED = 1  # The flag of a page that holds the draft's KV.
_TOO_SLOW = f"The storage tier did not finish a copy in {TIMEOUT_S:g} s."


class DiskTier:
    """Its threads touch only buffers, so a disk that hangs cannot keep a copy from ending."""

    def __init__(self, config: Config, backend: str, pages: Pool, states: Pool) -> None:
        # Each stands for all that KV depends on, besides salt and tokens. New entries go under the first.
        self.roots: list[bytes] = []
        self.warnings: list[str] = []
        self.read_only = self.has_old_entries = False
        self._page_size, self._pages, self._states = config.page_size, pages, states
        cap, least = (
            config.hicache_storage_size or DEFAULT_CAP_BYTES,
            sum(stored_bytes(p.width) for p in (pages, states)),
        )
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
        pages, states = self._entries(copy)
        try:
            async with deadline(TIMEOUT_S, _TOO_SLOW):
                moved = await self._store_new(self._pages, copy.pages, pages) if self._pages.width else 0
                # A stage without recurrent layers stores empty states, so that its fetches end where the others' do.
                moved += await self._store_new(self._states, [*copy.states.values()], [*map(states, copy.states)])
        except CopyError as error:
            if not self._failing:
                logger.warning("%s Requests go on without it.", error)
            self._failing = True
            raise
        self._failing = self._failing and not moved
        return CopyDone(id=copy.id, kind=copy.kind, pages=len(copy.pages), moved_bytes=moved)

    async def fetch(self, copy: Copy) -> CopyDone:
        pages, states = self._entries(copy)
        async with deadline(TIMEOUT_S, _TOO_SLOW):
            count = await _on(self._reader, lambda: self._count_present(pages))
            ends = [states(copy.first_page + index + 1) for index in range(count if copy.states else 0)]
            if copy.states:
                count = await _on(self._reader, lambda: self._count_resumable(ends))
            flags = await self._fetch_pages(copy.pages[:count], pages[:count])
            count = len(flags)
            for slot in copy.states.values():
                count = await self._fetch_state(slot, ends[:count])
        drafted = sum(1 for _ in itertools.takewhile(lambda flag: flag & DRAFTED, flags[:count]))
        moved = count * self._pages.width + bool(count) * len(copy.states) * self._states.width
        return CopyDone(id=copy.id, kind=copy.kind, pages=count, drafted=copy.first_page + drafted, moved_bytes=moved)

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

    def _entries(self, copy: Copy) -> tuple[list[Entry], Callable[[int], Entry]]:
        """Those of the copy's pages, and that of the state at any depth."""
        chains = (prefix_keys(root, copy.salt, copy.tokens, self._page_size) for root in self.roots)
        keys, now_ns = list(zip(*chains, strict=True)), time.time_ns()

        def entry(keys: Sequence[bytes], depth: int, flags: int = 0) -> Entry:
            # A page is useless without those before it, so the deeper is evicted first.
            return Entry(keys[0], now_ns - 1000 * depth, flags, keys[1:])

        depths = range(copy.first_page + 1, len(keys))
        pages = [entry(keys[depth], depth, DRAFTED * (depth <= copy.drafted)) for depth in depths]
        return pages, lambda depth: entry([hashlib.sha256(key + b"state").digest() for key in keys[depth]], depth)

    def _find(self, entry: Entry) -> Entry | None:
        """The entry under the first of its keys that is there."""
        return next((entry._replace(key=key) for key in (entry.key, *entry.old_keys) if self._store.expect(key)), None)

    async def _store_new(self, pool: Pool, ids: list[int], entries: list[Entry]) -> int:
        """Gives the bytes written."""
        if not ids:
            return 0
        new = await _on(self._writer, lambda: [at for at, entry in enumerate(entries) if not self._renew(entry, pool)])
        for part in slices(len(new), pool.at_once):
            records = await pool.read([ids[at] for at in new[part]])
            await _on(self._writer, self._store.write, [entries[at] for at in new[part]], records)
        return len(new) * pool.width

    def _renew(self, entry: Entry, pool: Pool) -> bool:
        for key in (entry.key, *entry.old_keys):
            if (flags := self._store.flags(key, pool.width)) is not None and flags >= entry.flags:
                self._store.touch(entry._replace(key=key))
                return True
        return False

    def _count_present(self, pages: list[Entry]) -> int:
        missing = (at for at, entry in enumerate(pages) if not self._find(entry))
        return next(missing, len(pages)) if self._pages.width else len(pages)

    def _count_resumable(self, ends: list[Entry]) -> int:
        """How many pages lead up to the deepest of these states that is there."""
        counts = range(len(ends), 0, -1)
        return next((n for n in counts if self._find(ends[n - 1])), 0)

    async def _fetch_pages(self, ids: list[int], entries: list[Entry]) -> list[int]:
        """Gives the flags of those before the first that is gone or damaged."""
        if not self._pages.width:
            return [0] * len(ids)
        flags: list[int] = []
        for part in slices(len(ids), self._pages.at_once):
            records = self._pages.buffer(len(ids[part]))
            found = await _on(self._reader, self._read, entries[part], records)
            await self._pages.write(ids[part][: len(found)], records)
            flags += found
            if len(found) < len(records):
                break
        return flags

    async def _fetch_state(self, slot: int, ends: list[Entry]) -> int:
        """Takes the deepest that is sound, and gives the number of pages before it."""
        records = self._states.buffer(1)
        while count := await _on(self._reader, self._count_resumable, ends):
            if await _on(self._reader, self._read, ends[count - 1 : count], records):
                await self._states.write([slot], records)
                break
            ends = ends[: count - 1]
        return count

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
