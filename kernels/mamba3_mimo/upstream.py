"""The TileLang kernels of the mamba-ssm package, built for fixed sizes.

Release 2.3.2.post1 builds them for symbolic B, S, H and G. That is slower on the device, and misses TileLang's
in-memory cache at every call. Upstream has since gone back to fixed sizes (its pull requests 965 and 968).
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.peers import forget_tuning, import_past_init
from runner.references.mamba3_mimo import to_halves, to_pairs

HELPERS = ("mamba_ssm.ops.triton.mamba3.angle_dt", "mamba_ssm.ops.triton.mamba3.mamba3_mimo_utils")
ROTATED = ("q", "k", "q_bias", "k_bias")


@functools.cache
def _their_function() -> Any:
    """The package's __init__ needs Mamba-1's CUDA extension and transformers."""
    return import_past_init("mamba_ssm.ops.tilelang.mamba3.mamba3_mimo").mamba3_mimo


@functools.cache
def _their_forward() -> Any:
    return import_past_init("mamba_ssm.ops.tilelang.mamba3.mamba3_mimo_fwd")


@functools.cache
def _their_backward() -> Any:
    return import_past_init("mamba_ssm.ops.tilelang.mamba3.mamba3_mimo_bwd")


@functools.cache
def _for_fixed_sizes(module: Callable[[], Any], name: str, *sizes: int) -> Callable[..., Any]:
    """A stand-in for one of their kernel builders, which puts `sizes` in place of its first four arguments."""
    build = functools.cache(functools.partial(getattr(module(), name), *sizes))
    return lambda *arguments, **keywords: build(*arguments[4:], **keywords)


@contextlib.contextmanager
def _replaced(module: Callable[[], Any], name: str, sizes: tuple[int, ...]) -> Iterator[None]:
    released = getattr(module(), name)
    setattr(module(), name, _for_fixed_sizes(module, name, *sizes))
    try:
        yield
    finally:
        setattr(module(), name, released)


def with_fixed_sizes(*arguments: Any, **keywords: Any) -> Any:
    """Their function, with its forward and its backward built for these inputs' B, S, H and G."""
    q, v = (arguments[0], arguments[2]) if arguments else (keywords["Q"], keywords["V"])
    sizes = *v.shape[:3], q.shape[3]
    with _replaced(_their_forward, "mamba_mimo_fwd", sizes):
        y = _their_function()(*arguments, **keywords)
    if node := getattr(y, "grad_fn", None):
        during = contextlib.ExitStack()

        def begin(_: Any) -> None:
            for name in ("mamba_mimo_bwd_fwd", "mamba_mimo_bwd_bwd"):
                during.enter_context(_replaced(_their_backward, name, sizes))

        node.register_prehook(begin)
        node.register_hook(lambda *_: during.close())
    return y


def split_half(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """Queries and keys move alike, so the output does not change."""
    return values | {name: to_halves(values[name]).contiguous() for name in ROTATED}


def their_layout(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """D is drawn in the case's dtype. In fp32, its gradient would be held to limits that only fp32 products meet."""
    return split_half(values) | ({"D": values["D"].float()} if "D" in values else {})


def our_layout(gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `their_layout`."""
    skip = {"D": gradients["D"].to(gradients["v"].dtype)} if "D" in gradients else {}
    return gradients | {name: to_pairs(gradients[name]) for name in ROTATED} | skip


def mamba3_mimo(tf32: bool = False, chunk_size: int | None = None, as_released: bool = False, **x: Tensor) -> Tensor:
    """y [B,S,H,P] from the inputs of docs/mamba3_mimo.md, after `their_layout`. `as_released` keeps symbolic sizes.

    It has one way to multiply fp32, whatever `tf32` allows.
    """
    q = x["q"]
    (rank, groups, state_dim), (heads, value_dim) = q.shape[2:], x["v"].shape[2:]
    chunk_size = chunk_size or max(8, 128 // q.itemsize // rank)  # as its authors advise
    if rank not in (1, 2, 4, 8) or state_dim not in (32, 64, 128, 256) or value_dim not in (32, 64, 128):
        raise NotImplementedError("mamba-ssm takes powers of two: ranks up to 8, N from 32 to 256, P from 32 to 128")
    if chunk_size < 8 or chunk_size * rank % 16:
        raise NotImplementedError("mamba-ssm needs a chunk_size from 8, whose product with the rank 16 divides")
    if "state_h" in x or "cu_seqlens" in x:
        raise NotImplementedError("mamba-ssm takes no initial state, and has other kernels for packed sequences")
    if q.requires_grad and groups not in (1, heads):
        raise NotImplementedError("mamba-ssm's backward takes one group, or one for each head")
    order = ("q", "k", "v", "adt", "dt", "trap", "q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o", "angles", "D", "z")
    function = _their_function() if as_released else with_fixed_sizes
    with torch.cuda.device(q.device):
        return function(*map(x.get, order), chunk_size, state_dim // x["angles"].shape[3], q.dtype)


def prepare(chunk_size: int | None = None, as_released: bool = False, **inputs: Any) -> Callable[..., Tensor]:
    """A set-up function for `mamba3_mimo`, whose two Triton helpers then tune themselves for these inputs."""
    forget_tuning(*map(import_past_init, HELPERS))
    return functools.partial(mamba3_mimo, chunk_size=chunk_size, as_released=as_released)
