"""How video sparse attention cuts a sequence into tiles and chooses among them. docs/h3_attention.md defines it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

TILE_SHAPES = {64: (4, 4, 4), 256: (4, 8, 8)}


class Layout(NamedTuple):
    """A packed sequence: the prefix segments, then a video with frames slowest and width fastest."""

    prefix: tuple[int, ...]
    video: tuple[int, int, int]
    tile: tuple[int, int, int] = TILE_SHAPES[64]

    @classmethod
    def of(cls, prefix: Sequence[int], frames: int, height: int, width: int, tile: int) -> "Layout":
        if tile not in TILE_SHAPES:
            raise ValueError(f"tile must be 64 or 256, not {tile}")
        if not all(type(length) is int and length >= 0 for length in prefix):
            raise ValueError(f"prefix must list whole numbers from 0, not {prefix}")
        return cls(tuple(prefix), (frames, height, width), TILE_SHAPES[tile])

    @property
    def tokens(self) -> int:
        return sum(self.prefix) + math.prod(self.video)

    @property
    def slots(self) -> int:
        """Of one tile."""
        return math.prod(self.tile)

    @property
    def prefix_tiles(self) -> int:
        return sum(-(-length // self.slots) for length in self.prefix)

    @property
    def video_tiles(self) -> int:
        return math.prod(-(-extent // step) for extent, step in zip(self.video, self.tile, strict=True))

    @property
    def tiles(self) -> int:
        return self.prefix_tiles + self.video_tiles

    def keep(self, sparsity: float) -> int:
        """Video tiles that a video tile attends to. Rounding error is part of the rule: 0.7 of 10 keeps 4."""
        if not 0 <= sparsity <= 1:
            raise ValueError(f"sparsity must be from 0 to 1, not {sparsity}")
        return min(max(math.ceil((1 - sparsity) * self.video_tiles), 1), self.video_tiles)

    def pairs(self, sparsity: float) -> int:
        """True entries of one head's mask, whatever the data."""
        return self.prefix_tiles * self.tiles + self.video_tiles * (self.prefix_tiles + self.keep(sparsity))


class Geometry(NamedTuple):
    sizes: Tensor  # int32 [tiles]: real tokens, which fill the front of a tile
    untile: Tensor  # int64 [tokens]: each token's slot
    source: Tensor  # int32 [tiles · slots]: each slot's token, or −1


@functools.lru_cache(maxsize=16)
def geometry(layout: Layout, device: torch.device) -> Geometry:
    with torch.device("cpu"):
        pieces, first = [], 0
        for length in layout.prefix:
            pieces.append(first + torch.arange(length))
            first += -(-length // layout.slots) * layout.slots
        cell = offset = torch.tensor(0)
        for extent, step in zip(layout.video, layout.tile, strict=True):
            place = torch.arange(extent)
            cell = cell[..., None] * -(-extent // step) + place // step
            offset = offset[..., None] * (extent - place // step * step).clamp(max=step) + place % step
        untile = torch.cat([*pieces, (first + cell * layout.slots + offset).flatten()])
        source = torch.full((layout.tiles * layout.slots,), -1).index_put((untile,), torch.arange(layout.tokens))
        sizes = (source >= 0).view(layout.tiles, -1).sum(1)
    return Geometry(sizes.int().to(device), untile.to(device), source.int().to(device))


def scatter(x: Tensor, layout: Layout) -> Tensor:
    """[B,L,H,D] to [B, tiles · slots, H, D], padded with zeros."""
    tiled = x.new_zeros(x.shape[0], layout.tiles * layout.slots, *x.shape[2:])
    tiled[:, geometry(layout, x.device).untile] = x
    return tiled


def pool(tiled: Tensor, sizes: Tensor) -> Tensor:
    """Each tile's mean over its real tokens, as [B,H,tiles,D] in fp32 or wider."""
    sums = tiled.unflatten(1, (len(sizes), -1)).sum(2, dtype=torch.promote_types(tiled.dtype, torch.float32))
    return (sums / sizes[:, None, None]).transpose(1, 2)


def tile_scores(pooled_q: Tensor, pooled_k: Tensor) -> Tensor:
    return pooled_q @ pooled_k.mT / math.sqrt(pooled_q.shape[-1])


def select(scores: Tensor, layout: Layout, sparsity: float) -> Tensor:
    """Prefix rows and columns are all true. A video row also gets its best video columns."""
    first, mask = layout.prefix_tiles, torch.ones_like(scores, dtype=torch.bool)
    best = scores[..., first:, first:].topk(layout.keep(sparsity), sorted=False).indices
    mask[..., first:, first:].fill_(False).scatter_(-1, best, True)
    return mask


def synthetic_tokens(
    batch: int, layout: Layout, heads: int, head_dim: int, dtype: torch.dtype, device: torch.device, correlated: bool
) -> dict[str, Tensor]:
    """q, k and v as [B,L,H,D]. Correlated queries vary smoothly over the video, and each key is near its query."""
    q, k, v = (torch.randn(batch, layout.tokens, heads, head_dim, device=device) for _ in range(3))
    if correlated:
        coarse = torch.randn(batch, heads * head_dim, *(max(2, n // 6) for n in layout.video), device=device)
        smooth = interpolate(coarse, layout.video, mode="trilinear", align_corners=False).flatten(2).mT
        q[:, sum(layout.prefix) :].mul_(0.5).add_(smooth.unflatten(2, (heads, head_dim)))
        k.mul_(0.5).add_(q)
    return {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}


def figures(layout: Layout) -> dict[str, float]:
    return {"tokens": layout.tokens, "tiles": layout.tiles, "prefix_tiles": layout.prefix_tiles}
