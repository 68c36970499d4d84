"""Runs sm_90a PTX on a CPU, a warp at a time, so that kernels with no interpreter are tested without a GPU.

It raises Fault on an access out of bounds or out of alignment, on a deadlock, and on an asynchronous copy or multiply
whose operands are touched too early. It knows nothing of time, and approximate instructions are exact in it.
"""

from emulator import arithmetic, clusters, copies, matrices, movement, synchronisation  # noqa: F401  (each adds instructions)
from emulator.copies import TensorMap
from emulator.machine import launch
from emulator.memory import Fault

__all__ = ["Fault", "TensorMap", "launch"]
