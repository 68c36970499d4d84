"""Refusing arguments that our kernels over tiles cannot take."""

import torch
from torch import Tensor

from runner.kernels.common.checks import expect

HALVES = (torch.bfloat16, torch.float16)


def check_heads(q: Tensor, **alike: Tensor) -> None:
    if q.ndim != 4 or any(x.dtype != q.dtype for x in alike.values()):
        raise ValueError(f"q, {', '.join(alike)} must have four axes and one dtype")
    expect(q, HALVES, **{name: (x, tuple(q.shape)) for name, x in alike.items()})
    if q.shape[3] % 8 or not 0 < q.shape[3] <= 128 or q.shape[:3].numel() >= 2**31 - 2**20:
        raise NotImplementedError("takes head dims that are multiples of 8, up to 128, and under 2^31 rows in all")


def check_tiles(q: Tensor, mask: Tensor, sizes: Tensor) -> int:
    """Gives the slots of one tile."""
    tiles = sizes.numel()
    if (mask.dtype, sizes.dtype, sizes.ndim) != (torch.bool, torch.int32, 1) or mask.shape != (
        *q.shape[:2],
        tiles,
        tiles,
    ):
        raise ValueError(
            f"expected a bool mask [B,H,n,n] and int32 sizes [n]; got {mask.dtype} {list(mask.shape)} "
            f"and {sizes.dtype} {list(sizes.shape)}"
        )
    if not mask.device == sizes.device == q.device:
        raise ValueError("the mask and the sizes must be on q's device")
    if not tiles or q.shape[2] not in (64 * tiles, 128 * tiles, 256 * tiles):
        raise ValueError(f"{q.shape[2]} slots are not {tiles} tiles of 64, 128 or 256")
    if q.shape[2] > 2**20:
        raise NotImplementedError("takes up to 2^20 slots")
    return q.shape[2] // tiles
