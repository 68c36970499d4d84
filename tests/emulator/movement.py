"""Moving values between registers, lanes and memory."""

import numpy as np

from emulator.arithmetic import compute
from emulator.machine import decodes
from emulator.memory import WINDOWS, Fault
from emulator.values import BITS, LANES, TYPES, address, elements, reader, types, writer


def _space(instruction):
    named = (word.partition("::")[0] for word in instruction.words)
    return next((word for word in named if word in ("global", *WINDOWS)), None)


def locate(warp, space, addresses):
    """The region that the active lanes address, and their addresses in it."""
    addresses = addresses[warp.mask]
    if space is None:
        space = next((name for name, start in WINDOWS.items() if addresses[0] >> 56 == start >> 56), "global")
        addresses = addresses - WINDOWS.get(space, 0)
    if space == "local":
        return warp.local, addresses + LANES[warp.mask] * warp.block.local_bytes
    if space == "global":
        return warp.block.memory.region(addresses[0]), addresses
    return warp.block.shared if space == "shared" else warp.block.parameters, addresses


@decodes("mov")
def move(instruction):
    (target, source), kind = instruction.operands, types(instruction)[0]
    targets, sources = elements(target), elements(source)
    size = np.dtype(TYPES[kind]).itemsize
    reads = [reader(instruction, x, kind if len(sources) == 1 else f"b{8 * size // len(sources)}") for x in sources]
    writes = [writer(instruction, x) for x in targets]

    def action(warp):
        if warp.full and target in warp.registers.widths and source in warp.registers.widths:
            warp.registers[target] = warp.registers[source]  # also an accumulator that is still in flight
        elif len(reads) == len(writes):
            writes[0](warp, reads[0](warp))
        else:
            parts = np.stack([read(warp) for read in reads], 1).view(BITS[size // len(writes)])
            for write, part in zip(writes, parts.T.copy(), strict=True):
                write(warp, part)

    return action


@decodes("cvta")
def convert_address(instruction):
    start = np.uint64(WINDOWS.get(_space(instruction), 0))
    return compute(instruction, lambda a: a - start if "to" in instruction.words else a + start, "u64")


@decodes("ld")
def load(instruction):
    writes = [writer(instruction, x) for x in elements(instruction.operands[0])]
    where, space = address(instruction, instruction.operands[1]), _space(instruction)
    dtype = np.dtype(TYPES[types(instruction)[0]])

    def action(warp):
        region, addresses = locate(warp, space, where(warp))
        values = np.zeros((len(writes), 32), dtype)
        values[:, warp.mask] = region.read(addresses, len(writes) * dtype.itemsize).view(dtype).T
        for write, value in zip(writes, values, strict=True):
            write(warp, value)

    return action


@decodes("st")
def store(instruction):
    reads = [reader(instruction, x, types(instruction)[0]) for x in elements(instruction.operands[1])]
    where, space = address(instruction, instruction.operands[0]), _space(instruction)

    def action(warp):
        region, addresses = locate(warp, space, where(warp))
        region.write(addresses, np.stack([read(warp) for read in reads], 1)[warp.mask].view(np.uint8))

    return action


@decodes("atom")
def atomic_add(instruction):
    assert "add" in instruction.words, instruction.text
    write, read = writer(instruction, instruction.operands[0]), reader(instruction, instruction.operands[2], "u32")
    where, space = address(instruction, instruction.operands[1]), _space(instruction)

    def action(warp):
        (region, addresses), old = locate(warp, space, where(warp)), np.zeros(32, np.uint32)
        for lane, place in zip(LANES[warp.mask], addresses[:, None], strict=True):
            old[lane] = region.read(place, 4).view(np.uint32).item()
            region.write(place, (old + read(warp))[None, lane : lane + 1].view(np.uint8))
        write(warp, old)

    return action


@decodes("red.relaxed.gpu.global")
def keep_larger(instruction):
    assert instruction.words[-2:] == ["max", "s32"], instruction.text
    where, read = address(instruction, instruction.operands[0]), reader(instruction, instruction.operands[1], "s32")

    def action(warp):
        region, addresses = locate(warp, "global", where(warp))
        larger = np.maximum(region.read(addresses, 4).view(np.int32), read(warp)[warp.mask].max())
        region.write(addresses, larger.view(np.uint8))

    return action


@decodes("red.global.add.v4")
def add_vectors(instruction):
    assert instruction.words[-1] == "f32", instruction.text
    reads = [reader(instruction, x, "f32") for x in elements(instruction.operands[1])]
    where = address(instruction, instruction.operands[0])

    def action(warp):
        region, addresses = locate(warp, "global", where(warp))
        values = np.stack([read(warp) for read in reads], 1)[warp.mask]
        np.add.at(region.data.view(np.float32), region.places(addresses, 16)[:, ::4] // 4, values)

    return action


@decodes("shfl", collective=True)
def shuffle(instruction):
    mode = instruction.words[2]
    writes = [writer(instruction, x.strip()) for x in instruction.operands[0].split("|")]
    reads = [reader(instruction, x, "s32") for x in instruction.operands[1:4]]

    def action(warp):
        value, lane, control = (read(warp) for read in reads)
        lane, segment = lane & 31, control >> 8 & 31
        limit = LANES & segment | control & 31 & ~segment
        source = {"up": LANES - lane, "down": LANES + lane, "bfly": LANES ^ lane}.get(mode)
        source = LANES & segment | lane & ~segment if source is None else source
        valid = source >= limit if mode == "up" else source <= limit
        for write, result in zip(writes, (value[np.where(valid, source, LANES)], valid), strict=False):
            write(warp, result)

    return action


@decodes("vote", "redux", collective=True)
def reduce_lanes(instruction):
    kind = "pred" if instruction.words[0] == "vote" else types(instruction)[0]
    read, write = reader(instruction, instruction.operands[1], kind), writer(instruction, instruction.operands[0])
    mode = instruction.words[2]

    def action(warp):
        values = read(warp)[warp.mask]
        if mode == "ballot":
            result = (values << LANES[warp.mask]).sum().astype(np.uint32)
        else:
            result = getattr(values, "sum" if mode == "add" else mode)().astype(values.dtype)
        write(warp, np.full(32, result))

    return action


@decodes("elect", collective=True)
def elect(instruction):
    leader, chosen = (writer(instruction, x.strip()) for x in instruction.operands[0].split("|"))

    def action(warp):
        lane = warp.first(LANES)
        leader(warp, np.full(32, lane, np.uint32))
        chosen(warp, np.equal(LANES, lane))

    return action


@decodes("trap")
def trap(instruction):
    def action(warp):
        raise Fault("the kernel trapped")

    return action
