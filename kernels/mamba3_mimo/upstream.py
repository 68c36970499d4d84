"""The TileLang kernel of the mamba-ssm package."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _their_function() -> Any:
    """Imported past the package's __init__, which needs Mamba-1's CUDA extension and transformers."""
    spec = None if "mamba_ssm" in sys.modules else importlib.util.find_spec("mamba_ssm")
    if spec:
        sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module("mamba_ssm.ops.tilelang.mamba3.mamba3_mimo").mamba3_mimo
    finally:
        if spec:
            del sys.modules["mamba_ssm"]


def split_half(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """From pairs (2i, 2i+1) to pairs (i, N/2 + i). Queries and keys move alike, so the output does not change."""
    rotated = (name for name in values if name in ("q", "k", "q_bias", "k_bias"))
    return values | {name: values[name].unflatten(-1, (-1, 2)).mT.flatten(-2).contiguous() for name in rotated}


def mamba3_mimo(tf32: bool = False, chunk_size: int | None = None, **x: Tensor) -> Tensor:
    """It has one way to multiply fp32, whatever `tf32` allows."""
    q = x["q"]
    rank, state_dim, value_dim = q.shape[2], q.shape[4], x["v"].shape[3]
    chunk_size = chunk_size or max(8, 128 // q.itemsize // rank)  # as its authors advise
    if rank not in (1, 2, 4, 8) or state_dim not in (32, 64, 128, 256) or value_dim not in (32, 64, 128):
        raise NotImplementedError("mamba-ssm takes powers of two: ranks up to 8, N from 32 to 256, P from 32 to 128")
    if chunk_size < 8 or chunk_size * rank % 16:
        raise NotImplementedError("mamba-ssm needs a chunk_size from 8, whose product with the rank 16 divides")
    order = ("q", "k", "v", "adt", "dt", "trap", "q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o", "angles", "D", "z")
    with torch.cuda.device(q.device):
        return _their_function()(*map(x.get, order), chunk_size, state_dim // x["angles"].shape[3], q.dtype)
