"""Device memory that grows and shrinks in place. With no GPU, a model of the driver enforces its rules."""

import gc
import inspect
import itertools

import pytest
import torch
from cuda.bindings import driver

from ledgerserve.model_executor.backends.cuda.device import Gpu
from ledgerserve.model_executor.backends.cuda.regions import AddressRange

MIB = 2**20
GRANULE, BASE, OK = 2 * MIB, 2**46, driver.CUresult.CUDA_SUCCESS


class Card:
    def __init__(self, free):
        self.free, self.reserved, self.handles, self.mapped, self.usable = free, 0, {}, {}, set()
        self._numbers = itertools.count(1)

    def cuMemGetAllocationGranularity(self, prop, option):
        assert isinstance(option, driver.CUmemAllocationGranularity_flags)
        return OK, GRANULE

    def cuMemAddressReserve(self, size, alignment, addr, flags):
        assert size % GRANULE == alignment == addr == flags == 0
        self.reserved = size
        return OK, driver.CUdeviceptr(BASE)

    def cuMemCreate(self, size, prop, flags):
        assert size % GRANULE == flags == 0 and prop.type == driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        assert (prop.location.type, prop.location.id) == (driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 3)
        if size > self.free:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self.free -= size
        self.handles[number := next(self._numbers)] = size
        return OK, driver.CUmemGenericAllocationHandle(number)

    def cuMemMap(self, ptr, size, offset, handle, flags):
        assert ptr % GRANULE == offset == flags == 0 and size == self.handles[int(handle)]
        assert ptr == BASE + sum(self.mapped.values()) and ptr + size <= BASE + self.reserved
        self.mapped[ptr] = size
        return (OK,)

    def cuMemRelease(self, handle):
        del self.handles[int(handle)]
        return (OK,)

    def cuMemSetAccess(self, ptr, size, desc, count):
        assert self.mapped[ptr] == size and len(desc) == count == 1 and desc[0].location.id == 3
        assert desc[0].flags == driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self.usable.add(ptr)
        return (OK,)

    def cuMemUnmap(self, ptr, size):
        assert self.mapped.pop(ptr) == size and not self.handles
        self.usable.remove(ptr)
        self.free += size
        return (OK,)

    def cuMemAddressFree(self, ptr, size):
        assert (ptr, size) == (BASE, self.reserved) and not self.mapped
        self.reserved = 0
        return (OK,)


def test_an_address_range_keeps_the_drivers_rules_and_gives_everything_back(monkeypatch):
    card = Card(100 * MIB)
    for name in (name for name in dir(card) if name.startswith("cu")):
        assert list(inspect.signature(getattr(driver, name)).parameters) == list(
            inspect.signature(getattr(card, name)).parameters
        )
        monkeypatch.setattr(driver, name, getattr(card, name))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    addresses = AddressRange(3, 201 * MIB)
    for size, backed_mib in ((1, 2), (41 * MIB, 42), (19 * MIB, 34), (18 * MIB, 18), (0, 0), (3 * MIB, 4)):
        addresses.back(size)
        assert addresses.backed == backed_mib * MIB == 100 * MIB - card.free and card.usable == set(card.mapped)
    for size in (150 * MIB, 203 * MIB):
        with pytest.raises(MemoryError):
            addresses.back(size)
        assert addresses.backed == 4 * MIB == 100 * MIB - card.free
    del addresses
    gc.collect()
    assert (card.free, card.reserved) == (100 * MIB, 0)


@pytest.mark.gpu
def test_a_region_shrinks_and_grows_under_a_graph():
    gpu = Gpu(0)
    region = gpu.region()
    region.resize(512 * MIB)
    region.bytes[: region.size].fill_(1)
    (replay,) = gpu.capture([lambda: region.bytes[:8].add_(1)])
    free = gpu.free_bytes()
    region.resize(MIB)
    assert gpu.free_bytes() - free >= 490 * MIB
    region.resize(64 * MIB)
    assert replay().tolist() == [2] * 8
