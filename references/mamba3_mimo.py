"""Mamba-3 MIMO, with pairwise rotation. docs/mamba3_mimo.md defines the operator."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus
from torch.utils.checkpoint import checkpoint

STATE = ("state_angle", "state_h", "state_k", "state_v")
RECOMPUTED = 2**18  # beyond this many tokens times heads, autograd's record in float64 would not fit on a GPU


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
    state: bool = False,
    packed: bool = False,
) -> dict[str, Tensor]:
    """One float32 set, of which each backend gets its own cast. `decay` multiplies the rate of decay.

    `packed` lays all the tokens in one row, and cuts that at random into three more sequences, of which one is empty.
    """
    sequences = batch + 3 * packed
    if packed:
        batch, seq_len = 1, batch * seq_len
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
        if state:
            values["state_angle"] = 6 * torch.rand(sequences, heads, angles[3]) - 3
            values["state_h"] = torch.randn(sequences, heads, value_dim, state_dim) / 4
            values["state_k"] = torch.randn(sequences, rank, heads, state_dim)
            values["state_v"] = torch.randn(sequences, heads, value_dim)
        if packed:
            cuts = torch.randint(seq_len + 1, (sequences - 2,))
            values["cu_seqlens"] = torch.cat([torch.tensor([0, seq_len]), cuts, cuts[:1]]).sort().values.int()
    absent = ("z", "mimo_z") * (not gate) + ("D",) * (not skip)
    return {name: value for name, value in values.items() if name not in absent}


def rotate(x: Tensor, theta: Tensor) -> Tensor:
    """Pair i of the last axis is (2i, 2i+1). Pairs beyond the last angle stay as they are."""
    theta = pad(theta, (0, x.shape[-1] // 2 - theta.shape[-1]))
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], theta.cos(), theta.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def to_halves(x: Tensor) -> Tensor:
    """Moves pair i of the last axis from (2i, 2i+1) to (i, N/2 + i)."""
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)


def to_pairs(x: Tensor) -> Tensor:
    return x.unflatten(-1, (2, -1)).mT.flatten(-2)


def trapezoid(dt: Tensor, trap: Tensor) -> tuple[Tensor, Tensor]:
    """A token's weight in its own output, and in all later ones, which looks one token ahead."""
    now = trap.sigmoid() * dt
    return now, now + pad((dt - now)[..., 1:], (0, 1))


def _as_tf32(x: Tensor) -> Tensor:
    """Tensor cores ignore the last 13 bits."""
    return x + ((x.detach().view(torch.int32) & -(2**13)).view(torch.float32) - x.detach())


def wrap(theta: Tensor) -> Tensor:
    """The same angles, within ±π."""
    return theta - 2 * math.pi * (theta / (2 * math.pi)).round()


def _batch(x: dict[str, Any], initial: Sequence[Tensor], tf32: bool, chunk_size: int) -> tuple[Tensor, ...]:
    """y, and the final state if there is an initial one."""
    v, dt, D = x["v"], x["dt"], x["D"]
    batch, seq_len, rank, groups, state_dim = x["q"].shape
    heads, wide = v.shape[2], torch.promote_types(v.dtype, torch.float32)
    now, later = trapezoid(dt.to(wide), x["trap"].to(wide))

    def product(a: Tensor, b: Tensor) -> Tensor:
        a, b = (_as_tf32(x) if tf32 and v.dtype == torch.float32 else x.to(v.dtype) for x in (a, b))
        return (a @ b).to(wide)

    def by_rank(x: Tensor, weights: Tensor) -> Tensor:
        return x.transpose(1, 2)[:, :, :, None].to(wide) * weights[:, None]

    def chunk(here: slice, state: Tensor, theta: Tensor) -> tuple[Tensor, ...]:
        """Inside, tensors are [batch, head, token, rank, channel]."""
        steps = math.pi * x["angles"][:, here].transpose(1, 2).to(wide).tanh() * dt[:, :, here, None]
        theta = theta[:, :, None] % (2 * math.pi) + steps.cumsum(2)
        shared = (x[n][:, here].permute(0, 3, 1, 2, 4).repeat_interleave(heads // groups, 1).to(wide) for n in "qk")
        queries, keys = (
            rotate(each + bias[:, None], theta[:, :, :, None]).flatten(2, 3)
            for each, bias in zip(shared, (x["q_bias"], x["k_bias"]), strict=True)
        )
        values = by_rank(v[:, here], x["mimo_v"]).flatten(2, 3)

        decay = x["adt"][..., here].to(wide).cumsum(2)
        decay, own, weight = (each.repeat_interleave(rank, 2) for each in (decay, now[..., here], later[..., here]))
        token = torch.arange(decay.shape[2], device=v.device) // rank
        gaps = (decay[..., None] - decay[:, :, None]).masked_fill(token[:, None] <= token, -math.inf)
        mixing = gaps.exp() * weight[:, :, None] + (token[:, None] == token) * own[..., None]
        out = product(queries, state) * decay[..., None].exp() + product(product(queries, keys.mT) * mixing, values)
        remaining = weight * (decay[..., -1:] - decay).exp()
        state = state * decay[..., -1:, None].exp() + product(keys.mT, values * remaining[..., None])

        out = (out if D is None else out + D[:, None, None] * values).unflatten(2, (-1, rank))
        if x["z"] is not None and x["mimo_z"] is not None:
            out = out * silu(by_rank(x["z"][:, here], x["mimo_z"]))
        y = (out * x["mimo_o"][:, None]).sum(3).transpose(1, 2).to(v.dtype)
        return y, state, theta[:, :, -1].clone(), keys[:, :, -rank:].transpose(1, 2).to(v.dtype, copy=True)

    state = v.new_zeros(batch, heads, state_dim, v.shape[3], dtype=wide)
    theta = v.new_zeros(batch, heads, x["angles"].shape[3], dtype=wide)
    if initial:
        theta, h, last_k, last_v = initial
        last_term = last_k.permute(0, 2, 3, 1).to(wide) @ by_rank(last_v[:, None], x["mimo_v"])[:, :, 0]
        state = h.mT + (dt - now)[..., :1, None] * last_term
    is_large = torch.is_grad_enabled() and batch * seq_len * heads > RECOMPUTED
    advance = partial(checkpoint, chunk, use_reentrant=False, preserve_rng_state=False) if is_large else chunk
    pieces = []
    for first in range(0, seq_len, chunk_size):
        y, state, theta, last_k = advance(slice(first, first + chunk_size), state, theta)
        pieces.append(y)
    return torch.cat(pieces, 1), *((wrap(theta), state.mT, last_k, v[:, -1].clone()) if initial else ())


def _packed(x: dict[str, Any], initial: Sequence[Tensor], borders: list[int], *options: Any) -> tuple[Tensor, ...]:
    """Each sequence by itself. An empty one keeps its state."""
    if borders[0] != 0 or borders[-1] != x["v"].shape[1] or borders != sorted(borders):
        raise ValueError("cu_seqlens must rise from 0 to the number of tokens")
    results = []
    for number, (start, end) in enumerate(itertools.pairwise(borders)):
        piece = {name: x[name][:, start:end] for name in ("q", "k", "v", "z", "angles") if x[name] is not None}
        piece |= {name: x[name][..., start:end] for name in ("adt", "dt", "trap")}
        own = [part[number : number + 1] for part in initial]
        results.append(_batch(x | piece, own, *options) if end > start else (piece["v"], *own))
    y, *final = zip(*results, strict=True)
    return torch.cat(y, 1), *map(torch.cat, final)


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
    state_angle: Tensor | None = None,
    state_h: Tensor | None = None,
    state_k: Tensor | None = None,
    state_v: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """The recurrence, a chunk at a time. Matrix products take operands in v's dtype; all else is fp32 or wider.

    Gives y. With an initial state, it gives y and the four parts of the final one.
    """
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be 1 or more, not {chunk_size}")
    x = {"q": q, "k": k, "v": v, "z": z, "q_bias": q_bias, "k_bias": k_bias, "angles": angles, "adt": adt, "dt": dt}
    x |= {"trap": trap, "mimo_v": mimo_v, "mimo_z": mimo_z, "mimo_o": mimo_o, "D": D}
    initial = [part for part in (state_angle, state_h, state_k, state_v) if part is not None]
    if cu_seqlens is None:
        result = _batch(x, initial, tf32, chunk_size)
    else:
        result = _packed(x, initial, cu_seqlens.tolist(), tf32, chunk_size)
    return result if initial else result[0]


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
    mode: str = "fwd",
) -> dict[str, float]:
    """The recurrence's own FLOPs. A chunked kernel does more, by an amount that depends on its chunks.

    A backward has two products for each of the forward's. It reads the inputs and y's gradient, and writes theirs.
    """
    if heads % groups:
        raise ValueError(f"groups={groups} does not divide heads={heads}")
    if rotary_divisor not in (2, 4) or state_dim % rotary_divisor:
        raise ValueError(f"rotary_divisor must be 2 or 4, and divide state_dim={state_dim}")
    output, passes = heads * value_dim * dtype.itemsize, 2 if mode == "bwd" else 1
    read = 2 * rank * groups * state_dim * dtype.itemsize + (1 + gate) * output
    read += 4 * heads * (state_dim // rotary_divisor + 3)
    return {
        "flops": passes * 4 * batch * seq_len * heads * rank * state_dim * value_dim,
        "bytes": batch * seq_len * (passes * read + output),
    }
