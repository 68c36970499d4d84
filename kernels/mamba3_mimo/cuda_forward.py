"""The launches of forward.cu and scan.cu.

Where sequences and heads fill the GPU, there is one launch. Otherwise each sequence is cut into segments: one launch
finds what each adds to the state, a short scan joins those, and a third computes the outputs.
"""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.nvrtc import launcher
from runner.kernels.common.plans import Run
from runner.kernels.mamba3_mimo.checks import by_name
from runner.kernels.mamba3_mimo.cuda_tools import addresses, expect_tiles, input_tiles, layer_macros, rows_like
from runner.kernels.mamba3_mimo.operands import new_like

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

    def run(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        *tensors, carry, cu_seqlens = arguments
        x = by_name(tensors)
        y, new = new_like(x["v"], cu_seqlens is not None), x["dt"].new_empty
        final, total_angle = (new(sequences, H, P, N), new(sequences, H, A)) if return_state else (None, None)
        tiles = addresses(x["q"], x["k"], x["v"], x.get("z", x["v"]), x["angles"])
        given = addresses(*map(x.get, BY_ADDRESS), cu_seqlens)
        if segments == 1:
            find_outputs(tiles, _Forward((*given, *addresses(carry, final, total_angle, None, y)), S, 1))
            return y, final, total_angle
        scratch = [new(sequences * segments * H * size) for size in (P * N, A, 1)]
        find_states(tiles, _Forward((*given, *addresses(None, *scratch, None)), S, segments))
        scan((), _Scan(addresses(*scratch, carry, final, total_angle), segments))
        find_outputs(tiles, _Forward((*given, *addresses(scratch[0], None, None, None, y)), S, segments))
        return y, final, total_angle

    return run
