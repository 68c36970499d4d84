"""Video sparse attention in two steps, so that a block can free each projection once it is pooled."""

import torch
from torch import Tensor

from runner.kernels.common.checks import expect
from runner.kernels.h3_layer.triton_rope_pool import rope_pool
from runner.kernels.sparse_attention.checks import check_heads
from runner.kernels.vsa import layer, triton_pool
from runner.references.video_tiles import Layout


def pool(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    layout: Layout,
    tiled: bool,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """`runner.ops.vsa_pool`."""
    check_heads(x)
    (batch, tokens, heads, head_dim), tiling = x.shape, layer.tiling_of(x, layout)
    if not (weight is None) == (cos is None) == (sin is None):
        raise ValueError("weight, cos and sin come together")
    if cos is not None and (cos.ndim != 2 or cos.shape[1] % 2 or cos.shape[1] > head_dim):
        raise ValueError(f"expected cos [L,R] with an even R ≤ {head_dim}; got {list(cos.shape)}")
    angles = tokens, 0 if cos is None else cos.shape[1]
    expect(x, weight=(weight, (head_dim,)), cos=(cos, angles), sin=(sin, angles))
    out = x.new_empty((batch, heads, len(tiling.source), head_dim) if tiled else x.shape)
    if x.numel() == 0:
        return out, x.new_empty(batch, heads, layout.tiles, head_dim, dtype=torch.float32)
    if weight is not None and cos is not None and sin is not None:
        return out, rope_pool(x, weight, cos, sin, eps, tiling, out, tiled)
    return (out, triton_pool.pool(x, tiling, out)) if tiled else (out.copy_(x), triton_pool.pool(x, tiling))


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    gate: Tensor,
    *means: Tensor,
    layout: Layout,
    sparsity: float,
    language: str,
) -> Tensor:
    """`runner.ops.vsa_attend`."""
    check_heads(q, gate=gate)
    layer.tiling_of(q, layout)
    batch, _, heads, head_dim = q.shape
    tiled, pooled = ((batch, heads, layout.tiles * rows, head_dim) for rows in (layout.slots, 1))
    expect(q, (q.dtype,), keys=(keys, tiled), values=(values, tiled))
    if any((x.shape, x.dtype, x.device) != (pooled, torch.float32, q.device) for x in means):
        raise ValueError(f"expected means {list(pooled)}, in fp32 on {q.device}")
    if q.numel() == 0:
        return q.new_empty(q.shape)
    keys, values = keys.contiguous(), values.contiguous()
    return layer.attend_pooled(q, keys, values, gate, list(means), layout, sparsity, None, language)
