"""The launch of forward.cu."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.devices import is_hopper
from runner.kernels.common.layouts import power_of_two, tma_can_read
from runner.kernels.common.nvrtc import Launch, Macros, addresses, bound, launcher
from runner.kernels.common.plans import Run
from runner.kernels.dsa_index import cuda_select

SOURCE = Path(__file__).with_name("forward.cu")
ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}
KEYS, COLUMNS = 64, 256


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("out", "weights", "k_scale", "start", "end")),
        ("weight_strides", ctypes.c_int64 * 3),
        *((f"{name}_strides", ctypes.c_int64 * 2) for name in ("scale", "start", "end")),
        *((name, ctypes.c_int64) for name in ("units", "units_per_block")),
        *((name, ctypes.c_int32) for name in ("b", "sq", "sk", "h")),
        ("earlier", cuda_select.Selection),
    )


def _stages(alternates: bool, selects: bool) -> int:
    """The selection takes one stage's room, and warpgroups that alternate need an even number."""
    return 4 if selects else 6 if alternates else 5


def macros_for(
    dtype: torch.dtype, h: int, d: int, has_ranges: bool, alternates: bool = False, selects: bool = False
) -> Macros:
    sizes = {"ELEMENT_BYTES": dtype.itemsize, "STEPS": -(-d * dtype.itemsize // 32), "HEADS": power_of_two(h)}
    switches = {"RANGES": int(has_ranges), "ALTERNATES": int(alternates), "SELECTS": int(selects)}
    return (("ELEMENT", ELEMENTS[dtype]), ("STAGES", _stages(alternates, selects)), *sizes.items(), *switches.items())


def _check(q: Tensor, k: Tensor) -> None:
    if not is_hopper(q):
        raise NotImplementedError("needs a Hopper GPU; the triton backend runs on others")
    if q.dtype not in ELEMENTS:
        raise NotImplementedError(f"takes bf16, fp16 and fp8, not {q.dtype}")
    if q.shape[3] * q.itemsize > 256:
        raise NotImplementedError("takes d up to 128 (256 in fp8); the triton backend takes more")
    if not (tma_can_read(q) and tma_can_read(k)):
        raise NotImplementedError("needs q and k with a contiguous last axis and 16-byte strides; triton takes any")


def plan(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None,
    start: Tensor | None,
    end: Tensor | None,
    selects: bool = False,
) -> Run:
    """Gives a function of tensors laid out as these are, and of the output. `start` and `end` are [b,sq].

    With `selects`, it may also be given the arguments of a `cuda_select.describe`, and does that selection meanwhile.
    """
    _check(q, k)
    (sq, b, h, d), sk = q.shape, k.shape[0]
    heads, width = power_of_two(h), 128 // q.itemsize
    queries = COLUMNS // heads
    tiles = -(-sk // KEYS)
    units = b * -(-sq // (2 * queries)) * tiles
    # Without ranges, units cost alike, and each SM gets one equal run of them. With ranges, the hardware evens out
    # runs of one set of queries, cut in equal parts only where there would be too few to go round.
    # A launch that selects has few sets, of rows that are alike, and shares out only their live tiles.
    per_block = -(-units // torch.cuda.get_device_properties(q.device).multi_processor_count)
    if start is not None and not (selects and per_block < tiles):
        per_block = -(-tiles // -(-3 * tiles // (2 * per_block)))
    strides = ((0, 0) if x is None else x.stride() for x in (k_scale, start, end))
    template = bytes(_Problem(*[None] * 5, weights.stride(), *strides, units, per_block, b, sq, sk, h))
    alternates = sq <= queries
    operands = -(-d // width) * 128 * (2 * COLUMNS + _stages(alternates, selects) * KEYS)
    score = launcher(
        SOURCE,
        "dsa_index_forward",
        macros_for(q.dtype, h, d, start is not None, alternates, selects),
        [(q.permute(1, 2, 0, 3), (1, heads, queries, width)), (k.transpose(0, 1)[:, None], (1, 1, KEYS, width))],
        blocks=-(-units // per_block),
        threads=384,
        shared_bytes=operands + 1024 + 128 + selects * cuda_select.SHARED_BYTES,  # with alignment and barriers
        device=q.device,
    )

    def bind(*pointers: Any, earlier: cuda_select.Selection | None = None) -> Launch:
        problem = _Problem.from_buffer_copy(template)
        q, problem.weights, k, problem.k_scale, problem.start, problem.end, problem.out = pointers
        if earlier is not None:
            problem.earlier = earlier
        return score((q, k), problem)

    def run(
        q: Tensor, weights: Tensor, k: Tensor, k_scale: Any, start: Any, end: Any, out: Tensor, *earlier: Any
    ) -> None:
        pointers = addresses(q, weights, k, k_scale, start, end, out)
        launch = bind(*pointers, earlier=cuda_select.describe(*earlier)) if earlier else bound(bind, pointers)
        launch()

    return run
