"""One token of Mamba-3 MIMO, which updates its state in place. docs/mamba3_step.md defines the operator."""

import math

import torch
from torch import Tensor
from torch.nn.functional import silu

from runner.references import mamba3_mimo
from runner.references.mamba3_mimo import rotate, to_halves, to_pairs, wrap


def token_of(values: dict[str, Tensor], t: int) -> dict[str, Tensor]:
    """A step's inputs, as views of a layer's."""
    token = {name: values[name][:, t] for name in ("q", "k", "v", "z", "angles") if name in values}
    return values | token | {name: values[name][..., t] for name in ("adt", "dt", "trap")}


def inputs(
    batch: int,
    heads: int,
    groups: int,
    state_dim: int,
    value_dim: int,
    rank: int,
    rotary_divisor: int,
    device: torch.device,
    gate: bool = True,
    skip: bool = True,
    decay: float = 1.0,
) -> dict[str, Tensor]:
    """One float32 set, of which each backend gets its own cast. `decay` multiplies the rate of decay."""
    sizes = batch, 1, heads, groups, state_dim, value_dim, rank, rotary_divisor
    return token_of(mamba3_mimo.inputs(*sizes, device, gate, skip, decay=decay, state=True), 0)


def step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    mimo_v: Tensor,
    mimo_o: Tensor,
    angles: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    state_angle: Tensor,
    state_h: Tensor,
    state_k: Tensor,
    state_v: Tensor,
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
    pairwise: bool = True,
) -> Tensor:
    """The rotated queries and keys are rounded to v's dtype. All else has the precision of h."""
    heads, wide = v.shape[1], state_h.dtype
    theta = wrap(state_angle) + math.pi * angles.tanh() * dt[..., None]

    def rotated(x: Tensor, bias: Tensor) -> Tensor:  # [batch, head, rank, channel]
        x = x.transpose(1, 2).repeat_interleave(heads // x.shape[2], 1).to(wide) + bias
        x = rotate(x if pairwise else to_pairs(x), theta[:, :, None])
        return (x if pairwise else to_halves(x)).to(v.dtype).to(wide)

    queries, keys = rotated(q, q_bias), rotated(k, k_bias)
    values, last_values = (x[:, :, None].to(wide) * mimo_v for x in (v, state_v))
    decay, own, rest = (x[..., None, None] for x in (adt.exp(), trap.sigmoid() * dt, (-trap).sigmoid() * dt))
    h = decay * (state_h + rest * last_values.mT @ state_k.transpose(1, 2).to(wide)) + own * values.mT @ keys
    out = queries @ h.mT if D is None else queries @ h.mT + D[:, None, None] * values
    if z is not None and mimo_z is not None:
        out = out * silu(z[:, :, None].to(wide) * mimo_z)
    for old, new in ((state_angle, theta), (state_h, h), (state_k, keys.transpose(1, 2)), (state_v, v)):
        old.copy_(new)
    return (out * mimo_o).sum(2).to(v.dtype)


def cost(
    batch: int,
    heads: int,
    groups: int,
    state_dim: int,
    value_dim: int,
    rank: int,
    rotary_divisor: int,
    dtype: torch.dtype,
    gate: bool = True,
) -> dict[str, float]:
    """A layer's cost for one token, and the state, which is read and written."""
    token = mamba3_mimo.cost(batch, 1, heads, groups, state_dim, value_dim, rank, rotary_divisor, dtype, gate)
    state = 4 * (value_dim * state_dim + state_dim // rotary_divisor) + (rank * state_dim + value_dim) * dtype.itemsize
    return {"flops": token["flops"], "bytes": token["bytes"] + 2 * batch * heads * state}
