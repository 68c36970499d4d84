"""How many blocks of a launch fit on an SM (streaming multiprocessor) at once, and which resource decides that."""

import math
from dataclasses import dataclass

from runner.plan.trees import Tree

WARP = 32
PARTITIONS = 4  # of an SM. Each has a quarter of its registers, and holds whole warps
REGISTER_STEP, SHARED_STEP = 256, 128  # a warp's registers, and a block's bytes, are given out in these


@dataclass(frozen=True)
class Limits:
    """What one SM has."""

    sms: int  # on the device
    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_bytes: int  # of shared memory, that the driver takes for each block


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def occupancy(launch: Tree, limits: Limits) -> Tree:
    """The share of an SM's warps that could be resident, what limits it, and how often the grid fills the device."""
    warps = _round_up(math.prod(launch["block"]), WARP) // WARP
    registers = _round_up(max(launch["registers"], 1) * WARP, REGISTER_STEP)
    shared = _round_up(launch["shared_bytes"] + limits.reserved_bytes, SHARED_STEP)
    fitting = {
        "warps": limits.threads // WARP // warps,
        "blocks": limits.blocks,
        "registers": limits.registers // PARTITIONS // registers * PARTITIONS // warps,
        "shared memory": limits.shared_bytes // max(shared, 1),
    }
    blocks = max(min(fitting.values()), 1)
    return {
        "occupancy": blocks * warps * WARP / limits.threads,
        "limiter": min(fitting, key=fitting.__getitem__),
        "waves": math.prod(launch["grid"]) / (blocks * limits.sms),
    }
