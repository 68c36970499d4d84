"""The launch of backward.cu, between the Triton kernels that find the states and that finish the small gradients."""

import ctypes
from pathlib import Path
from typing import Any

from torch import Tensor

from runner.kernels.common.layouts import SHARED_MEMORY
from runner.kernels.common.nvrtc import launcher
from runner.kernels.common.plans import Run
from runner.kernels.mamba3_mimo.checks import TENSORS, by_name
from runner.kernels.mamba3_mimo.cuda_tools import addresses, expect_tiles, layer_macros, rows_like
from runner.kernels.mamba3_mimo.triton_layer import begin_backward, count_chunks, end_backward, sizes_of
from runner.kernels.mamba3_mimo.triton_tiles import Sizes

SOURCE = Path(__file__).with_name("backward.cu")
INPUTS = ("q", "k", "v", "z", "d_y", "q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o", "D", "angles", "dt")
GRADIENTS = ("q", "k", "v", "z", "angles")
THREADS, WARPS = 256, 4  # in a block, and on each of its sides


class _Problem(ctypes.Structure):
    _fields_ = (("tensors", ctypes.c_void_p * 25), ("tokens", ctypes.c_int32))


def _weight_gradients(sums: Tensor, L: Sizes) -> dict[str, Tensor]:
    """From [H, slices, shares], where they lie in the order of the kernel's threads."""
    biases, mimo, skips = sums.split([2 * 128 * L.R, 3 * 64 * L.R, WARPS], 2)
    biases = biases.sum(1) if sums.shape[1] > 1 else biases
    biases = biases.view(L.H, 2, 32, L.R, 4).permute(1, 0, 3, 2, 4).reshape(2, L.H, L.R, 128)[..., : L.N]
    mimo = mimo.view(L.H, -1, 3, WARPS, 8, 2, L.R).permute(2, 0, 6, 1, 3, 5, 4).reshape(3, L.H, L.R, -1)[..., : L.P]
    names = "q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o", "D"
    return dict(zip(names, (*biases, *mimo, skips.sum((1, 2))), strict=True))


def plan(*arguments: Any) -> Run:
    """Its arguments are TENSORS, the carry, cu_seqlens, the gradients of the forward's three results, and tf32."""
    x = by_name(arguments[: len(TENSORS)])
    expect_tiles(x)
    L = sizes_of(x, False)
    count, slices = count_chunks(x["dt"], arguments[len(TENSORS) + 1], L), -(-L.P // 64)
    tiles = [(rows_like(1, count * L.H, L.P, L.N), (1, 1, 64, 64))] * 2
    grid = {"blocks": count * L.G, "threads": THREADS, "shared_bytes": SHARED_MEMORY}
    macros = layer_macros(x, SHARED_BYTES=SHARED_MEMORY)
    launch = launcher(SOURCE, "mamba3_backward", macros, tiles, **grid, device=x["q"].device)

    def run(*arguments: Any) -> dict[str, Tensor]:
        x = by_name(arguments[: len(TENSORS)]) | {"d_y": arguments[-3]}
        schedule, states, d_states, d = begin_backward(arguments, L)
        shapes = (slices, 448 * L.R + WARPS), (slices, 3, L.C), (slices * WARPS, 2, L.C)
        d_weights, *shares = (x["dt"].new_empty(count, L.H, *shape) for shape in shapes)
        tensors = *map(x.get, INPUTS), *schedule[:3], arguments[-1], *map(d.get, GRADIENTS), d_weights, *shares
        launch(addresses(states, d_states), _Problem(addresses(*tensors), x["q"].shape[1]))
        del states, d_states
        end_backward(x, d, schedule.chunks, shares[0], shares[1], L)
        return d | _weight_gradients(d_weights.sum(0), L)

    return run
