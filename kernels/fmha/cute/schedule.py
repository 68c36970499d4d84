"""The tile scheduler. A block stays on its SM and takes work tiles (items): some units against a range of keys."""

import math
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from runner.kernels.common.sm90.primitives import divide
from runner.kernels.common.sm90.tiling import Tiling

CACHED_BYTES = 24 * 2**20  # of keys and values that L2 can keep for all SMs
FEWEST_TILES = 2  # in one split of the keys


class Sizes(NamedTuple):
    """A sequence is one key head of one batch item."""

    batch: Int32
    kv_heads: Int32
    group: Int32
    q_len: Int32
    kv_len: Int32
    causal_offset: Int32  # token t sees the keys below t + causal_offset
    packs: Int32  # units for each run of tokens
    blocks: Int32  # items along a sequence's rows
    section: Int32  # sequences that are worked on together
    splits: Int32
    split_tiles: Int32
    items: Int32
    full: Int32 = 0  # items before the tail


class WorkTile(NamedTuple):
    batch: Int32
    kv_head: Int32
    unit: Int32  # the first
    split: Int32
    slice: Int32
    last_tile: Int32  # tiles are visited last to first, so those that need a mask come first
    tiles: Int32
    masked_tiles: Int32
    only_warpgroup: Int32 = -1  # in a tail item, the one warpgroup that works


def make_schedule(tiling: Tiling, dims: tuple[int, ...], causal: bool, processors: int, splits: int | None) -> Sizes:
    """`dims` are B, Hkv, H / Hkv, T and S. Keys are split only where most SMs would have nothing to do.

    Where the last round would leave most of them idle, it becomes a tail of items with one unit each.
    """
    batch, kv_heads, group, q_len, kv_len = dims
    processors //= tiling.cluster_size
    packs, tiles = math.ceil(group / tiling.pack), math.ceil(kv_len / tiling.block_n)
    blocks = math.ceil(packs * math.ceil(q_len / tiling.tokens) / tiling.units)
    items = batch * kv_heads * blocks * tiling.slices
    split_tiles = math.ceil(tiles / (splits or max(1, min(processors // items, tiles // FEWEST_TILES))))
    splits = math.ceil(tiles / split_tiles)
    fitting = CACHED_BYTES // (2 * kv_len * (tiling.head_dim + tiling.value_dim))
    section = min(max(fitting, 1), batch * kv_heads) if causal else 1
    causal_offset = kv_len - q_len + 1 if causal else kv_len
    items *= splits
    tail = items % processors
    if causal or tiling.cluster_size > 1 or tail * tiling.units > processors:
        tail = 0
    counts = splits, split_tiles, items + tail * (tiling.units - 1), items - tail
    return Sizes(batch, kv_heads, group, q_len, kv_len, causal_offset, packs, blocks, section, *counts)


def _place(turn: Int32, cluster_size: int) -> Int32:
    """Long items come first, and every other turn runs backwards, which evens out the blocks' loads."""
    index, blocks = (divide(x[0], cluster_size)[0] for x in (cute.arch.block_idx(), cute.arch.grid_dim()))
    return turn * blocks + index + (turn & 1) * (blocks - 1 - 2 * index)


def count_work_tiles(sizes: Sizes, cluster_size: int = 1) -> Int32:
    """How many items this block has."""
    whole = divide(sizes.items * cluster_size, cute.arch.grid_dim()[0])[0]
    return whole + Int32(_place(whole, cluster_size) < sizes.items)


def visible_keys(sizes: Sizes, token: Int32) -> Int32:
    return cutlass.max(cutlass.min(token + sizes.causal_offset, sizes.kv_len), 0)


def work_tile_at(turn: Int32, sizes: Sizes, tiling: Tiling) -> WorkTile:
    place = _place(turn, tiling.cluster_size)
    tail, member = divide(cutlass.max(place - sizes.full, 0), tiling.units)
    only_warpgroup = member - Int32(place < sizes.full)
    rest, slice_ = divide(cutlass.min(place, sizes.full) + tail, tiling.slices)
    rest, split = divide(rest, sizes.splits)
    section, rest = divide(rest, sizes.section * sizes.blocks)
    first = section * sizes.section
    from_end, member = divide(rest, cutlass.min(sizes.section, sizes.batch * sizes.kv_heads - first))
    batch, kv_head = divide(first + member, sizes.kv_heads)
    unit = (sizes.blocks - 1 - from_end) * tiling.units

    seen_by_all = visible_keys(sizes, divide(unit, sizes.packs)[0] * tiling.tokens)
    seen_by_any = visible_keys(sizes, (divide(unit + tiling.units - 1, sizes.packs)[0] + 1) * tiling.tokens - 1)
    start = split * sizes.split_tiles
    needed = divide(seen_by_any + tiling.block_n - 1, tiling.block_n)[0] - start
    tiles = cutlass.max(cutlass.min(needed, sizes.split_tiles), 1)  # rows with no keys get one tile, all masked
    masked = cutlass.max(cutlass.min(start + tiles - divide(seen_by_all, tiling.block_n)[0], tiles), 1)
    return WorkTile(batch, kv_head, unit, split, slice_, start + tiles - 1, tiles, masked, only_warpgroup)
