"""Two other ways to write the plain formula in PyTorch: one to save memory, and one to save time."""

from typing import Any

import torch
from torch import Tensor

from runner.references.dsa_index import finish, materialised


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
