"""The tensor cores, and the loads and stores that feed them."""

import functools
import re

import numpy as np

from emulator.copies import swizzled
from emulator.machine import decodes
from emulator.memory import Fault
from emulator.synchronisation import queue
from emulator.values import BITS, address, elements, reader, widen, writer

SIZES = {"e4m3": 1, "f16": 2, "bf16": 2, "tf32": 4}


class InFlight:
    """An accumulator's register while its multiply has not been waited for."""

    def __init__(self, value, done):
        self.value, self.done = value, done

    def view(self, dtype):
        if not self.done:
            raise Fault("an accumulator is read before wgmma.wait_group")
        return self.value.view(dtype)


def _left(registers, kind):
    """A 16-row operand from its four registers: upper and lower rows of the first half, then of the second."""
    parts = np.stack(registers).view(BITS[SIZES[kind]]).reshape(-1, 2, 8, 16 // SIZES[kind])
    return widen(np.ascontiguousarray(parts.transpose(1, 2, 0, 3)).reshape(16, -1), kind)


def _gather(registers):
    """An accumulator as [16, columns]."""
    return np.stack(registers).view(np.float32).reshape(-1, 2, 2, 8, 4).transpose(1, 3, 0, 4, 2).reshape(16, -1)


def _scatter(tile):
    return np.ascontiguousarray(tile.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3), np.float32).reshape(-1, 32)


@functools.lru_cache(maxsize=2048)
def _places(descriptor, first, rows, size, transposed):
    """The bytes of a shared operand's [rows, 32 bytes of the summed axis]."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[descriptor >> 62]
    row, depth = first + np.arange(rows)[:, None], np.arange(32 // size)
    if transposed:
        across, down = (stride, leading) if width == 16 else (leading, stride)
        offsets = row * size % width + row * size // width * across + depth % 8 * width + depth // 8 * down
    else:
        offsets = row % 8 * width + row // 8 * stride + depth * size % width + depth * size // width * leading
    return (swizzled(start + offsets, width)[..., None] + np.arange(size)).reshape(rows, 32).astype(np.int32)


@decodes("wgmma.mma_async", collective=True)
def warpgroup_multiply(instruction):
    """Each warp computes its own 16 rows."""
    columns, kind = int(re.search(r"m64n(\d+)", instruction.text)[1]), instruction.words[-1]
    targets, a, b, keep, *flags = instruction.operands
    targets, keep = elements(targets), reader(instruction, keep, "pred")
    assert flags[:2] == ["1", "1"] and instruction.words[-3] == "f32", instruction.text
    in_registers = a.startswith("{")
    turn_a, turn_b = (flag == "1" for flag in ["0", "0", *flags[2:]][-2:])
    a = [reader(instruction, x, "b32" if in_registers else "b64") for x in elements(a)]
    b = reader(instruction, b, "b64")

    def shared_operand(warp, descriptor, first, rows, transposed):
        places = _places(int(descriptor(warp)[0]), first, rows, SIZES[kind], transposed)
        if places.max() >= len(warp.block.shared.data):
            raise Fault("out of bounds: an operand ends beyond shared memory")
        data, unchanged = warp.block.shared.lend(places)
        queue(warp, "wgmma").open.append(unchanged)
        return widen(data.view(BITS[SIZES[kind]]), kind)

    def action(warp):
        if in_registers:
            left = _left([read(warp) for read in a], kind)
        else:
            left = shared_operand(warp, a[0], warp.index % 4 * 16, 16, turn_a)
        tile = left @ shared_operand(warp, b, 0, columns, turn_b).T
        if keep(warp)[0]:
            tile += _gather([getattr(x, "value", x) for x in map(warp.registers.__getitem__, targets)])
        done = []
        queue(warp, "wgmma").open.append(lambda: done.append(True))
        warp.registers.update(zip(targets, (InFlight(x, done) for x in _scatter(tile).view(np.uint32)), strict=True))

    return action


@decodes("mma.sync", collective=True)
def warp_multiply(instruction):
    kind, (targets, *sources) = instruction.words[-2], map(elements, instruction.operands)
    assert "m16n8" in instruction.text and instruction.words[-1] == "f32", instruction.text
    writes = [writer(instruction, x) for x in targets]
    reads = [[reader(instruction, x, "b32") for x in group] for group in sources]

    def action(warp):
        a, b, c = ([read(warp) for read in group] for group in reads)
        right = np.stack(b).view(BITS[SIZES[kind]]).reshape(len(b), 8, -1).transpose(1, 0, 2).reshape(8, -1)
        tile = _left(a, kind) @ widen(np.ascontiguousarray(right), kind).T + _gather(c)
        for write, value in zip(writes, _scatter(tile), strict=True):
            write(warp, value)

    return action


@decodes("ldmatrix", "stmatrix", collective=True)
def move_matrices(instruction):
    is_load = instruction.words[0] == "ldmatrix"
    names, where = elements(instruction.operands[not is_load]), address(instruction, instruction.operands[is_load])
    access = [writer(instruction, x) if is_load else reader(instruction, x, "b32") for x in names]

    def arranged(data):
        tiles = data.view(np.uint16).reshape(-1, 8, 8)
        return np.ascontiguousarray(tiles.transpose(0, 2, 1) if "trans" in instruction.words else tiles)

    def action(warp):
        rows, shared = where(warp)[: 8 * len(names)] % 2**32, warp.block.shared
        if not is_load:
            return shared.write(rows, arranged(np.stack([read(warp) for read in access])).view("B").reshape(-1, 16))
        for write, value in zip(access, arranged(shared.read(rows, 16)).reshape(-1, 64).view(np.uint32), strict=True):
            write(warp, value)
        return None

    return action
