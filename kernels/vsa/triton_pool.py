"""One pass over packed tokens that gives each tile's mean, and can lay the tokens out in tiles on the way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.triton_tools import on_device_of
from runner.references.video_tiles import Geometry


@triton.jit(do_not_specialize=["heads", "tiles"])
def _pool(
    X: tl.tensor,
    Source: tl.tensor,
    Sizes: tl.tensor,
    Means: tl.tensor,
    Tiled: tl.tensor,
    strides: tl.tensor,
    heads: tl.tensor,
    tiles: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Neighbouring programs are heads, which lie side by side in a token."""
    program = tl.program_id(0).to(tl.int64)
    head, tile, batch = program % heads, program // heads % tiles, program // heads // tiles
    row, columns = (batch * heads + head) * tiles + tile, tl.arange(0, BLOCK_D).to(tl.int64)
    total = tl.zeros([BLOCK_D], tl.float32)
    for first in range(0, SLOTS, 64):
        slots = first + tl.arange(0, 64)[:, None]
        tokens = tl.load(Source + tile * SLOTS + slots).to(tl.int64)
        places = batch * strides[0] + tokens * strides[1] + head * strides[2] + columns[None, :] * strides[3]
        x = tl.load(X + places, (tokens >= 0) & (columns < D)[None, :], other=0.0)
        total += tl.sum(x.to(tl.float32), 0)
        if Tiled is not None:
            tl.store(Tiled + (row * SLOTS + slots) * D + columns[None, :], x, (columns < D)[None, :])
    tl.store(Means + row * D + columns, total / tl.load(Sizes + tile), columns < D)


def pool(x: Tensor, geometry: Geometry, tiled: Tensor | None = None) -> Tensor:
    """The means of x [B,L,H,D], as fp32 [B,H,n,D]. `tiled` is a contiguous [B,H,n·E,D] to fill, padding included."""
    (batch, _, heads, head_dim), tiles = x.shape, len(geometry.sizes)
    means = x.new_empty(batch, heads, tiles, head_dim, dtype=torch.float32)
    with on_device_of(x):
        _pool[(batch * heads * tiles,)](
            *(x, geometry.source, geometry.sizes, means, tiled, x.stride(), heads, tiles),
            D=head_dim,
            BLOCK_D=power_of_two(head_dim),
            SLOTS=len(geometry.source) // tiles,
            enable_fp_fusion=True,
        )
    return means
