"""What a block is told. It stays on its SM and takes work tiles from a counter, each one pair of query parts."""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from runner.kernels.common.sm90.buffers import Buffers
from runner.kernels.common.sm90.primitives import at, divide
from runner.kernels.common.sm90.tiling import ROWS


class Work(NamedTuple):
    """Addresses of contiguous tensors, and sizes."""

    entries: Int64
    counts: Int64
    order: Int64
    counter: Int64  # an int32 that starts at 0
    out: Int64  # [B,H,slots,D], or [B,tokens,H,D] if packed
    lse: Int64  # unless packed
    source: Int64  # if packed, as are coarse and tokens
    coarse: Int64
    tokens: Int32
    batch: Int32
    heads: Int32
    tiles: Int32
    parts: Int32
    width: Int32
    pairs: Int32


class WorkTile(NamedTuple):
    pair: Int32
    shared: Int32
    steps: Int32  # of each member; 0 when no pair is left

    def place(self, work: Work) -> tuple[Int32, Int32, Int32]:
        """The batch item, the head and the first member's part."""
        sequence, pair = divide(self.pair, (work.parts + 1) >> 1)
        return *divide(sequence, work.heads), 2 * pair

    def loads(self) -> Int32:
        return 2 * self.steps - self.shared

    def entries(self, work: Work, load: Int32) -> cute.TensorSSA:
        return at(work.entries, Int32, Int64(self.pair) * work.width + 2 * load, 2).load()


def read_work_tile(buffers: Buffers, turn: Int32) -> WorkTile:
    """It comes with the queries. The reader releases both."""
    buffers.q.consumer_wait(turn)
    return WorkTile(*(cute.arch.make_warp_uniform(buffers.tile_info[index]) for index in range(3)))


@cute.jit
def token_of(slot: Int32, work: Work, is_packed: cutlass.Constexpr) -> Int32:
    """−1 for padding, and for the second member of a last pair that has none."""
    token = Int32(-1)
    if slot < work.parts * ROWS:
        token = at(work.source, Int32, Int64(slot), 1)[0] if cutlass.const_expr(is_packed) else slot
    return token
