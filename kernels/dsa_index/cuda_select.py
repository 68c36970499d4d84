"""The launch of select.cu."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.nvrtc import Launch, addresses, bound, launcher
from runner.kernels.common.plans import Run

SOURCE = Path(__file__).with_name("select.cu")
SHARED_BYTES = 4 * (2 * 4096 + 256 + 2 * 32 + 4)  # a SelectionMemory


class Selection(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("scores", "indices", "start", "end")),
        *((f"{name}_strides", ctypes.c_int64 * 2) for name in ("index", "start", "end")),
        *((name, ctypes.c_int32) for name in ("b", "sq", "sk", "topk")),
    )


def describe(scores: Tensor, start: Tensor | None, end: Tensor | None, indices: Tensor) -> Selection:
    """`scores` is a contiguous [b,sq,sk], in memory that starts and ends at multiples of 32 bytes."""
    strides = ((0, 0) if x is None else x.stride()[:2] for x in (indices, start, end))
    return Selection(*addresses(scores, indices, start, end), *strides, *scores.shape, indices.shape[2])


def plan(scores: Tensor, start: Tensor | None, end: Tensor | None, indices: Tensor) -> Run:
    """Gives a function of tensors laid out as these are, which fills `indices`."""
    rows = scores.shape[0] * scores.shape[1]
    # Two blocks on an SM hide each other's waits. Where there are too few rows for that, one gets all the threads.
    threads = 512 if rows > torch.cuda.get_device_properties(scores.device).multi_processor_count else 1024
    select = launcher(
        *(SOURCE, "dsa_select", (("BLOCK", threads),), []),
        blocks=rows,
        threads=threads,
        shared_bytes=SHARED_BYTES,
        device=scores.device,
    )
    template = bytes(describe(scores, start, end, indices))

    def bind(*pointers: Any) -> Launch:
        selection = Selection.from_buffer_copy(template)
        selection.scores, selection.start, selection.end, selection.indices = pointers
        return select((), selection)

    return lambda *tensors: bound(bind, addresses(*tensors))()
