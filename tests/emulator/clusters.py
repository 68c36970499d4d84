"""What reaches another block of the cluster. Such an address has that block's rank, plus one, in its top byte."""

import numpy as np

from emulator.arithmetic import compute
from emulator.machine import decodes
from emulator.memory import POISON, Fault
from emulator.synchronisation import barrier_at
from emulator.values import address, elements, reader


@decodes("mapa")
def map_address(instruction):
    return compute(instruction, lambda place, rank: place + (rank + 1 << 24), "u32")


def _there(warp, addresses):
    block = warp.block.cluster[(warp.first(addresses) >> 24) - 1]
    if not block.live:
        raise Fault("the other block has ended")
    return block, addresses[warp.mask] % 2**24


@decodes("barrier.cluster", collective=True)
def cluster_barrier(instruction):
    def action(warp):
        if "wait" in instruction.words:
            return lambda: all(block.arrived >= block.live for block in warp.block.cluster)
        warp.block.arrived, warp.block.events = warp.block.arrived + 1, warp.block.events + 1
        return None

    return action


@decodes("mbarrier.arrive.shared::cluster")
def arrive(instruction):
    where = address(instruction, instruction.operands[1])

    def action(warp):
        block, places = _there(warp, where(warp))
        for place in places.tolist():
            barrier_at(block, place).change(1)

    return action


@decodes("st.async")
def store(instruction):
    target, signal = (address(instruction, x) for x in instruction.operands[::2])
    reads = [reader(instruction, x, "b32") for x in elements(instruction.operands[1])]

    def action(warp):
        block, addresses = _there(warp, target(warp))
        data = np.stack([read(warp) for read in reads], 1)[warp.mask].view(np.uint8)
        places = block.shared.places(addresses, data.shape[1])
        block.shared.data[places] = POISON

        def land():
            block.shared.data[places] = data
            return data.size

        barrier_at(block, _there(warp, signal(warp))[1][0].item()).copies.append(land)
        block.events += 1

    return action
