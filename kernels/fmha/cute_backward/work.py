"""Cutting the backward into items, one for each block, and finding a sequence's rows in scratch memory."""

import math
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from runner.kernels.common.sm90.masks import Mask
from runner.kernels.common.sm90.primitives import divide
from runner.kernels.fmha.cute.sequences import Indices, Sequence, cached_sequence, packed_sequence
from runner.kernels.fmha.cute_backward.passes import HELD, Pass

START_ROWS = 256  # starting and ending a block is taken to cost as much as streaming this many rows


class Sizes(NamedTuple):
    """The lengths are those of the tensors. A sequence may be shorter."""

    batch: Int32
    kv_heads: Int32
    group: Int32
    q_len: Int32
    kv_len: Int32
    behind: Int32  # as in Mask
    ahead: Int32
    padded_len: Int32  # of one head's queries in scratch memory
    splits: Int32  # blocks that hold the same keys, each for its part of the group's heads
    section_items: Int32  # unequal items are sorted by length, in sections of at least this many


class Item(NamedTuple):
    """Rows count from the start of their sequence. The mask's queries are the held rows, whichever those are."""

    mask: Mask
    batch: Int32
    held_head: Int32
    held_start: Int32  # of the sequence, in the tensor
    held_row: Int32  # the first
    streamed_start: Int32
    first_head: Int32  # of those that are streamed
    heads: Int32
    last_row: Int32  # the first of the last tile that is streamed
    steps: Int32
    split: Int32
    padded_start: Int32  # of the sequence's queries in scratch memory
    followed: Int32  # the block of the keys before also adds to the dq of tiles that start below this row


class Place(NamedTuple):
    """Of a streamed tile. Tiles go last to first, each for all its heads, so that blocks which start together read
    the same ones together."""

    row: Int32
    head: Int32


def count_tiles(length: Int32 | int, tile: int, sequences: Int32 | int, is_packed: bool) -> Int32:
    """Packed sequence n starts at tile n + its offset // tile, which leaves room for the one before."""
    return length // tile + sequences if is_packed else (length + tile - 1) // tile


def choose_splits(items: int, group: int, rows: int, is_uneven: bool, processors: int) -> int:
    """The divisor of the group that should end soonest. An item streams up to `rows` for each head, and unequal
    ones half as many on average."""

    def duration(splits: int) -> float:
        longest, rounds = group // splits * rows, items * splits / processors
        if is_uneven:
            return max(longest + START_ROWS, rounds * (longest / 2 + START_ROWS))
        return math.ceil(rounds) * (longest + START_ROWS)

    divisors = [splits for splits in range(1, min(group, processors) + 1) if group % splits == 0]
    best = min(map(duration, divisors))
    return next(splits for splits in divisors if duration(splits) <= 1.05 * best)  # splitting costs a sum afterwards


def _first_tile(sequence: Sequence, number: Int32, tile: int, of_keys: bool) -> Int32:
    return divide(sequence.kv_start if of_keys else sequence.q_start, tile)[0] + number


@cute.jit
def _packed_number(
    index: Int32, tile: cutlass.Constexpr, of_keys: cutlass.Constexpr, indices: Indices, sizes: Sizes
) -> Int32:
    """Of the last sequence that starts no later than that tile, or else 0."""
    low, high = Int32(0), indices.count
    while high - low > 1:
        middle = (low + high) >> 1
        sequence = packed_sequence(indices, middle + 1, sizes.q_len, sizes.kv_len)
        is_reached = _first_tile(sequence, middle, tile, of_keys) <= index
        low, high = Int32(cutlass.select_(is_reached, middle, low)), Int32(cutlass.select_(is_reached, high, middle))
    return low


def locate(
    batch: Int32, index: Int32, tile: int, of_keys: bool, indices: Indices, sizes: Sizes, tiling: Pass
) -> tuple[Sequence, Int32, Int32]:
    """A tile's sequence, that one's number if it is packed, and the tile's first row, which may be outside it."""
    if tiling.is_packed:
        number = _packed_number(index, tile, of_keys, indices, sizes)
        sequence = packed_sequence(indices, number + 1, sizes.q_len, sizes.kv_len)
        return sequence, number, (index - _first_tile(sequence, number, tile, of_keys)) * tile
    if tiling.is_ragged:
        return cached_sequence(indices, batch, sizes.q_len, sizes.kv_len), Int32(0), index * tile
    return Sequence(batch, Int32(0), sizes.q_len, Int32(0), sizes.kv_len), Int32(0), index * tile


def _order(heads: Int32, tiles: Int32, sizes: Sizes) -> tuple[Int32, Int32]:
    """This block's head, and how many longer tiles that head has. A section's heads share L2, and take turns. One
    with fewer heads goes first, so that the work ends with many short items."""
    section = cutlass.max(cutlass.min(divide(sizes.section_items + tiles - 1, tiles)[0], heads), 1)
    number, rest = divide(heads * tiles - 1 - cute.arch.block_idx()[0], section * tiles)
    shorter, member = divide(rest, cutlass.min(section, heads - number * section))
    return heads - 1 - number * section - member, tiles - 1 - shorter


def grid_of(indices: Indices, sizes: Sizes, tiling: Pass) -> tuple[Int32, Int32]:
    """The held heads of the whole batch, counted once for each split, and the held tiles of each."""
    length, copies = (sizes.kv_len, sizes.splits) if tiling.holds_keys else (sizes.q_len, sizes.group)
    return sizes.batch * sizes.kv_heads * copies, count_tiles(length, HELD, indices.count, tiling.is_packed)


def own_item(indices: Indices, sizes: Sizes, tiling: Pass, granule: int) -> Item:
    heads, tiles = grid_of(indices, sizes, tiling)
    head, rank = _order(heads, tiles, sizes)
    head, copy = divide(head, sizes.splits if tiling.holds_keys else sizes.group)
    batch, kv_head = divide(head, sizes.kv_heads)
    index = rank if tiling.holds_keys else tiles - 1 - rank
    sequence, number, row = locate(batch, index, HELD, tiling.holds_keys, indices, sizes, tiling)
    mask, starts = (
        Mask(sequence.q_len, sequence.kv_len, sizes.behind, sizes.ahead),
        (sequence.q_start, sequence.kv_start),
    )
    if tiling.holds_keys:
        mask, starts, count = mask.transposed(), starts[::-1], divide(sizes.group, sizes.splits)[0]
        held_head, first_head = kv_head, kv_head * sizes.group + copy * count
    else:
        held_head, first_head, count = kv_head * sizes.group + copy, kv_head, Int32(1)
    row = Int32(cutlass.select_(row < 0, mask.q_len, row))
    first = divide(mask.start(row), tiling.block)[0]
    end = divide(mask.end(cutlass.min(row + HELD, mask.q_len) - 1) + tiling.block - 1, tiling.block)[0]
    steps = Int32(row < mask.q_len) * (end - first) * count
    padded_start = _first_tile(sequence, number, granule, False) * granule
    streamed = starts[1], first_head, count, (end - 1) * tiling.block, steps
    followed = Int32(row > 0) * mask.end(row - 1)
    if tiling.is_ordered and tiling.is_packed:  # with bad offsets there may be no such block, and a wait would not end
        followed *= Int32(_packed_number(cutlass.max(index - 1, 0), HELD, True, indices, sizes) == number)
    return Item(mask, batch, held_head, starts[0], row, *streamed, copy, padded_start, followed)


def first_place(item: Item) -> Place:
    return Place(item.last_row, item.first_head)


def next_place(place: Place, item: Item, tiling: Pass) -> Place:
    wraps = Int32(place.head + 1 == item.first_head + item.heads)
    return Place(place.row - wraps * tiling.block, place.head + 1 - wraps * item.heads)


def head_in_batch(batch: Int32, head: Int32, sizes: Sizes) -> Int64:
    """The number of a query head among all of the batch's."""
    return Int64(batch * sizes.kv_heads * sizes.group + head)
