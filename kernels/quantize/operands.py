"""Activations as the operand of a quantised linear: the formats, and what they ask of a tensor."""

import math

import torch
from torch import Tensor

# Hopper multiplies NVFP4 as bf16, which holds each code times its block's scale exactly.
DTYPES = {"fp8": torch.float8_e4m3fn, "nvfp4": torch.bfloat16}


def operand_dtype(x: Tensor, width: int, to: str | None, input_scale: float) -> torch.dtype:
    """Of rows that wide, computed from `x` and then quantised. With no format they keep x's dtype."""
    if to is None:
        return x.dtype
    if to not in DTYPES:
        raise ValueError(f"can quantise to {' or '.join(DTYPES)}, not {to!r}")
    if not 0 < input_scale < math.inf:
        raise ValueError(f"input_scale must be positive and finite, not {input_scale}")
    if to == "nvfp4" and width % 16:
        raise ValueError(f"NVFP4 needs rows whose width is a multiple of 16, not {width}")
    if to == "fp8" and x.device.type == "cuda" and torch.cuda.get_device_capability(x.device) < (8, 9):
        raise NotImplementedError("fp8 needs compute capability 8.9")
    return DTYPES[to]
