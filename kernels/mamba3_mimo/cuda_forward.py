"""The launches of forward.cu and scan.cu.

Where sequences and heads fill the GPU, there is one launch. Otherwise each sequence is cut into segments: one launch
finds what each adds to the state, a short scan joins those, and a third computes the outputs.
"""

import ctypes
import itertools
import operator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.devices import allocator
from runner.kernels.common.nvrtc import Launch, addresses, bound, launcher
from runner.kernels.common.plans import Run
from runner.kernels.mamba3_mimo.checks import TENSORS, by_name
from runner.kernels.mamba3_mimo.cuda_tools import expect_tiles, input_tiles, layer_macros, rows_like

FORWARD, SCAN = (Path(__file__).with_name(name) for name in ("forward.cu", "scan.cu"))
BY_ADDRESS = ("q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o", "D", "adt", "dt", "trap")
THREADS, BLOCKS_PER_SM, SHARED_BYTES = 128, 2, 113 * 1024
SHORTEST = 2  # chunks in a segment


class _Forward(ctypes.Structure):
    _fields_ = (("tensors", ctypes.c_void_p * 15), ("tokens", ctypes.c_int32), ("segments", ctypes.c_int32))


class _Scan(ctypes.Structure):
    _fields_ = (("tensors", ctypes.c_void_p * 6), ("segments", ctypes.c_int32))


def _segments(blocks: int, chunks: int, device: torch.device) -> int:
    """As many as fill the GPU once."""
    places = torch.cuda.get_device_properties(device).multi_processor_count * BLOCKS_PER_SM
    wanted = max(1, min(places // blocks, chunks // SHORTEST))
    return -(-chunks // -(-chunks // wanted))


def plan(*arguments: Any) -> Run:
    """Its arguments are TENSORS, the carry, cu_seqlens, tf32 and return_state."""
    *tensors, _, cu_seqlens, _, return_state = arguments
    x = by_name(tensors)
    expect_tiles(x)
    (B, S, R, _, N), (H, P), A, device = x["q"].shape, x["v"].shape[2:], x["angles"].shape[3], x["q"].device
    sequences, chunk = B if cu_seqlens is None else len(cu_seqlens) - 1, 64 // R
    walkers = sequences * H * -(-P // 64)
    if walkers >= 2**31:
        raise NotImplementedError("takes under 2^31 heads over all sequences")
    segments = _segments(walkers, -(-S // chunk), device)

    (keys, values), angles = input_tiles(x), (rows_like(1, 1, B * S, 2 * H * A), (1, 1, chunk, 64))

    def walk(outputs: bool) -> Any:
        macros = layer_macros(x, OUTPUTS=int(outputs), SHARED_BYTES=SHARED_BYTES)
        grid = {"blocks": walkers * segments, "threads": THREADS, "shared_bytes": SHARED_BYTES}
        return launcher(FORWARD, "mamba3_forward", macros, [keys, keys, values, values, angles], **grid, device=device)

    find_outputs = walk(True)
    if segments > 1:
        grid = {"blocks": sequences * H * -(-P * N // (4 * THREADS)), "threads": THREADS, "shared_bytes": 0}
        find_states, scan = walk(False), launcher(SCAN, "mamba3_scan", layer_macros(x), [], **grid, device=device)

    # Each segment's state, total angle and decay, one after another. Each starts at a multiple of 16 bytes.
    *starts, size = 0, *itertools.accumulate(sequences * segments * H * size for size in (P * N, A, 1))
    new_y, new_scratch = allocator((B, S, H, P), x["v"].dtype, device), allocator((size,), torch.float32, device)
    pick_tiles = operator.itemgetter(*map(TENSORS.index, ("q", "k", "v", "z" if "z" in x else "v", "angles")))
    pick_others = operator.itemgetter(*map(TENSORS.index, BY_ADDRESS), -1)

    def bind(scratch: int, y: int, final: int | None, total_angle: int | None, *pointers: Any) -> list[Launch]:
        tiles, given, ends = pick_tiles(pointers), pick_others(pointers), (pointers[-2], final, total_angle)
        if segments == 1:
            return [find_outputs(tiles, _Forward((*given, *ends, None, y), S, 1))]
        parts = [scratch + 4 * start for start in starts]
        return [
            find_states(tiles, _Forward((*given, None, *parts, None), S, segments)),
            scan((), _Scan((*parts, *ends), segments)),
            find_outputs(tiles, _Forward((*given, parts[0], None, None, None, y), S, segments)),
        ]

    def run(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        y, final, total_angle = new_y() if arguments[-1] is None else new_y().zero_(), None, None
        if return_state:
            final, total_angle = (y.new_empty(sequences, H, *shape, dtype=torch.float32) for shape in ((P, N), (A,)))
        scratch = new_scratch() if segments > 1 else None
        for launch in bound(bind, addresses(scratch, y, final, total_angle, *arguments)):
            launch()
        return y, final, total_angle

    return run
