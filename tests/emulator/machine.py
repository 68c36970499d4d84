"""Blocks and warps. A warp runs until it has to wait, which is the schedule that a missing barrier likes least."""

import itertools

import numpy as np

from emulator.memory import POISON, Fault, Global, Region, Shared
from emulator.ptx import parse
from emulator.values import BITS, LANES, reader

DECODERS = {}
COLLECTIVES = set()
SHARED_MEMORY = 227 * 1024


def decodes(*opcodes, collective=False):
    """Registers a function from an instruction to its action. An action may return a condition to wait for."""

    def register(decoder):
        DECODERS.update(dict.fromkeys(opcodes, decoder))
        COLLECTIVES.update(opcodes if collective else ())
        return decoder

    return register


def _decode(instruction):
    guard = instruction.guard and reader(instruction, instruction.guard, "pred")
    words = instruction.words
    if words[0] in ("bra", "ret", "exit"):
        target = instruction.kernel.labels[instruction.operands[0]] if words[0] == "bra" else -1
        return guard, None, target, False
    for opcode in (".".join(words[:count]) for count in (4, 3, 2, 1)):
        if opcode in DECODERS:
            return guard, DECODERS[opcode](instruction), None, opcode in COLLECTIVES
    raise AssertionError(f"the emulator lacks {instruction.text}")


class Registers(dict):
    def __init__(self, widths):
        self.widths = widths

    def __missing__(self, name):
        return np.full(32, -1).astype(BITS[self.widths[name]])


class Warp:
    def __init__(self, block, index):
        self.block, self.index, self.code = block, index, block.kernel.code
        self.registers = Registers(block.kernel.widths)
        special = {"%laneid": LANES, "%warpid": index, "%tid.x": 32 * index + LANES, "%tid.y": 0, "%tid.z": 0}
        self.registers |= {name: np.full(32, value, np.uint32) for name, value in (special | block.special).items()}
        self.local = Region("local memory", np.full(32 * block.local_bytes, POISON, np.uint8))
        self.queues = {}  # of asynchronous work, by kind
        self.mask, self.full = LANES >= 0, True

    def first(self, values):
        return values[self.mask][0].item()

    def run(self):
        """Yields whenever it waits. Lanes that have parted run lowest address first, and meet at collectives."""
        paths, parked = {0: LANES >= 0}, set()
        while paths:
            place = min(paths.keys() - parked or paths)
            forced, mask = place in parked, paths.pop(place)
            parked.discard(place)
            whole = bool(mask.all())
            while True:
                instruction = self.code[place]
                guard, action, target, collective = instruction.step = instruction.step or _decode(instruction)
                if collective and paths and not forced:
                    paths[place] = mask
                    parked.add(place)
                    break
                self.mask, self.full = (mask, whole) if guard is None else (on := mask & guard(self), bool(on.all()))
                place += 1
                if action is None:
                    onward = {place: mask & ~self.mask}
                    onward[target] = onward.get(target, False) | self.mask
                elif self.full or self.mask.any():
                    try:
                        condition = action(self)
                        while condition and not condition():
                            yield instruction.text
                    except Fault as fault:
                        raise Fault(f"{fault}: warp {self.index} at `{instruction.text[:120]}`") from None
                if action is None or paths:
                    for where, lanes in (onward if action is None else {place: mask}).items():
                        if 0 <= where < len(self.code) and lanes.any():
                            paths[where] = paths.get(where, False) | lanes
                    break


class Block:
    def __init__(self, kernel, index, grid, threads, dynamic_bytes, arguments, memory):
        self.kernel, self.memory = kernel, memory
        self.special = {"%ntid.x": threads, "%ntid.y": 1, "%ntid.z": 1}
        for axis, place, size in zip("xyz", index, grid, strict=True):
            self.special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": size}
        self.addresses, ends = {}, {"param": 0, "shared": 0, "local": 0}
        for name, variable in sorted(kernel.variables.items(), key=lambda item: not item[1].size):
            self.addresses[name] = -(-ends[variable.space] // variable.align) * variable.align
            ends[variable.space] = self.addresses[name] + variable.size
        if ends["shared"] + dynamic_bytes > SHARED_MEMORY:
            raise Fault(f"a block asks for {ends['shared'] + dynamic_bytes} bytes of shared memory")
        self.shared, self.local_bytes = Shared(ends["shared"] + dynamic_bytes), -(-ends["local"] // 16) * 16
        self.parameters = Region("the parameters", np.zeros(ends["param"], np.uint8))
        self.maps = {}
        for name, argument in zip(kernel.parameters, arguments, strict=True):
            start, size = self.addresses[name], kernel.variables[name].size
            if isinstance(argument, int):
                argument = (argument % 256**size).to_bytes(size, "little")
            if isinstance(argument, bytes):
                self.parameters.data[start : start + size] = np.frombuffer(argument[:size], np.uint8)
            else:
                self.maps[start] = argument
        self.barriers, self.meetings, self.events = {}, {}, 0
        self.live = threads // 32
        self.cluster, self.arrived = [self], 0  # warps at the cluster's barrier, which is met once


def _run(cluster, backwards):
    members = [(block, index) for block in cluster for index in range(block.live)]
    warps = {member: Warp(*member).run() for member in members[:: -1 if backwards else 1]}
    idle = 0
    while warps:
        before, waits = sum(block.events for block in cluster), []
        for (block, index), warp in list(warps.items()):
            if waiting := next(warp, None):
                waits.append((index, waiting))
            else:
                del warps[block, index]
                block.live, block.events = block.live - 1, block.events + 1
        idle = idle + 1 if sum(block.events for block in cluster) == before else 0
        if idle > 2:
            raise Fault(f"deadlock: {waits}")


def launch(ptx, name, grid, threads, dynamic_bytes, arguments, tensors, cluster_size=1):
    """Arguments are whole numbers, bytes or TensorMaps. Every other cluster runs its warps in reverse order."""
    kernel, memory, grid = parse(ptx)[name], Global(tensors), (*grid, 1, 1)[:3]
    if not all(grid) or max(grid[1:]) >= 2**16 or grid[0] % cluster_size:
        raise Fault(f"a grid of {grid} cannot be launched")
    with np.errstate(all="ignore"):
        for number, (x, y, z) in enumerate(itertools.product(range(0, grid[0], cluster_size), *map(range, grid[1:]))):
            places = ((x + rank, y, z) for rank in range(cluster_size))
            cluster = [Block(kernel, place, grid, threads, dynamic_bytes, arguments, memory) for place in places]
            for rank, block in enumerate(cluster):
                block.cluster, block.special["%cluster_ctarank"] = cluster, rank
            _run(cluster, backwards=number % 2 == 1)
