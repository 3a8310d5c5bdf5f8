"""Which adapter each name stands for. Schedulers know none of it: a sequence brings all that its worker needs.

A name and each open request hold the adapter's copy. So unloading waits for nothing, and changes no open request.
"""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from ledgerserve.config.lora import serves_an_adapter
from ledgerserve.config.settings import Config
from ledgerserve.controller.lora.store import AdapterStore, Read
from ledgerserve.protocol.adapters import AdapterRef, AdapterSource, LoadedAdapter, lora_is_off, unknown_adapter
from ledgerserve.protocol.errors import ConfigError, RequestError

logger = logging.getLogger(__name__)

MAX_ADAPTERS = 2**14


class AdapterRegistry:
    def __init__(self, config: Config, store: AdapterStore, read: Read) -> None:
        """`read` refuses what does not fit a slot."""
        self.loaded: dict[str, LoadedAdapter] = {}  # Replaced at each change, so that a status can hold it.
        self.on_unused: Callable[[bytes], None] = lambda digest: None  # Told of one that no longer needs its slot.
        self._config, self._store, self._read = config, store, read
        self._base_name = config.model_path if serves_an_adapter(config) else config.model_name
        self._copies: OrderedDict[str, AdapterRef] = OrderedDict()  # By name, the least recently used first.
        self._holders: Counter[AdapterRef] = Counter()
        self._reading_again = asyncio.Lock()

    async def load(self, source: AdapterSource, weights: str | None, *, in_place: bool = False) -> None:
        """`in_place` lets it take a name that is in use. Raises RequestError, and then nothing has changed."""
        self._check(source, in_place=in_place)
        try:
            ref = (await self._store.add(source, self._read, weights)).ref
        except ConfigError as error:
            raise RequestError(str(error), "lora_path") from error
        self.register(source, ref, in_place=in_place)
        logger.info("Loaded the adapter %r from %r.", source.lora_name, source.lora_path)

    def register(self, source: AdapterSource, ref: AdapterRef, *, in_place: bool = False) -> None:
        """Takes over a copy."""
        self._holders[ref] += 1
        try:
            self._check(source, in_place=in_place)
            self.loaded = self.loaded | {ref.name: LoadedAdapter(source, ref.digest, int(time.time()))}
            self._keep(ref)
        finally:
            self.release([ref])

    def unload(self, name: str) -> None:
        if name not in self.loaded:
            raise unknown_adapter(name, "lora_name") if self._config.enable_lora else lora_is_off("lora_name")
        self.loaded = {other: adapter for other, adapter in self.loaded.items() if other != name}
        self._drop_copy(name)
        logger.info("Unloaded the adapter %r.", name)

    async def hold(self, name: str) -> AdapterRef:
        """For a request, until it calls `release`."""
        while name not in self._copies:
            async with self._reading_again:
                if name not in self._copies:
                    await self._read_again(name)
        self._copies.move_to_end(name)
        self._holders[ref := self._copies[name]] += 1
        return ref

    def release(self, refs: Iterable[AdapterRef]) -> None:
        for ref in refs:
            self._holders[ref] -= 1
            if not self._holders[ref]:
                del self._holders[ref]
                self._store.remove(ref)
                if not any(other.digest == ref.digest and other.pinned >= ref.pinned for other in self._holders):
                    self.on_unused(ref.digest)

    def _check(self, source: AdapterSource, *, in_place: bool) -> None:
        name, slots = source.lora_name, self._config.max_loras_per_batch
        if not self._config.enable_lora:
            raise lora_is_off("lora_name")
        if name == self._base_name:
            raise RequestError(f"{name!r} is the base model's name. Give the adapter another.", "lora_name")
        if name in self.loaded and not in_place:
            message = f"An adapter named {name!r} is already loaded. Unload it, set `load_inplace`, or rename this."
            raise RequestError(message, "lora_name")
        if name not in self.loaded and len(self.loaded) >= MAX_ADAPTERS:
            raise RequestError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit. Unload some.", "lora_name")
        if source.pinned and sum(ref.pinned and ref.name != name for ref in self._copies.values()) >= slots - 1:
            raise RequestError(
                f"Pinning {name!r} would take the last of the {slots} slots, which is kept against starvation of the "
                "other adapters. Load it unpinned, or raise --max-loras-per-batch.",
                "pinned",
            )

    def _keep(self, ref: AdapterRef) -> None:
        """Makes it the copy of its name. Beyond --max-loaded-loras, the coldest name then loses its own."""
        self._holders[ref] += 1
        self._drop_copy(ref.name)
        self._copies[ref.name] = ref
        if len(self._copies) > (self._config.max_loaded_loras or MAX_ADAPTERS):
            self._drop_copy(next(name for name, copy in self._copies.items() if not copy.pinned))

    def _drop_copy(self, name: str) -> None:
        if name in self._copies:
            self.release([self._copies.pop(name)])

    async def _read_again(self, name: str) -> None:
        if (loaded := self.loaded.get(name)) is None:
            raise unknown_adapter(name, "lora_path")
        lost = f"The adapter {name!r} lost its copy to --max-loaded-loras, and must be loaded again."
        try:
            ref = (await self._store.add(loaded.source, self._read, None)).ref
        except ConfigError as error:
            raise RequestError(f"{lost} {error}", "lora_path") from error
        if self.loaded.get(name) is loaded and ref.digest == loaded.digest:
            self._keep(ref)
            return
        self._store.remove(ref)
        if self.loaded.get(name) is loaded:
            raise RequestError(f"{lost} {loaded.source.lora_path} holds other weights by now.", "lora_path")
