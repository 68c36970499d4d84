"""One pass over the tiles' scores that gives the top-k mask and their softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.triton_softmax import saturate
from runner.kernels.common.triton_tools import on_device_of

LOWEST = tl.constexpr(-(2**31))


@triton.jit(do_not_specialize=["tiles", "prefix", "keep"])
def _select(
    Scores: tl.tensor,
    Mask: tl.tensor,
    tiles: tl.tensor,
    prefix: tl.tensor,
    keep: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, is_video = columns < tiles, (columns >= prefix) & (columns < tiles)
    scores = tl.load(Scores + row * tiles + columns, inside)
    scores = tl.where(inside, -saturate(-saturate(scores)), -float("inf"))  # a product of finite means may overflow
    weights = tl.exp((scores - tl.max(scores)) * scale)
    tl.store(Scores + row * tiles + columns, weights / tl.sum(weights), inside)

    # As integers in the floats' order. The keep-th largest is then found a bit at a time, with no sort.
    bits = (scores + 0.0).to(tl.int32, bitcast=True)
    ranks = tl.where(is_video, bits ^ (bits >> 31 & 0x7FFFFFFF), LOWEST)
    threshold = tl.where(tl.sum((ranks >= 0).to(tl.int32)) >= keep, 0, LOWEST)
    for bit in range(30, -1, -1):
        trial = threshold + (1 << bit)
        threshold = tl.where(tl.sum((ranks >= trial).to(tl.int32)) >= keep, trial, threshold)
    ties = tl.cumsum((is_video & (ranks == threshold)).to(tl.int32), 0)
    chosen = (ranks > threshold) | ((ranks == threshold) & (ties <= keep - tl.sum((ranks > threshold).to(tl.int32))))
    tl.store(Mask + row * tiles + columns, chosen | (columns < prefix) | (row % tiles < prefix), inside)


def select(scores: Tensor, prefix: int, keep: int, scale: float) -> Tensor:
    """The mask; of equal scores, the first wins. Contiguous fp32 `scores` [B,H,n,n] become softmax(scale · scores)."""
    mask, block = torch.empty_like(scores, dtype=torch.bool), power_of_two(scores.shape[3], 32)
    with on_device_of(scores):
        _select[(scores.shape[:3].numel(),)](
            *(scores, mask.view(torch.uint8), scores.shape[3], prefix, keep, scale),
            BLOCK=block,
            enable_fp_fusion=True,
            num_warps=max(1, block // 1024),  # within one warp, a sum needs no barrier
        )
    return mask
