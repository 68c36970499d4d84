"""Block-sparse attention over tiles of varying size. docs/h3_attention.md defines it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from runner.references import quadrants, video_tiles
from runner.references.video_tiles import Layout

ELEMENTS_PER_PIECE = 2**29


def inputs(
    batch: int,
    prefix: Sequence[int],
    frames: int,
    height: int,
    width: int,
    tile: int,
    heads: int,
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
    sparsity: float = 0.8,
    correlated: bool = True,
) -> dict[str, Tensor]:
    layout = Layout.of(prefix, frames, height, width, tile)
    sizes = video_tiles.geometry(layout, device).sizes
    tokens = video_tiles.synthetic_tokens(batch, layout, heads, head_dim, dtype, device, correlated)
    tiled = {name: video_tiles.scatter(x, layout) for name, x in tokens.items()}
    scores = video_tiles.tile_scores(*(video_tiles.pool(tiled[name], sizes) for name in "qk"))
    mask = video_tiles.select(scores, layout, sparsity)
    return {name: x.transpose(1, 2).contiguous() for name, x in tiled.items()} | {"mask": mask, "sizes": sizes.clone()}


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor) -> dict[str, Tensor]:
    """One query tile at a time, against its own key tiles gathered, so that any length fits."""
    batch, heads, _, head_dim = q.shape
    q, k, v = (x.flatten(0, 1).unflatten(1, (len(sizes), -1)) for x in (q, k, v))
    mask, slots, wide = mask.flatten(0, 1), q.shape[2], torch.promote_types(q.dtype, torch.float32)
    real = torch.arange(slots, device=q.device) < sizes[:, None]
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=wide)
    for tile, count in enumerate(mask.sum(2).amax(0).clamp(min=1).tolist()):
        step = max(1, ELEMENTS_PER_PIECE // (count * slots * (3 * slots + 2 * head_dim)))
        for some in torch.arange(len(q), device=q.device).split(step):
            wanted, chosen = mask[some, tile].byte().topk(count)
            keys, values = (x[some[:, None], chosen].flatten(1, 2) for x in (k, v))
            hidden = ~(real[chosen] & wanted.bool()[..., None]).flatten(1)[:, None]
            scores = ((q[some, tile] @ keys.mT).to(wide) / math.sqrt(head_dim)).masked_fill(hidden, -math.inf)
            lse[some, tile] = total = scores.logsumexp(2)
            out[some, tile] = (scores - total.nan_to_num(neginf=0)[..., None]).exp().to(v.dtype) @ values
    return {"out": out.reshape(batch, heads, -1, head_dim), "lse": lse.view(batch, heads, -1)}


def metrics(q: Tensor, mask: Tensor, sizes: Tensor) -> dict[str, float]:
    return quadrants.densities(mask, sizes, q.shape[2] // len(sizes))


def cost(
    batch: int,
    prefix: Sequence[int],
    frames: int,
    height: int,
    width: int,
    tile: int,
    heads: int,
    head_dim: int,
    dtype: torch.dtype,
    sparsity: float = 0.8,
) -> dict[str, float]:
    """Whole tiles count, padding and all."""
    layout = Layout.of(prefix, frames, height, width, tile)
    return video_tiles.figures(layout) | {
        "flops": 4 * batch * heads * layout.pairs(sparsity) * tile * tile * head_dim,
        "bytes": 4 * batch * heads * layout.tiles * tile * head_dim * dtype.itemsize,
    }
