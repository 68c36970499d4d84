"""Address spaces, with their bounds."""

import ctypes

import numpy as np

POISON = 0xFF
WINDOWS = {"shared": 1 << 56, "param": 2 << 56, "local": 3 << 56}  # where each lies among generic addresses


class Fault(Exception):
    """The kernel did what a GPU forbids, or leaves undefined."""


class Region:
    def __init__(self, name, data, start=0):
        self.name, self.data, self.start = name, data, start

    def places(self, addresses, size):
        """The index of each byte of each access."""
        offsets = addresses - self.start
        if offsets.size and (offsets.min() < 0 or offsets.max() + size > len(self.data)):
            raise Fault(f"out of bounds: bytes {offsets.min()} to {offsets.max() + size} of {self.name}")
        if (addresses % size).any():
            raise Fault(f"a {size}-byte access to {self.name} is misaligned")
        return offsets[..., None] + np.arange(size)

    def read(self, addresses, size):
        return self.data[self.places(addresses, size)]

    def write(self, addresses, data):
        self.data[self.places(addresses, data.shape[-1])] = data


class Shared(Region):
    """It remembers plain stores until a proxy fence, before which the asynchronous units need not see them."""

    def __init__(self, size):
        super().__init__("shared memory", np.full(size, POISON, np.uint8))
        self.unfenced = np.zeros(size, bool)

    def write(self, addresses, data):
        places = self.places(addresses, data.shape[-1])
        self.data[places], self.unfenced[places] = data, True

    def lend(self, places):
        """For an asynchronous reader: the bytes, and a check to make when it is known to have finished."""
        if self.unfenced[places].any():
            raise Fault("an asynchronous unit reads stores to shared memory with no fence.proxy.async between")
        seen = self.data[places]

        def unchanged():
            if not np.array_equal(self.data[places], seen):
                raise Fault("shared memory was overwritten while an asynchronous unit could still be reading it")

        return seen, unchanged


class Global:
    """The storages of the tensors that a launch may touch, at their own addresses."""

    def __init__(self, tensors):
        self.regions = []
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if size := storage.nbytes():
                data = np.frombuffer((ctypes.c_uint8 * size).from_address(storage.data_ptr()), np.uint8)
                self.regions.append(Region(f"a storage of {size} bytes", data, storage.data_ptr()))

    def region(self, address):
        for region in self.regions:
            if 0 <= address - region.start < len(region.data):
                return region
        raise Fault(f"out of bounds: no tensor holds address {address:#x}")
