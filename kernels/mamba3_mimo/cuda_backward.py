"""The launches of states.cu and backward.cu, between the Triton kernels that prepare and finish the small tensors."""

import ctypes
from pathlib import Path
from typing import Any

from torch import Tensor

from runner.kernels.common.layouts import SHARED_MEMORY
from runner.kernels.common.nvrtc import addresses, launcher
from runner.kernels.common.plans import Run
from runner.kernels.mamba3_mimo.checks import TENSORS, by_name, count_sequences
from runner.kernels.mamba3_mimo.cuda_tools import expect_tiles, input_tiles, layer_macros, rows_like
from runner.kernels.mamba3_mimo.triton_layer import begin_backward, count_chunks, end_backward, sizes_of
from runner.kernels.mamba3_mimo.triton_tiles import FACTORS, Sizes

SOURCE, STATES = (Path(__file__).with_name(name) for name in ("backward.cu", "states.cu"))
WEIGHTS = ("q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o")
INPUTS = ("q", "k", "v", "z", "d_y", *WEIGHTS, "D", "angles", "dt")
GRADIENTS = ("q", "k", "v", "z", "angles")
THREADS, WARPS = 256, 4  # in a block, and on each of its sides
STAGES, BLOCKS_PER_SM = 4, 3  # of states.cu


class _Problem(ctypes.Structure):
    _fields_ = (("tensors", ctypes.c_void_p * 25), ("tokens", ctypes.c_int32))


class _Walk(ctypes.Structure):
    _fields_ = (("tensors", ctypes.c_void_p * 12), ("tokens", ctypes.c_int32), ("sequences", ctypes.c_int32))


def _states_launcher(x: dict[str, Tensor], sequences: int, chunks: int, L: Sizes) -> Any:
    keys, values = input_tiles(x)
    theta = rows_like(1, chunks * L.H, L.C, 2 * L.A), (1, 1, L.C, 64)
    factors = rows_like(1, chunks * L.H, FACTORS.value, 2 * L.C), (1, 1, 2, 64)
    shared_bytes = STAGES * (9 * 1024 + 3 * L.C * 128 + 8) + 8 * 1024
    macros = layer_macros(x, STAGES=STAGES, BLOCKS=BLOCKS_PER_SM, SHARED_BYTES=shared_bytes)
    blocks = 2 * sequences * L.H * -(-L.P // 64) * -(-L.N // 64)
    tiles = [keys, keys, values, values, values, theta, factors]
    grid = {"blocks": blocks, "threads": 128, "shared_bytes": shared_bytes}
    return launcher(STATES, "mamba3_states", macros, tiles, **grid, device=x["q"].device)


def _weight_gradients(sums: Tensor, L: Sizes) -> dict[str, Tensor]:
    """From [H, slices, shares], where they lie in the order of the kernel's threads."""
    biases, mimo, skips = sums.split([2 * 128 * L.R, 3 * 64 * L.R, WARPS], 2)
    biases = biases.sum(1) if sums.shape[1] > 1 else biases
    biases = biases.view(L.H, 2, 32, L.R, 4).permute(1, 0, 3, 2, 4).reshape(2, L.H, L.R, 128)[..., : L.N]
    mimo = mimo.view(L.H, -1, 3, WARPS, 8, 2, L.R).permute(2, 0, 6, 1, 3, 5, 4).reshape(3, L.H, L.R, -1)[..., : L.P]
    return dict(zip((*WEIGHTS, "D"), (*biases, *mimo, skips.sum((1, 2))), strict=True))


def plan(*arguments: Any) -> Run:
    """Its arguments are TENSORS, the carry, cu_seqlens, the gradients of the forward's three results, and tf32."""
    x = by_name(arguments[: len(TENSORS)])
    expect_tiles(x)
    L = sizes_of(x, False)
    cu_seqlens, S, slices = arguments[len(TENSORS) + 1], x["q"].shape[1], -(-L.P // 64)
    sequences, count = count_sequences(x["q"], cu_seqlens), count_chunks(x["dt"], cu_seqlens, L)
    if count * L.H * slices >= 2**29:
        raise NotImplementedError("takes under 2^29 chunks over all heads")
    find_states = _states_launcher(x, sequences, count, L)
    tiles = [(rows_like(1, count * L.H, L.P, L.N), (1, 1, 64, 64))] * 2
    grid = {"blocks": count * L.G, "threads": THREADS, "shared_bytes": SHARED_MEMORY}
    macros = layer_macros(x, SHARED_BYTES=SHARED_MEMORY)
    launch = launcher(SOURCE, "mamba3_backward", macros, tiles, **grid, device=x["q"].device)

    def run(*arguments: Any) -> dict[str, Tensor]:
        *given, carry, cu_seqlens, d_y, d_final, d_total_angle = arguments
        x = by_name(given) | {"d_y": d_y}
        schedule, states, d_states, d = begin_backward(arguments, L)
        read = x["q"], x["k"], x["v"], x.get("z", d_y), d_y, schedule.theta, schedule.factors
        ends = schedule.total_angle, carry, d_final, states, d_states, d.get("carry")
        find_states(addresses(*read), _Walk(addresses(*map(x.get, WEIGHTS), cu_seqlens, *ends), S, sequences))()

        shapes = (slices, 448 * L.R + WARPS), (slices, 3, L.C), (slices * WARPS, 2, L.C)
        d_weights, *shares = (x["dt"].new_empty(count, L.H, *shape) for shape in shapes)
        tensors = *map(x.get, INPUTS), *schedule[:3], d_total_angle, *map(d.get, GRADIENTS), d_weights, *shares
        launch(addresses(states, d_states), _Problem(addresses(*tensors), S))()
        del states, d_states
        end_backward(x, d, schedule.chunks, shares[0], shares[1], L)
        return d | _weight_gradients(d_weights.sum(0), L)

    return run
