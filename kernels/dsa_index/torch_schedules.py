"""The plain formula in PyTorch without its large intermediate."""

import torch
from torch import Tensor

from runner.references.dsa_index import finish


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
