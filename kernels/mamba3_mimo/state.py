"""What a Mamba-3 layer keeps between calls, and how that becomes what the chunked kernels carry.

The kernels measure angles from a call's first token. Their *carry* is h turned back by the state's angle. On the way
in, it also holds the share of the last token's term that the trapezoid leaves to the next token. These few steps are
plain PyTorch, so autograd finds the gradients of the state.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from runner.kernels.mamba3_mimo.operands import safe_borders
from runner.references.mamba3_mimo import rotate, wrap


class Mamba3State(NamedTuple):
    """One entry for each sequence, in mamba-ssm's order and shapes. All zeros is the state before any token."""

    angle: Tensor  # fp32 [B,H,A]
    h: Tensor  # fp32 [B,H,P,N]
    k: Tensor  # [B,R,H,N]: the last token's keys, with their bias and rotated
    v: Tensor  # [B,H,P]: its values


def _at_ends(x: Tensor, cu_seqlens: Tensor | None, last: bool) -> Tensor:
    """From [B,S,...], each sequence's first or last token. An empty sequence gets some other token, or zeros."""
    if x.shape[1] == 0:
        return x.new_zeros(x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, *x.shape[2:])
    if cu_seqlens is None:
        return x[:, -1 if last else 0]
    return x[0].index_select(0, (cu_seqlens[1:] - 1 if last else cu_seqlens[:-1]).clamp(0, x.shape[1] - 1))


def _unless_empty(new: Tensor, old: Tensor | float, cu_seqlens: Tensor | None, tokens: int) -> Tensor:
    if cu_seqlens is None:
        has_tokens = torch.full(new.shape[:1], tokens > 0, device=new.device)
    else:
        has_tokens = safe_borders(cu_seqlens, tokens).diff() > 0
    return torch.where(has_tokens.view(-1, *[1] * (new.ndim - 1)), new, old)


def to_carry(state: Mamba3State, mimo_v: Tensor, dt: Tensor, trap: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    step, raw = (_at_ends(x.mT, cu_seqlens, last=False) for x in (dt, trap))
    share = _unless_empty(step * (-raw).sigmoid(), 0.0, cu_seqlens, dt.shape[2])
    values, carry = share[..., None] * state.v, state.h
    for rank in range(mimo_v.shape[1]):  # a matrix product would be at the mercy of autocast and TF32
        carry = carry + (values * mimo_v[:, rank])[..., None] * state.k[:, rank, :, None]
    return rotate(carry, -state.angle[:, :, None])


def from_carry(
    carry: Tensor,
    total_angle: Tensor,
    initial: Mamba3State | None,
    k: Tensor,
    k_bias: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
) -> Mamba3State:
    """The state after a call whose angles add up to `total_angle`."""
    angle = total_angle if initial is None else wrap(initial.angle + total_angle)
    keys = _at_ends(k, cu_seqlens, last=True).float().repeat_interleave(v.shape[2] // k.shape[3], 2)
    keys = rotate(keys + k_bias.transpose(0, 1), angle[:, None]).to(k.dtype)
    old_k, old_v = (0.0, 0.0) if initial is None else (initial.k, initial.v)
    return Mamba3State(
        angle,
        rotate(carry, angle[:, :, None]),
        _unless_empty(keys, old_k, cu_seqlens, v.shape[1]).contiguous(),
        _unless_empty(_at_ends(v, cu_seqlens, last=True), old_v, cu_seqlens, v.shape[1]).contiguous(),
    )
