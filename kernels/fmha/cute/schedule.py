"""Cutting attention into work tiles (items), each some units against a range of keys, and putting them in order."""

import math
from typing import NamedTuple

import cutlass
from cutlass import Int32

from runner.kernels.common.sm90.masks import Mask
from runner.kernels.common.sm90.primitives import divide
from runner.kernels.fmha.cute.sequences import Sequence
from runner.kernels.fmha.cute.tiling import Variant

# The keys and values of one section: these many KV heads', within what L2 keeps easily and what it can keep at all.
SECTION_HEADS, SECTION_BYTES = 4, (8 * 2**20, 24 * 2**20)
FEWEST_TILES = 2  # in one split of the keys


class Sizes(NamedTuple):
    """The lengths are those of the tensors. A sequence may be shorter."""

    batch: Int32
    kv_heads: Int32
    group: Int32
    q_len: Int32
    kv_len: Int32
    behind: Int32  # as in Mask
    ahead: Int32
    packs: Int32  # units for each run of tokens
    cached_keys: Int32  # KV heads are worked on together, in sections that have at most this many keys
    splits: Int32
    items: Int32  # of packed sequences, the most that there can be
    full: Int32  # items before the tail


class WorkTile(NamedTuple):
    """Tokens and keys count from the start of their sequence."""

    tiles: Int32  # 0 when no work is left
    masked_tiles: Int32  # they are visited first
    last_tile: Int32
    window_tiles: Int32  # masked tiles at the start of the range
    unit: Int32  # the first
    kv_head: Int32
    split: Int32
    slice: Int32
    only_warpgroup: Int32  # in a tail item, the one warpgroup that works; otherwise −1
    batch: Int32  # this and the rest are its Sequence
    q_start: Int32
    q_len: Int32
    kv_start: Int32
    kv_len: Int32


def make_schedule(
    tiling: Variant, dims: tuple[int, ...], reach: tuple[int, int], processors: int, splits: int | None
) -> tuple[Sizes, bool]:
    """`dims` are B, Hkv, H / Hkv, T and S, and for packed sequences B is their number. `reach` is Mask's `behind` and
    `ahead`. Also gives whether the items differ enough in length for blocks to take them from a counter.

    Keys are split only where most SMs would have nothing to do. Where the last round of equal items would leave most
    of them idle, it becomes a tail of items with one unit each.
    """
    batch, kv_heads, group, q_len, kv_len = dims
    processors //= tiling.cluster_size
    behind, ahead = reach
    packs, tiles = math.ceil(group / tiling.pack), math.ceil(kv_len / tiling.block_n)
    if tiling.has_window:
        tiles = min(tiles, math.ceil((behind + ahead + tiling.units * tiling.tokens) / tiling.block_n))
    runs = math.ceil(q_len / tiling.tokens)
    if tiling.is_packed:  # each sequence, and what lies before the first and after the last, may end in a ragged block
        blocks, batch, splits = math.ceil(packs * (runs + batch + 2) / tiling.units) + batch + 2, 1, 1
    else:
        blocks = math.ceil(packs * runs / tiling.units)
    items = batch * kv_heads * blocks * tiling.slices
    splits = math.ceil(tiles / math.ceil(tiles / (splits or max(1, min(processors // items, tiles // FEWEST_TILES)))))
    items *= splits
    is_uneven = tiling.is_ragged or (runs > 1 and (ahead < q_len or tiling.has_window))
    tail = items % processors
    if is_uneven or tiling.cluster_size > 1 or tail * tiling.units > processors:
        tail = 0
    least, most = (size // (2 * (tiling.head_dim + tiling.value_dim)) for size in SECTION_BYTES)
    cached_keys = min(max(SECTION_HEADS * kv_len, least), most) if is_uneven and runs > 1 else 0
    counts = splits, items + tail * (tiling.units - 1), items - tail
    sizes = Sizes(batch, kv_heads, group, q_len, kv_len, behind, ahead, packs, cached_keys, *counts)
    return sizes, is_uneven and tiling.cluster_size == 1 and items > 2 * processors


def count_thread_blocks(tiling: Variant, items: int, processors: int, has_counter: bool) -> int:
    """Decoding reads memory a little faster if every round of items is full, which is worth a few idle SMs."""
    most = min(items, processors // tiling.cluster_size)
    even = math.ceil(items / math.ceil(items / most))
    return tiling.cluster_size * (even if tiling.is_short and not has_counter and even > 0.95 * most else most)


def _ceil(a: Int32, b: int) -> Int32:
    return divide(a + (b - 1), b)[0]


def packs_of(sizes: Sizes, tiling: Variant) -> Int32 | int:
    """A constant where it can be, since a division delays each item's loads. In a cluster, that makes ptxas spill."""
    return sizes.packs if tiling.has_packs or tiling.cluster_size > 1 else 1


def count_blocks(q_len: Int32, sizes: Sizes, tiling: Variant) -> Int32:
    """The items along one KV head's rows."""
    return _ceil(packs_of(sizes, tiling) * _ceil(q_len, tiling.tokens), tiling.units)


def order(left: Int32, heads: Int32, blocks: Int32, kv_len: Int32, sizes: Sizes) -> tuple[Int32, Int32]:
    """The KV head and the block of the item that has `left` items after it.

    Each section goes from its last blocks, which are the longest, to its first. A section with fewer heads goes
    first, so that the work ends with many short items.
    """
    section = cutlass.max(cutlass.min(divide(sizes.cached_keys, cutlass.max(kv_len, 1))[0], heads), 1)
    number, rest = divide(left, section * blocks)
    block, member = divide(rest, cutlass.min(section, heads - number * section))
    return heads - 1 - number * section - member, block


def work_tile(
    sequence: Sequence, kv_head: Int32, block: Int32, split: Int32, slice_: Int32, sizes: Sizes, tiling: Variant
) -> WorkTile:
    """Rows with no keys get one tile, all masked."""
    mask, unit = Mask(sequence.q_len, sequence.kv_len, sizes.behind, sizes.ahead), block * tiling.units
    packs = packs_of(sizes, tiling)
    first_token = divide(unit, packs)[0] * tiling.tokens
    last_token = cutlass.min((divide(unit + tiling.units - 1, packs)[0] + 1) * tiling.tokens, sequence.q_len) - 1
    start = divide(mask.start(first_token), tiling.block_n)[0] if tiling.has_window else Int32(0)
    end = _ceil(mask.end(last_token), tiling.block_n)
    share = divide(end - start + sizes.splits - 1, sizes.splits)[0]
    start += split * share
    tiles = cutlass.max(cutlass.min(end - start, share), 1)
    early = _ceil(mask.start(last_token), tiling.block_n) - start if tiling.has_window else Int32(0)
    late = start + tiles - divide(mask.end(first_token), tiling.block_n)[0]
    early = cutlass.max(cutlass.min(early, tiles), 0)
    masked = cutlass.max(cutlass.min(early + cutlass.max(late, 0), tiles), 1)
    return WorkTile(tiles, masked, start + tiles - 1, early, unit, kv_head, split, slice_, Int32(-1), *sequence)


def tile_at(item: WorkTile, step: Int32, tiling: Variant) -> Int32:
    """Tiles are visited last to first, after those that the window cuts."""
    if not tiling.has_window:
        return item.last_tile - step
    return item.last_tile + item.window_tiles - step - Int32(step < item.window_tiles) * item.tiles
