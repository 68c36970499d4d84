"""Asynchronous copies. A copy's target holds poison from its start until it is waited for."""

import math
from dataclasses import dataclass

import numpy as np

from emulator.machine import decodes
from emulator.memory import POISON, WINDOWS, Fault
from emulator.ptx import split
from emulator.synchronisation import barrier_at, queue
from emulator.values import address, elements, reader


def swizzled(addresses, width):
    """`width` is the span of the pattern in bytes: 128, 64, 32, or 16 for none."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4


@dataclass(frozen=True)
class TensorMap:
    """What TMA knows of a tensor. The innermost axis comes first, and strides are in bytes."""

    start: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int

    def __post_init__(self):
        row = self.box[0] * self.strides[0]
        aligned = not any(x % 16 for x in (self.start, row, *self.strides[1:]))
        if not aligned or max(self.box) > 256 or 16 < self.swizzle < row or not all(self.sizes):
            raise Fault(f"the driver would refuse {self}")

    def places(self, corner, target):
        """For each element of a box: its global address, whether it is inside the tensor, and its shared address."""
        axes = np.meshgrid(*(first + np.arange(n) for first, n in zip(corner, self.box, strict=True)), indexing="ij")
        axes = [axis.flatten("F") for axis in axes]
        inside = np.all([(axis >= 0) & (axis < size) for axis, size in zip(axes, self.sizes, strict=True)], 0)
        there = self.start + sum(axis * stride for axis, stride in zip(axes, self.strides, strict=True))
        if target % 128:
            raise Fault("TMA needs shared memory aligned to 128 bytes")
        return there, inside, swizzled(target + self.strides[0] * np.arange(math.prod(self.box)), self.swizzle)


def _land_later(warp, signal, places, data):
    block = warp.block
    block.shared.data[places], block.shared.unfenced[places] = POISON, False

    def land():
        block.shared.data[places] = data
        return data.size

    barrier_at(block, warp.first(signal(warp))).copies.append(land)
    block.events += 1


@decodes("cp.async.bulk.tensor")
def tensor_copy(instruction):
    is_load = instruction.words[5].startswith("shared")
    operands = instruction.operands
    name, corner = split(operands[is_load][1:-1])
    descriptor, shared = address(instruction, name), address(instruction, operands[not is_load])
    corner = [reader(instruction, x, "s32") for x in elements(corner)]
    signal = address(instruction, operands[2]) if is_load else None

    def action(warp):
        if warp.mask.sum() > 1:
            raise Fault("several lanes start the same tensor copy")
        block = warp.block
        tensor = block.maps[warp.first(descriptor(warp)) % WINDOWS["shared"]]
        there, inside, here = tensor.places([warp.first(read(warp)) for read in corner], warp.first(shared(warp)))
        size, region = tensor.strides[0], block.memory.region(tensor.start)
        places = block.shared.places(here, size)
        if not is_load:
            data, unchanged = block.shared.lend(places)
            region.write(there[inside], data[inside])
            queue(warp, "bulk").open.append(unchanged)
            return
        data = np.zeros(places.shape, np.uint8)
        data[inside] = region.read(there[inside], size)
        _land_later(warp, signal, places, data)

    return action


def _run_of(region, start, size):
    return region.places(start + np.arange(0, size, 16), 16).ravel()


@decodes("cp.async.bulk", "cp.reduce.async.bulk")
def bulk_copy(instruction):
    """A run of bytes into shared memory, or a run of fp32 from there, added to global memory."""
    is_load = "reduce" not in instruction.words
    assert instruction.words[3].startswith("shared") if is_load else instruction.words[-2:] == ["add", "f32"]
    target, source, *signal = (address(instruction, x) for x in instruction.operands if x.startswith("["))
    size = reader(instruction, instruction.operands[2], "u32")

    def action(warp):
        if warp.mask.sum() > 1:
            raise Fault("several lanes start the same bulk copy")
        block, count = warp.block, warp.first(size(warp))
        here, there = (warp.first(x(warp)) for x in ((target, source) if is_load else (source, target)))
        region = block.memory.region(there)
        here, there = _run_of(block.shared, here, count), _run_of(region, there, count)
        if is_load:
            return _land_later(warp, signal[0], here, region.data[there])
        data, unchanged = block.shared.lend(here)
        region.data[there] = (region.data[there].view(np.float32) + data.view(np.float32)).view(np.uint8)
        return queue(warp, "bulk").open.append(unchanged)

    return action


@decodes("cp.async.cg", "cp.async.ca")
def plain_copy(instruction):
    target, source = (address(instruction, x) for x in instruction.operands[:2])
    size, wanted = int(instruction.operands[2], 0), reader(instruction, instruction.operands[:4][-1], "u32")

    def action(warp):
        shared = warp.block.shared
        places, sources = shared.places(target(warp)[warp.mask], size), source(warp)[warp.mask]
        data, sizes = np.zeros(places.shape, np.uint8), wanted(warp)[warp.mask]
        if (reads := sizes > 0).any():
            data[reads] = warp.block.memory.region(sources[reads][0]).read(sources[reads], size)
        data[np.arange(size) >= sizes[:, None]] = 0
        shared.data[places], shared.unfenced[places] = POISON, False
        queue(warp, "copy").open.append(lambda: shared.data.__setitem__(places, data))

    return action


@decodes("cp.async.bulk.prefetch")
def bulk_prefetch(instruction):
    if "tensor" in instruction.words:  # its descriptor keeps it in bounds
        return lambda warp: None
    source, size = address(instruction, instruction.operands[0]), reader(instruction, instruction.operands[1], "u32")

    def action(warp):
        start, count = warp.first(source(warp)), warp.first(size(warp))
        warp.block.memory.region(start).places(np.array([start, start + count - 16]), 16)

    return action
