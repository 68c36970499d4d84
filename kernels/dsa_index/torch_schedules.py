"""Other ways to write the plain formula in PyTorch, which save memory or time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.compiled import compile_afresh
from runner.references.dsa_index import finish, materialised

MOST_UNROLLED_HEADS = 8


def head_by_head(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None = None,
    start: Tensor | None = None,
    end: Tensor | None = None,
) -> Tensor:
    """One head's scores at a time, added into the result."""
    wide = torch.promote_types(weights.dtype, torch.float32)
    keys = k.to(wide).permute(1, 2, 0)
    total = keys.new_zeros(q.shape[1], q.shape[0], k.shape[0])
    for rows, factors in zip(q.unbind(2), weights.unbind(2), strict=True):
        total.addcmul_((rows.to(wide).transpose(0, 1) @ keys).relu_(), factors.T[..., None].to(wide))
    return finish(total, k_scale, start, end)


class _WideProduct(torch.autograd.Function):
    """A batched product of 16-bit operands with an fp32 result. torch has the product, but not its gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, keys: Tensor) -> Tensor:
        ctx.save_for_backward(rows, keys)
        return torch.bmm(rows, keys.mT, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        rows, keys = ctx.saved_tensors
        upstream = upstream.to(rows.dtype)
        return upstream @ keys, upstream.mT @ rows


def on_tensor_cores(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None = None,
    start: Tensor | None = None,
    end: Tensor | None = None,
) -> Tensor:
    """Every head's scores from one product of 16-bit operands, for torch.compile. It needs a GPU.

    The scores stay in fp32: rounded to 16 bits, they would be too coarse for the fp32 result. fp8 operands are widened
    to bf16, which holds them exactly.
    """
    if q.itemsize > 2:
        return materialised(q, weights, k, k_scale, start, end)
    if q.itemsize == 1:
        q, k = q.bfloat16(), k.bfloat16()
    scores = _WideProduct.apply(q.transpose(0, 1).flatten(1, 2), k.transpose(0, 1))
    scores = scores.unflatten(1, (q.shape[0], q.shape[2])).relu()
    return finish((scores * weights.transpose(0, 1)[..., None]).sum(2), k_scale, start, end)


def unrolled(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None = None,
    start: Tensor | None = None,
    end: Tensor | None = None,
) -> Tensor:
    """A product for each head. Fused into one kernel, their scores stay in fp32 registers and are never rounded."""
    keys, total = k.permute(1, 2, 0), q.new_zeros((), dtype=torch.float32)
    for rows, factors in zip(q.unbind(2), weights.unbind(2), strict=True):
        total = total + torch.bmm(rows.transpose(0, 1), keys).float().relu() * factors.T[..., None]
    return finish(total, k_scale, start, end)


def in_one_kernel(q: Tensor, *inputs: Any, **options: Any) -> Callable[..., Tensor]:
    """A set-up function: `unrolled` under Inductor's experimental `triton.native_matmul`."""
    if q.requires_grad:
        raise NotImplementedError("has no backward: saving its scores would round them")
    if q.shape[2] > MOST_UNROLLED_HEADS:
        raise NotImplementedError(f"takes up to {MOST_UNROLLED_HEADS} heads, which compile for over a minute")
    return compile_afresh(unrolled, native_matmul=True)
