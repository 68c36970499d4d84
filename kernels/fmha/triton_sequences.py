"""Where a Triton program's sequence lies. Whatever the caller's offsets say, that is inside the tensors."""

import triton
import triton.language as tl


@triton.jit
def _clamped(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(x, most), least)


@triton.jit
def cached_sequence(KvStarts: tl.tensor, KvLens: tl.tensor, batch: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """Its first key, and how many it has."""
    start, end = capacity * 0, capacity
    if KvStarts is not None:
        start = _clamped(tl.load(KvStarts + batch), 0, capacity)
    if KvLens is not None:
        end = _clamped(tl.load(KvLens + batch), start, capacity)
    return start.to(tl.int64), end - start


@triton.jit
def packed_sequence(
    CuSeqlensQ: tl.tensor,
    CuSeqlensK: tl.tensor,
    count: tl.tensor,
    block: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """A block's number within its sequence, and the start and the length of that one's queries and of its keys.

    Sequence 0 is the queries before the first real one, and `count` + 1 those after the last; they have no keys.
    Sequence n has the blocks from its start // BLOCK_M + n onwards, which may be one more than it needs.
    """
    number, above, q_start = count * 0, count + 2, count * 0
    while above - number > 1:
        middle = (number + above) // 2
        start = _clamped(tl.load(CuSeqlensQ + middle - 1), 0, q_len)
        is_before = start // BLOCK_M + middle <= block
        number, above = tl.where(is_before, middle, number), tl.where(is_before, above, middle)
        q_start = tl.where(is_before, start, q_start)
    low, high = tl.maximum(number - 1, 0), tl.minimum(number, count)
    q_end = tl.where(number > count, q_len, _clamped(tl.load(CuSeqlensQ + high), q_start, q_len))
    kv_start = _clamped(tl.load(CuSeqlensK + low), 0, kv_len)
    kv_end = _clamped(tl.load(CuSeqlensK + high), kv_start, kv_len)
    own_block = block - q_start // BLOCK_M - number
    return own_block, q_start.to(tl.int64), q_end - q_start, kv_start.to(tl.int64), kv_end - kv_start


@triton.jit
def paged_tile(
    source: tl.tensor,
    strides: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    head: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    kv_len: tl.tensor,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """A tile of keys or values, zero past the sequence's end and on a page that the cache does not have."""
    keys, columns = key + tl.arange(0, HEIGHT), (column + tl.arange(0, WIDTH)).to(tl.int64)[None, :]
    page = tl.load(table + keys // PAGE, keys < kv_len, other=-1)
    rows = page.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1] + (keys % PAGE).to(tl.int64) * strides[2]
    inside = ((page >= 0) & (page < pages))[:, None] & (columns < COLUMNS)
    return tl.load(source + rows[:, None] + columns * strides[3], inside, other=0.0)
