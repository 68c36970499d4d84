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


def tiling_of(x: Tensor, layout: Layout) -> Geometry:
    """Where the tokens of x [B,L,H,D] lie in tiles. It refuses a layout that does not fit."""
    if x.shape[1] != layout.tokens or min(*layout.video, *layout.tile) < 1 or min(layout.prefix, default=0) < 0:
        raise ValueError(f"{layout} does not describe these {x.shape[1]} tokens")
    if layout.slots not in (64, 128, 256) or layout.tiles * layout.slots > 2**20:
        raise NotImplementedError("takes tiles of 64, 128 or 256 slots, and up to 2^20 slots")
    tiling = geometry(layout, x.device)
    if x.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        CAPTURED[id(tiling)] = tiling
    return tiling


def attend_pooled(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    gate: Tensor,
    means: list[Tensor],
    layout: Layout,
    sparsity: float,
    stages: int | None,
    language: str,
) -> Tensor:
    """The steps after pooling. `keys` and `values` are tiled. `means` has q's, k's and v's, and is emptied."""
    (build_index, attend), tiling = _kernel(language), tiling_of(q, layout)
    with record_function("select"):
        scores = means[0] @ means[1].mT
        mask = select(scores, layout.prefix_tiles, layout.keep(sparsity), q.shape[3] ** -0.5)
        index = build_index(mask, tiling.sizes, layout.slots)
    with record_function("gate"):
        packing = triton_forward.Packing(tiling.source, gate.transpose(1, 2), scores @ means[2])
    del scores, mask, means[:]
    with record_function("attend"):
        out = q.new_empty(q.shape)
        attend(q.transpose(1, 2), keys, values, index, out.transpose(1, 2), packing, stages)
    return out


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
    _kernel(language)
    check_heads(q, k=k, v=v, gate=gate)
    layout.keep(sparsity)  # like `_kernel`, it refuses a bad argument before any work
    (batch, _, heads, head_dim), tiling = q.shape, tiling_of(q, layout)
    if q.numel() == 0:
        return q.new_empty(q.shape)
    with record_function("pool"):
        keys, values = (q.new_empty(batch, heads, len(tiling.source), head_dim) for _ in range(2))
        means = [pool(q, tiling), pool(k, tiling, keys), pool(v, tiling, values)]
    return attend_pooled(q, keys, values, gate, means, layout, sparsity, stages, language)
