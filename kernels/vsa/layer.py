"""Our layer of video sparse attention. Only keys and values are ever laid out in tiles, by the pass that pools them.
The attention kernel gathers its queries, adds the gated branch, and writes packed rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from runner.kernels.sparse_attention import triton_forward, triton_index, triton_pairs
from runner.kernels.sparse_attention.checks import check_heads
from runner.kernels.vsa.triton_pool import pool
from runner.kernels.vsa.triton_select import select
from runner.references.video_tiles import Geometry, Layout, geometry

CAPTURED: dict[int, Geometry] = {}  # a CUDA graph reads these long after `geometry` may have dropped them


def _kernel(language: str) -> tuple[Callable[..., Any], Callable[..., None]]:
    if language == "triton":
        return triton_index.build_index, triton_forward.attend
    if language != "cute":
        raise ValueError(f"language must be triton or cute, not {language!r}")
    from runner.kernels.sparse_attention.cute import forward

    return triton_pairs.build_pairs, forward.attend


def vsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    layout: Layout,
    sparsity: float = 0.8,
    *,
    stages: int | None = None,
    language: str = "triton",
) -> Tensor:
    """A layer of video sparse attention: pooling, choosing tiles, attending, and the gated coarse branch.

    Args:
        q, k, v, gate: [B,L,H,D], bf16 or fp16, in the order that `layout` describes. D is a multiple of 8 up to 128.
        layout: the prefix segments, the video and the shape of a tile.
        sparsity: the share of the video's tiles that a video tile leaves out.
        language: the attention kernel's: triton, or cute, which is faster and needs Hopper.

    Returns:
        [B,L,H,D], in q's dtype.
    """
    build_index, attend = _kernel(language)
    check_heads(q, k=k, v=v, gate=gate)
    (batch, tokens, heads, head_dim), keep = q.shape, layout.keep(sparsity)
    if tokens != layout.tokens or min(*layout.video, *layout.tile) < 1 or min(layout.prefix, default=0) < 0:
        raise ValueError(f"{layout} does not describe these {tokens} tokens")
    if layout.slots not in (64, 128, 256) or layout.tiles * layout.slots > 2**20:
        raise NotImplementedError("takes tiles of 64, 128 or 256 slots, and up to 2^20 slots")
    if q.numel() == 0:
        return q.new_empty(q.shape)
    tiling = geometry(layout, q.device)
    if q.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        CAPTURED[id(tiling)] = tiling
    with record_function("pool"):
        keys, values = (q.new_empty(batch, heads, len(tiling.source), head_dim) for _ in range(2))
        pooled_q, pooled_k, pooled_v = pool(q, tiling), pool(k, tiling, keys), pool(v, tiling, values)
    with record_function("select"):
        scores = pooled_q @ pooled_k.mT
        mask = select(scores, layout.prefix_tiles, keep, head_dim**-0.5)
        index = build_index(mask, tiling.sizes, layout.slots)
    with record_function("gate"):
        packing = triton_forward.Packing(tiling.source, gate.transpose(1, 2), scores @ pooled_v)
    del scores, mask, pooled_q, pooled_k, pooled_v
    with record_function("attend"):
        out = q.new_empty(q.shape)
        attend(q.transpose(1, 2), keys, values, index, out.transpose(1, 2), packing, stages)
    return out
