"""Memory for weights and pools, which grows and shrinks at its end while its addresses, and so graphs, stay valid."""

import weakref
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from ledgerserve.model_executor.backends.blocks import ALIGNMENT, Blocks
from ledgerserve.protocol.errors import ConfigError

_PIECE_BYTES = 16 * 2**20  # A piece can be given back only whole.


class Region:
    """`bytes` spans all that it can ever hold. Only the first `size` may be touched.

    Never print a pool on a GPU: its repr reads the last rows, and that illegal access spoils the process's context.
    """

    slack_bytes = 0  # The most that it takes beyond its size.

    def __init__(self, memory: Tensor) -> None:
        self.bytes, self.size, self.blocks = memory, 0, Blocks[Tensor]()

    @property
    def resident_bytes(self) -> int:
        return self.size

    def resize(self, size: int) -> None:
        """What stays keeps its content. What is added may hold anything."""
        if size > len(self.bytes):
            raise MemoryError(f"cannot hold {size} bytes")
        self.size = size

    def append(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The same calls after `resize(0)` give the same addresses."""
        size = torch.Size(shape).numel() * dtype.itemsize
        if (block := self.blocks.given(size)) is None:
            first = round_up(self.size, ALIGNMENT)
            self.resize(first + size)
            block = self.blocks.add(self.bytes[first : self.size])
        return block.view(dtype).view(shape)

    def rows(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """All of it, as so many rows of this shape as it can ever hold."""
        row_bytes = torch.Size(shape).numel() * dtype.itemsize
        return self.bytes[: len(self.bytes) // row_bytes * row_bytes].view(dtype).view(-1, *shape)


class MappedRegion(Region):
    slack_bytes = _PIECE_BYTES

    def __init__(self, device: torch.device, capacity: int) -> None:
        self._device, self._range = device, AddressRange(device.index, capacity)
        self._range.back(1)  # Torch asks the driver which device an address is on, and only a mapped one has any.
        super().__init__(torch.as_tensor(self._range, device=device))
        assert self.bytes.data_ptr() == self._range.address

    @property
    def resident_bytes(self) -> int:
        return self._range.backed

    def resize(self, size: int) -> None:
        if size < self.size:
            torch.cuda.synchronize(self._device)  # Unmapping does not wait for the kernels that use the memory.
        self._range.back(size)
        super().resize(size)


class AddressRange:
    """Reserved addresses, backed from the start by pieces of device memory. A tensor made of it keeps it alive."""

    def __init__(self, device_index: int, capacity: int) -> None:
        self._properties, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device_index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self._granule: int = _checked(driver.cuMemGetAllocationGranularity(self._properties, least))
        self._capacity = round_up(capacity, self._granule)
        self.address = int(_checked(driver.cuMemAddressReserve(self._capacity, 0, 0, 0)))
        self._ends = [0]  # Piece i runs from `_ends[i]` to `_ends[i + 1]`.
        self.__cuda_array_interface__ = {
            "shape": (self._capacity,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }
        weakref.finalize(self, _free, device_index, self.address, self._capacity, self._ends).atexit = False

    @property
    def backed(self) -> int:
        return self._ends[-1]

    def back(self, size: int) -> None:
        """Maps or unmaps pieces until just those that hold the first `size` bytes are left."""
        if size > self._capacity:
            raise MemoryError(f"cannot hold {size} bytes")
        _unmap_beyond(self.address, self._ends, size)
        before = self.backed
        try:
            while self.backed < size:
                self._add_piece(round_up(min(size - self.backed, _PIECE_BYTES), self._granule))
        except MemoryError:
            _unmap_beyond(self.address, self._ends, before)
            raise

    def _add_piece(self, size: int) -> None:
        address, handle = self.address + self.backed, _checked(driver.cuMemCreate(size, self._properties, 0))
        try:
            _checked(driver.cuMemMap(address, size, 0, handle, 0))
        finally:
            _checked(driver.cuMemRelease(handle))  # The mapping keeps the memory, and unmapping will free it.
        self._ends.append(self.backed + size)
        _checked(driver.cuMemSetAccess(address, size, [self._access], 1))


def _unmap_beyond(address: int, ends: list[int], size: int) -> None:
    while len(ends) > 1 and ends[-2] >= size:
        _checked(driver.cuMemUnmap(address + ends[-2], ends[-1] - ends[-2]))
        ends.pop()


def _free(device_index: int, address: int, capacity: int, ends: list[int]) -> None:
    torch.cuda.synchronize(device_index)
    _unmap_beyond(address, ends, 0)
    _checked(driver.cuMemAddressFree(address, capacity))


def _checked(reply: tuple[Any, ...]) -> Any:
    """A driver call gives its status, and then its result if it has one."""
    if reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if reply[0] == driver.CUresult.CUDA_ERROR_NOT_SUPPORTED:
        raise ConfigError(
            "This GPU's driver does not offer CUDA's virtual memory management. On a virtual GPU, turn on unified "
            "memory. Or use --device cpu."
        )
    if reply[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"The CUDA driver answered {reply[0].name}.")
    return reply[-1]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
