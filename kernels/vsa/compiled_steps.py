"""The layer's steps around someone else's block-sparse kernel, in PyTorch and compiled."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.profiler import record_function

from runner.kernels.common.compiled import compile_afresh
from runner.references.video_tiles import Layout, geometry, select, tile_scores


def tile_and_pool(x: Tensor, source: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Packed [B,L,H,D] to tiled [B,H,tiles·slots,D], and each tile's mean as fp32 [B,H,tiles,D]."""
    tiled = torch.where(source[:, None] >= 0, x.transpose(1, 2)[:, :, source.clamp(min=0)], 0).contiguous()
    return tiled, tiled.unflatten(2, (len(sizes), -1)).sum(3, dtype=torch.float32) / sizes[:, None]


def gate_and_pack(fine: Tensor, coarse: Tensor, gate: Tensor, untile: Tensor) -> Tensor:
    """Packed [B,L,H,D] from the tiled attention and the coarse branch [B,H,tiles,D]."""
    tile = untile // (fine.shape[2] // coarse.shape[2])
    out = fine.transpose(1, 2)[:, untile] + coarse.transpose(1, 2)[:, tile] * gate
    return out.to(fine.dtype).contiguous()


def around(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The whole layer, given `attend(q, k, v, mask, sizes)` on tiled tensors."""
    before, after = compile_afresh(tile_and_pool), compile_afresh(gate_and_pack)

    def layer(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, layout: Layout, sparsity: float) -> Tensor:
        sizes, untile, source = geometry(layout, q.device)
        with record_function("pool"):
            (q, pooled_q), (k, pooled_k), (v, pooled_v) = (before(x, source, sizes) for x in (q, k, v))
        with record_function("select"):
            scores = tile_scores(pooled_q, pooled_k)
            mask = select(scores, layout, sparsity)
        with record_function("attend"):
            fine = attend(q, k, v, mask, sizes)
        with record_function("gate"):
            coarse = scores.softmax(-1) @ pooled_v
        with record_function("gather"):
            return after(fine, coarse, gate, untile)

    return layer
