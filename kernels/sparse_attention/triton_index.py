"""A tile mask as lists of the 64-key parts to visit."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.triton_tools import on_device_of


class Index(NamedTuple):
    """A row is one query tile of one head."""

    parts: Tensor  # int16 [rows, parts]: the full ones first, then those that need a mask. Empty ones are left out
    counts: Tensor  # int32 [rows, 2]: full parts, and all parts
    order: Tensor  # int64 [rows]: long rows first, so that none is left to run alone at the end
    sizes: Tensor


@triton.jit
def _lists(
    Mask: tl.tensor,
    Sizes: tl.tensor,
    Parts: tl.tensor,
    Counts: tl.tensor,
    tiles: tl.tensor,
    PER_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, part = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = part < tiles * PER_TILE
    keys = tl.load(Sizes + part // PER_TILE, inside, other=0) - part % PER_TILE * 64
    chosen = (tl.load(Mask + row * tiles + part // PER_TILE, inside, other=0) != 0) & (keys > 0)
    kinds = tl.where(chosen, tl.where(keys >= 64, 1, 1 << 16), 0)  # both counts in one sum
    ranks, totals = tl.cumsum(kinds, 0), tl.sum(kinds)
    full = totals & 0xFFFF
    place = tl.where(keys >= 64, ranks & 0xFFFF, full + (ranks >> 16)) - 1
    tl.store(Parts + row * tiles * PER_TILE + place, part, chosen)
    tl.store(Counts + 2 * row, full)
    tl.store(Counts + 2 * row + 1, full + (totals >> 16))


def build_index(mask: Tensor, sizes: Tensor, slots: int) -> Index:
    rows, parts, sizes = mask.shape[:3].numel(), len(sizes) * slots // 64, sizes.contiguous()
    lists, counts = sizes.new_empty(rows, parts, dtype=torch.int16), sizes.new_empty(rows, 2)
    block = power_of_two(parts, 32)
    with on_device_of(mask):
        _lists[(rows,)](
            *(mask.contiguous().view(torch.uint8), sizes, lists, counts, len(sizes)),
            PER_TILE=slots // 64,
            BLOCK=block,
            enable_fp_fusion=True,
            num_warps=4 if block <= 4096 else 16,
        )
    is_short = counts[:, 1] * 4 < parts * 3
    return Index(lists, counts, is_short.view(torch.uint8).argsort(stable=True), sizes)
