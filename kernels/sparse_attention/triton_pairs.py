"""A tile mask as lists for pairs of neighbouring query parts, which load the key parts that both need only once.

A part is 64 slots, and a load is two key parts. A pair's list has the loads that both members use, and then loads for
the first member and the second in turn. Each gets as many of those, and what is left over goes among the shared loads.
An entry is the key part, plus 2^16 times the keys of it that the first member sees, plus 2^24 times the second's.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.triton_tools import on_device_of


class Pairs(NamedTuple):
    entries: Tensor  # int32 [pairs, an even width]
    counts: Tensor  # int32 [pairs, 2]: shared loads, and each member's own. Their sum is at least 1
    order: Tensor  # int64 [pairs]: long lists first, so that none is left to run alone at the end
    tiles: int


@triton.jit(do_not_specialize=["tiles", "width"])
def _lists(
    Mask: tl.tensor,
    Sizes: tl.tensor,
    Entries: tl.tensor,
    Counts: tl.tensor,
    Short: tl.tensor,
    tiles: tl.tensor,
    width: tl.tensor,
    PER_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair, part, parts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tiles * PER_TILE
    member, inside = pair % tl.cdiv(parts, 2) * 2, part < parts
    keys = tl.minimum(tl.load(Sizes + part // PER_TILE, inside, other=0) - part % PER_TILE * 64, 64)
    row = Mask + pair // tl.cdiv(parts, 2) * tiles * tiles + part // PER_TILE
    first = tl.load(row + member // PER_TILE * tiles, keys > 0, other=0) != 0
    second = tl.load(row + tl.minimum(member + 1, parts - 1) // PER_TILE * tiles, keys > 0, other=0) != 0

    alone = tl.where(first == second, 0, tl.where(first, 1, 1 << 16))  # both members' counts in one sum
    totals, ranks = tl.sum(alone), tl.cumsum(alone, 0)
    own = tl.minimum(totals & 0xFFFF, totals >> 16) // 2
    rank = tl.where(first, ranks & 0xFFFF, ranks >> 16) - 1
    is_own = (alone != 0) & (rank < 2 * own)
    is_shared = ((first | second) & ~is_own).to(tl.int32)
    count = tl.sum(is_shared)
    shared = tl.maximum(tl.cdiv(count, 2), (own == 0).to(tl.int32))
    place = tl.where(is_own, 2 * (shared + rank // 2 * 2 + second) + rank % 2, tl.cumsum(is_shared, 0) - 1)
    entry = part + (tl.where(first, keys, 0) << 16) + (tl.where(second, keys, 0) << 24)
    tl.store(Entries + pair * width + place, entry, first | second)
    spare = count + tl.arange(0, 2)
    tl.store(Entries + pair * width + spare, parts, spare < 2 * shared)  # past the end, so that it loads as zeros
    tl.store(Counts + 2 * pair, shared)
    tl.store(Counts + 2 * pair + 1, own)
    tl.store(Short + pair, (shared + own) * 8 < parts * 3)


def build_pairs(mask: Tensor, sizes: Tensor, slots: int) -> Pairs:
    parts = len(sizes) * slots // 64
    pairs, width, block = mask.shape[:2].numel() * -(-parts // 2), parts + parts % 2, power_of_two(parts, 32)
    entries, counts = sizes.new_empty(pairs, width), sizes.new_empty(pairs, 2)
    is_short = sizes.new_empty(pairs, dtype=torch.uint8)
    with on_device_of(mask):
        _lists[(pairs,)](
            *(mask.contiguous().view(torch.uint8), sizes.contiguous(), entries, counts, is_short, len(sizes), width),
            PER_TILE=slots // 64,
            BLOCK=block,
            enable_fp_fusion=True,
            num_warps=4 if block <= 4096 else 16,
        )
    return Pairs(entries, counts, is_short.argsort(stable=True), len(sizes))
