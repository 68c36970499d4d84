"""Block-sparse attention over tiles of varying size. docs/h3_attention.md defines it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.references import quadrants, video_tiles
from runner.references.video_tiles import Layout

ELEMENTS_PER_PIECE = 2**28  # and eight times as many on a GPU, which smaller pieces would not fill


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
    """Each query tile against its own key tiles, gathered. Tiles with as many key tiles go together, in pieces."""
    shape, tiles, wide = q.shape, len(sizes), torch.promote_types(q.dtype, torch.float32)
    slots, head_dim = shape[2] // tiles, shape[3]
    real = torch.arange(slots, device=q.device) < sizes[:, None]
    # One more channel, 1 in a query and −∞ in a padding key, masks the scores with no pass over them. 8 keep alignment.
    q, k = pad(pad(q, (0, 1), value=1), (0, 7)), pad(k.masked_fill(~real.view(-1, 1), 0), (0, 8))
    k[:, :, ~real.flatten(), head_dim] = -math.inf
    q, k, v = (x.reshape(-1, slots, x.shape[3]) for x in (q, k, v))  # the tiles of every head, in one list
    mask = (mask & (sizes > 0)).flatten(0, 2)
    counts, room = mask.sum(1), ELEMENTS_PER_PIECE * (8 if q.is_cuda else 1)
    out, lse = torch.zeros_like(v), q.new_full(q.shape[:2], -math.inf, dtype=wide)
    for count in counts[counts > 0].unique().tolist():
        step = max(1, room // (count * slots * (3 * slots + 2 * head_dim)))
        rows = (counts == count).nonzero()[:, 0]
        columns = mask[rows].nonzero()[:, 1].view(-1, count)
        for some, chosen in zip(rows.split(step), columns.split(step), strict=True):
            places = ((some - some % tiles)[:, None] + chosen).flatten()
            keys, values = (x.index_select(0, places).view(len(some), count * slots, -1) for x in (k, v))
            scores = torch.baddbmm(q.new_zeros(()), q[some], keys.mT, beta=0, alpha=head_dim**-0.5)
            weights = scores.to(wide).softmax(2)
            out[some] = weights.to(v.dtype) @ values
            lse[some] = scores.amax(2) - weights.amax(2).log()
    return {"out": out.reshape(shape), "lse": lse.view(shape[:3])}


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
