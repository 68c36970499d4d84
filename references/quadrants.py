"""A tile mask at other granularities: 64-token halves, and 128×128 blocks with a mask of their quadrants."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

HALF, BLOCK = 64, 128


class Blocks(NamedTuple):
    q2k_idx: Tensor  # int32 [B,H,M,M]: each query block's key blocks, descending, then zeros
    q2k_num: Tensor  # int32 [B,H,M]
    kv_valid: Tensor  # int32 [2M]: real keys in each half
    q2k_quad: Tensor | None  # uint8, beside q2k_idx: bit 2r + c is query half r and key half c. None for wide tiles


def halves(mask: Tensor, sizes: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """The mask and sizes of the 64-token parts of tiles with that many slots."""
    if slots == HALF:
        return mask, sizes
    count = slots // HALF
    valid = (sizes[:, None] - HALF * torch.arange(count, dtype=sizes.dtype, device=sizes.device)).clamp(0, HALF)
    return mask.repeat_interleave(count, -1).repeat_interleave(count, -2), valid.flatten()


def to_blocks(mask: Tensor, sizes: Tensor, slots: int) -> Blocks:
    mask, valid = halves(mask, sizes, slots)
    if len(valid) % 2:  # an empty half, which as a query takes the first
        mask, valid = pad(mask, (0, 1, 0, 1)), pad(valid, (0, 1))
        mask[..., -1, 0] = True
    bits = (mask & (valid > 0)).view(torch.uint8)
    quads = bits[..., 0::2, 0::2] + 2 * bits[..., 0::2, 1::2] + 4 * bits[..., 1::2, 0::2] + 8 * bits[..., 1::2, 1::2]
    numbers = torch.arange(quads.shape[-1], dtype=torch.int32, device=mask.device)
    listed, order = torch.where(quads > 0, numbers, -1).sort(descending=True)
    count = (quads > 0).sum(-1, dtype=torch.int32)
    return Blocks(listed.clamp(min=0), count, valid.int(), quads.gather(-1, order) if slots % BLOCK else None)


def densities(mask: Tensor, sizes: Tensor, slots: int) -> dict[str, float]:
    """The share of the work that a kernel of each granularity would do. Halves are padded to an even number."""
    fine, valid = halves(mask, sizes, slots)
    fine = pad(fine, (0, len(valid) % 2) * 2)
    rows = fine[..., 0::2, :] | fine[..., 1::2, :]
    masks = {"tile_density": mask, "q64_k64": fine, "q128_k64": rows, "q64_k128": fine[..., 0::2] | fine[..., 1::2]}
    masks["q128_k128"] = rows[..., 0::2] | rows[..., 1::2]
    listed = to_blocks(mask, sizes, slots).q2k_num
    shares = {name: int(x.count_nonzero()) / x.numel() for name, x in masks.items()}
    return shares | {"block128_density": int(listed.sum()) / listed.numel() / listed.shape[-1]}
