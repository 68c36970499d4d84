"""The TileLang kernel of the mamba-ssm package, built for fixed sizes.

Release 2.3.2.post1 builds it for symbolic B, S, H and G. That is slower on the device, and misses TileLang's in-memory
cache at every call. Upstream has since gone back to fixed sizes (its pull requests 965 and 968).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.peers import forget_tuning, import_past_init

HELPERS = ("mamba_ssm.ops.triton.mamba3.angle_dt", "mamba_ssm.ops.triton.mamba3.mamba3_mimo_utils")


@functools.cache
def _their_function() -> Any:
    """The package's __init__ needs Mamba-1's CUDA extension and transformers."""
    return import_past_init("mamba_ssm.ops.tilelang.mamba3.mamba3_mimo").mamba3_mimo


@functools.cache
def _their_forward() -> Any:
    return import_past_init("mamba_ssm.ops.tilelang.mamba3.mamba3_mimo_fwd")


@functools.cache
def _for_fixed_sizes(*sizes: int) -> Callable[..., Any]:
    """A stand-in for their kernel builder, which puts `sizes` in place of its first four arguments."""
    build = functools.cache(functools.partial(_their_forward().mamba_mimo_fwd, *sizes))
    return lambda *arguments, **keywords: build(*arguments[4:], **keywords)


def split_half(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """From pairs (2i, 2i+1) to pairs (i, N/2 + i). Queries and keys move alike, so the output does not change."""
    rotated = (name for name in values if name in ("q", "k", "q_bias", "k_bias"))
    return values | {name: values[name].unflatten(-1, (-1, 2)).mT.flatten(-2).contiguous() for name in rotated}


def mamba3_mimo(tf32: bool = False, chunk_size: int | None = None, as_released: bool = False, **x: Tensor) -> Tensor:
    """y [B,S,H,P] from the inputs of docs/mamba3_mimo.md, after `split_half`. `as_released` keeps the symbolic sizes.

    It has one way to multiply fp32, whatever `tf32` allows.
    """
    q = x["q"]
    (batch, seq_len, rank, groups, state_dim), (heads, value_dim) = q.shape, x["v"].shape[2:]
    chunk_size = chunk_size or max(8, 128 // q.itemsize // rank)  # as its authors advise
    if rank not in (1, 2, 4, 8) or state_dim not in (32, 64, 128, 256) or value_dim not in (32, 64, 128):
        raise NotImplementedError("mamba-ssm takes powers of two: ranks up to 8, N from 32 to 256, P from 32 to 128")
    if chunk_size < 8 or chunk_size * rank % 16:
        raise NotImplementedError("mamba-ssm needs a chunk_size from 8, whose product with the rank 16 divides")
    order = ("q", "k", "v", "adt", "dt", "trap", "q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o", "angles", "D", "z")
    module = _their_forward()
    released = module.mamba_mimo_fwd
    if not as_released:
        module.mamba_mimo_fwd = _for_fixed_sizes(batch, seq_len, heads, groups)
    try:
        with torch.cuda.device(q.device):
            return _their_function()(*map(x.get, order), chunk_size, state_dim // x["angles"].shape[3], q.dtype)
    finally:
        module.mamba_mimo_fwd = released


def prepare(chunk_size: int | None = None, as_released: bool = False, **inputs: Any) -> Callable[..., Tensor]:
    """A set-up function for `mamba3_mimo`, whose two Triton helpers then tune themselves for these inputs."""
    forget_tuning(*map(import_past_init, HELPERS))
    return functools.partial(mamba3_mimo, chunk_size=chunk_size, as_released=as_released)
