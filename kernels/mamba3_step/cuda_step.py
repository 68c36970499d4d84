"""The launch of step.cu."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.devices import allocator
from runner.kernels.common.layouts import power_of_two, tma_can_read
from runner.kernels.common.nvrtc import Launch, Macros, addresses, bound, launcher
from runner.kernels.common.plans import Run
from runner.kernels.mamba3_mimo.checks import TENSORS
from runner.kernels.mamba3_mimo.cuda_tools import layer_macros
from runner.kernels.mamba3_step.step import STATE

SOURCE = Path(__file__).with_name("step.cu")
NAMES = (*STATE, *TENSORS)
STATIC_SHARED_MEMORY = 47 * 1024
THREADS, LANES = 256, 16  # in a block, and at most along a row of h
_Problem: Any = ctypes.c_void_p * (len(NAMES) + 1)


def _strides(x: Tensor | None) -> str:
    """That of an axis of one element does not matter, and must not cause a new build."""
    return (
        "0" if x is None else ",".join(str(step * (size > 1)) for size, step in zip(x.shape, x.stride(), strict=True))
    )


def macros_for(x: dict[str, Any], pairwise: bool) -> Macros:
    N, P = x["q"].shape[3], x["v"].shape[2]
    width = 4 if N % 4 == 0 and tma_can_read(x["state_h"]) else 1
    lanes = min(LANES, power_of_two(N // width))
    depth = max(1, min(-(-P * lanes // THREADS), 32 // (width * -(-N // (width * lanes)))))
    tiling = {"THREADS": THREADS, "WIDTH": width, "LANES": lanes, "DEPTH": depth}
    strides = {f"{name.upper()}_STRIDES": _strides(x[name]) for name in NAMES}
    return layer_macros(x, PAIRWISE=int(pairwise), **tiling, **strides)


def plan(*arguments: Any) -> Run:
    """Its arguments are the state's four tensors, TENSORS and `pairwise`."""
    x = dict(zip(NAMES, arguments, strict=False))
    (B, R, _, N), shape = x["q"].shape, tuple(x["v"].shape)
    if R > 8 or 4 * (3 * R * (N + shape[2]) + shape[2]) > STATIC_SHARED_MEMORY or B * shape[1] >= 2**31:
        raise NotImplementedError("takes ranks up to 8, R · (N + P) up to 3,000, and under 2^31 heads over the batch")
    if 0 in shape:
        return lambda *tensors: tensors[3].new_empty(shape)
    grid = {"blocks": B * shape[1], "threads": THREADS, "shared_bytes": 0}
    step = launcher(SOURCE, "mamba3_step", macros_for(x, arguments[-1]), [], **grid, device=x["q"].device)
    new_y = allocator(shape, x["v"].dtype, x["q"].device)

    def bind(*pointers: Any) -> Launch:
        return step((), _Problem(*pointers))

    def run(*tensors: Any) -> Tensor:
        y = new_y()
        bound(bind, addresses(*tensors, y))()
        torch.autograd.graph.increment_version(tensors[: len(STATE)])  # a backward that saved them must refuse
        return y

    return run
