"""The forward pass of Mamba-3 MIMO, with pairwise rotation. docs/mamba3_mimo.md defines the operator."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus


def inputs(
    batch: int,
    seq_len: int,
    heads: int,
    groups: int,
    state_dim: int,
    value_dim: int,
    rank: int,
    rotary_divisor: int,
    device: torch.device,
    gate: bool = True,
    skip: bool = True,
    decays: bool = True,
    decay: float = 1.0,
) -> dict[str, Tensor]:
    """One float32 set, of which each backend gets its own cast. `decay` multiplies the rate of decay."""
    with torch.device(device):
        dt = softplus(torch.randn(batch, heads, seq_len) - 3)
        rate = -softplus(torch.randn_like(dt)).clamp(min=1e-4) if decays else 1e-4
        angles = (batch, seq_len, heads, state_dim // rotary_divisor)
        values = {
            **{name: torch.randn(batch, seq_len, rank, groups, state_dim) for name in ("q", "k")},
            **{name: torch.randn(batch, seq_len, heads, value_dim) for name in ("v", "z")},
            **{name: torch.randn(heads, rank, state_dim) for name in ("q_bias", "k_bias")},
            **{name: torch.rand(heads, rank, value_dim) / rank for name in ("mimo_v", "mimo_o", "mimo_z")},
            "D": torch.randn(heads),
            "angles": torch.randn(angles) if decays else torch.rand(angles),
            "dt": dt,
            "adt": decay * rate * dt,
            "trap": torch.randn_like(dt) if decays else torch.rand_like(dt) / 2,
        }
    absent = ("z", "mimo_z") * (not gate) + ("D",) * (not skip)
    return {name: value for name, value in values.items() if name not in absent}


def rotate(x: Tensor, theta: Tensor) -> Tensor:
    """Pair i of the last axis is (2i, 2i+1). Pairs beyond the last angle stay as they are."""
    theta = pad(theta, (0, x.shape[-1] // 2 - theta.shape[-1]))
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], theta.cos(), theta.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def trapezoid(dt: Tensor, trap: Tensor) -> tuple[Tensor, Tensor]:
    """A token's weight in its own output, and in all later ones, which looks one token ahead."""
    now = trap.sigmoid() * dt
    return now, now + pad((dt - now)[..., 1:], (0, 1))


def _as_tf32(x: Tensor) -> Tensor:
    """Tensor cores ignore the last 13 bits."""
    return x + ((x.detach().view(torch.int32) & -(2**13)).view(torch.float32) - x.detach())


def chunked(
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
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
    tf32: bool = False,
    chunk_size: int = 64,
) -> Tensor:
    """The recurrence, a chunk at a time. Matrix products take operands in v's dtype; all else is fp32 or wider."""
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be 1 or more, not {chunk_size}")
    batch, seq_len, rank, groups, state_dim = q.shape
    heads, wide = v.shape[2], torch.promote_types(v.dtype, torch.float32)

    def product(a: Tensor, b: Tensor) -> Tensor:
        a, b = (_as_tf32(x) if tf32 and v.dtype == torch.float32 else x.to(v.dtype) for x in (a, b))
        return (a @ b).to(wide)

    def by_rank(x: Tensor, weights: Tensor) -> Tensor:
        return x.transpose(1, 2)[:, :, :, None].to(wide) * weights[:, None]

    now, later = trapezoid(dt.to(wide), trap.to(wide))
    state = v.new_zeros(batch, heads, state_dim, v.shape[3], dtype=wide)
    theta = v.new_zeros(batch, heads, 1, angles.shape[3], dtype=wide)
    pieces = []
    for first in range(0, seq_len, chunk_size):  # inside, tensors are [batch, head, token, rank, channel]
        here = slice(first, first + chunk_size)
        steps = math.pi * angles[:, here].transpose(1, 2).to(wide).tanh() * dt[:, :, here, None]
        theta = theta[:, :, -1:] % (2 * math.pi) + steps.cumsum(2)
        shared = (x[:, here].permute(0, 3, 1, 2, 4).repeat_interleave(heads // groups, 1).to(wide) for x in (q, k))
        queries, keys = (
            rotate(x + bias[:, None], theta[:, :, :, None]).flatten(2, 3)
            for x, bias in zip(shared, (q_bias, k_bias), strict=True)
        )
        values = by_rank(v[:, here], mimo_v).flatten(2, 3)

        decay, own, weight = (
            x.repeat_interleave(rank, 2) for x in (adt[..., here].to(wide).cumsum(2), now[..., here], later[..., here])
        )
        token = torch.arange(decay.shape[2], device=v.device) // rank
        gaps = (decay[..., None] - decay[:, :, None]).masked_fill(token[:, None] <= token, -math.inf)
        mixing = gaps.exp() * weight[:, :, None] + (token[:, None] == token) * own[..., None]
        out = product(queries, state) * decay[..., None].exp() + product(product(queries, keys.mT) * mixing, values)
        remaining = weight * (decay[..., -1:] - decay).exp()
        state = state * decay[..., -1:, None].exp() + product(keys.mT, values * remaining[..., None])

        out = (out if D is None else out + D[:, None, None] * values).unflatten(2, (-1, rank))
        if z is not None and mimo_z is not None:
            out = out * silu(by_rank(z[:, here], mimo_z))
        pieces.append((out * mimo_o[:, None]).sum(3).transpose(1, 2).to(v.dtype))
    return torch.cat(pieces, 1)


def cost(
    batch: int,
    seq_len: int,
    heads: int,
    groups: int,
    state_dim: int,
    value_dim: int,
    rank: int,
    rotary_divisor: int,
    dtype: torch.dtype,
    gate: bool = True,
) -> dict[str, float]:
    """The recurrence's own FLOPs. A chunked kernel does more, by an amount that depends on its chunks."""
    if heads % groups:
        raise ValueError(f"groups={groups} does not divide heads={heads}")
    if rotary_divisor not in (2, 4) or state_dim % rotary_divisor:
        raise ValueError(f"rotary_divisor must be 2 or 4, and divide state_dim={state_dim}")
    values = 2 * rank * groups * state_dim + (2 + gate) * heads * value_dim
    return {
        "flops": 4 * batch * seq_len * heads * rank * state_dim * value_dim,
        "bytes": batch * seq_len * (values * dtype.itemsize + 4 * heads * (state_dim // rotary_divisor + 3)),
    }
