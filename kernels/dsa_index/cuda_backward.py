"""The two launches of backward.cu."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from runner.kernels.common.layouts import power_of_two, tma_can_read
from runner.kernels.common.nvrtc import Macros, addresses, launcher
from runner.kernels.common.plans import Run

SOURCE = Path(__file__).with_name("backward.cu")
ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
TILE, SHARED_BYTES, SPARE_BYTES = 128, 227 * 1024, 1024 + 256  # the last for alignment, barriers and bounds


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("upstream", "q", "weights", "k", "start", "end", "dq", "dw", "dk")),
        *((f"{name}_strides", ctypes.c_int64 * 3) for name in ("upstream", "q", "weight")),
        *((f"{name}_strides", ctypes.c_int64 * 2) for name in ("k", "start", "end")),
        *((name, ctypes.c_int32) for name in ("b", "sq", "sk", "h")),
    )


def takes(q: Tensor, k: Tensor) -> bool:
    fits = q.dtype in ELEMENTS and q.shape[3] <= 128 and q.shape[3] % 8 == 0 and min(q.numel(), k.numel()) > 0
    return fits and tma_can_read(q) and tma_can_read(k)


def macros_for(dtype: torch.dtype, h: int, d: int, has_ranges: bool, for_keys: bool) -> Macros:
    heads = power_of_two(h, 2)
    stage = -(-d // 64) * TILE * 128 + 320 * (TILE // heads + 2)  # at least a stage's y and factors
    sizes = {"ELEMENT_BYTES": 2, "D": d, "HEADS": heads, "STAGES": min((SHARED_BYTES - SPARE_BYTES) // stage, 6)}
    return (("ELEMENT", ELEMENTS[dtype]), ("RANGES", int(has_ranges)), ("FOR_KEYS", int(for_keys)), *sizes.items())


def plan(upstream: Tensor, q: Tensor, weights: Tensor, k: Tensor, start: Tensor | None, end: Tensor | None) -> Run:
    """Gives a function of tensors laid out as these are, and of the contiguous dq, dweights and dk, which it fills."""
    (sq, b, h, d), sk, heads = q.shape, k.shape[0], power_of_two(q.shape[2], 2)
    strides = (
        *(x.stride()[:3] for x in (upstream, q, weights)),
        *(x.stride()[:2] if x is not None else (0, 0) for x in (k, start, end)),
    )
    for_queries, for_keys = (
        launcher(
            *(SOURCE, "dsa_index_backward", macros_for(q.dtype, h, d, start is not None, is_for_keys), [streamed]),
            blocks=b * blocks,
            threads=384,
            shared_bytes=SHARED_BYTES,
            device=q.device,
        )
        for is_for_keys, streamed, blocks in (
            (False, (k.transpose(0, 1)[:, None], (1, 1, TILE, 64)), -(-sq * heads // TILE)),
            (True, (q.permute(1, 2, 0, 3), (1, heads, TILE // heads, 64)), -(-sk // TILE)),
        )
    )

    def run(*tensors: Tensor | None) -> None:
        problem = _Problem(*addresses(*tensors), *strides, b, sq, sk, h)
        for_queries((problem.k,), problem)()
        for_keys((problem.q,), problem)()

    return run
