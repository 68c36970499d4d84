"""The warp that works out a block's next work tile, and the queue in which it tells the other warps.

Equal items are dealt out in turn. Unequal ones are taken from a counter, and only when the loading warp asks: an item
that is taken early waits for a block that another could have beaten to it.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.utils import SmemAllocator

from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import at, divide
from runner.kernels.fmha.cute.schedule import Sizes, WorkTile, count_blocks, order, work_tile
from runner.kernels.fmha.cute.sequences import Indices, Sequence, cached_sequence, packed_sequence
from runner.kernels.fmha.cute.tiling import Variant

SLOTS, WORDS = 4, 16


class Queue(NamedTuple):
    items: Pipeline  # tiles are [word, slot]
    requests: Pipeline  # of this and the next, only the full barrier is used
    last_values: Pipeline  # for a sequence's last tile, which the loading warp must see before the others do


def allocate_queue(memory: SmemAllocator) -> Queue:
    words = memory.allocate_tensor(Int32, cute.make_layout((WORDS, SLOTS)), 16)
    barriers = (memory.allocate_tensor(Int64, cute.make_layout((slots, 2)), 8) for slots in (SLOTS, 1, 1))
    return Queue(*(Pipeline(words, x) for x in barriers))


def initialise_queue(queue: Queue, readers: int) -> None:
    for index in range(2 * SLOTS):
        cute.arch.mbarrier_init(queue.items.barriers.iterator + index, 1 if index < SLOTS else readers)
    for pipeline in (queue.requests, queue.last_values):
        cute.arch.mbarrier_init(pipeline.barriers.iterator, 1)
    cute.arch.mbarrier_init_fence()


def read(queue: Queue, turn: Int32) -> WorkTile:
    """A warp may read it again until it releases it, which is cheaper than keeping it in registers."""
    words = queue.items.tiles[None, queue.items.slot(turn)]
    return WorkTile(*(words[index] for index in range(len(WorkTile._fields))))


def wait_for_tiles(queue: Queue, turn: Int32) -> Int32:
    queue.items.consumer_wait(turn)
    return cute.arch.make_warp_uniform(read(queue, turn).tiles)


def release(queue: Queue, turn: Int32) -> None:
    cute.arch.sync_warp()
    queue.items.consumer_release(turn)


def request(queue: Queue) -> None:
    """For the loading warp, once in each item."""
    with cute.arch.elect_one():
        queue.requests.producer_commit(Int32(0))


def _publish(queue: Queue, turn: Int32, words: tuple[Int32, ...]) -> None:
    queue.items.wait_empty(turn)
    slot = queue.items.tiles[None, queue.items.slot(turn)]
    with cute.arch.elect_one():
        for index, word in enumerate(words):
            slot[index] = word
        queue.items.producer_commit(turn)


def _dealt(turn: Int32, cluster_size: int) -> Int32:
    """Long items come first, and every other turn runs backwards, which evens out the blocks' loads."""
    index, blocks = (divide(x[0], cluster_size)[0] for x in (cute.arch.block_idx(), cute.arch.grid_dim()))
    return turn * blocks + index + (turn & 1) * (blocks - 1 - 2 * index)


@cute.jit
def _take(counter: Int64) -> Int32:
    """Adds 1 for the whole warp, and gives the number that was there."""
    taken = Int32(0)
    if cute.arch.lane_idx() == 0:
        taken = cute.arch.atomic_add(at(counter, Int32, Int64(0), 1).iterator, Int32(1))
    return cute.arch.shuffle_sync(taken, 0)


@cute.jit
def _next_place(queue: Queue, counter: Int64, turn: Int32, tiling: cutlass.Constexpr) -> Int32:
    place = _dealt(turn + 1, tiling.cluster_size)
    if counter != 0:
        Pipeline.consumer_wait(queue.requests, turn)
        place = cute.arch.grid_dim()[0] + _take(counter)
    return place


def _batched_item(place: Int32, indices: Indices, sizes: Sizes, tiling: Variant) -> WorkTile:
    tail, member = divide(cutlass.max(place - sizes.full, 0), tiling.units)
    rest, slice_ = divide(cutlass.min(place, sizes.full) + tail, tiling.slices)
    rest, split = divide(rest, sizes.splits)
    heads, blocks = sizes.batch * sizes.kv_heads, count_blocks(sizes.q_len, sizes, tiling)
    head, block = order(heads * blocks - 1 - rest, heads, blocks, sizes.kv_len, sizes)
    batch, kv_head = divide(head, sizes.kv_heads)
    if tiling.is_ragged:
        sequence = cached_sequence(indices, batch, sizes.q_len, sizes.kv_len)
    else:
        sequence = Sequence(batch, Int32(0), sizes.q_len, Int32(0), sizes.kv_len)
    item = work_tile(sequence, kv_head, block, split, slice_, sizes, tiling)
    return item._replace(only_warpgroup=member - Int32(place < sizes.full))


def first_item(indices: Indices, sizes: Sizes, tiling: Variant) -> WorkTile:
    """Every block has one, and unless the sequences are packed any warp can work it out."""
    return _batched_item(_dealt(Int32(0), tiling.cluster_size), indices, sizes, tiling)


@cute.jit
def _schedule_batch(queue: Queue, indices: Indices, sizes: Sizes, tiling: cutlass.Constexpr) -> Int32:
    turn, place = Int32(0), _dealt(Int32(0), tiling.cluster_size)
    while place < sizes.items:
        _publish(queue, turn, _batched_item(place, indices, sizes, tiling))
        turn, place = turn + 1, _next_place(queue, indices.counter, turn, tiling)
    return turn


def _running_sum(count: Int32) -> Int32:
    """Over this lane and those before it."""
    for distance in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync_up(count, distance, mask_and_clamp=0)
        count += Int32(cute.arch.lane_idx() >= distance) * earlier
    return count


def _packed_item(place: Int32, own: Sequence, own_end: Int32, sizes: Sizes, tiling: Variant) -> WorkTile:
    """Each lane has a sequence, and the place at which that one's items end."""
    lane = cute.arch.popc(cute.arch.vote_ballot_sync(own_end <= place))
    sequence = Sequence(Int32(0), *(cute.arch.shuffle_sync(x, lane) for x in own[1:]))
    left, slice_ = divide(cute.arch.shuffle_sync(own_end, lane) - 1 - place, tiling.slices)
    kv_head, block = order(left, sizes.kv_heads, count_blocks(sequence.q_len, sizes, tiling), sequence.kv_len, sizes)
    return work_tile(sequence, kv_head, block, Int32(0), slice_, sizes, tiling)


@cute.jit
def _schedule_packed(queue: Queue, indices: Indices, sizes: Sizes, tiling: cutlass.Constexpr) -> Int32:
    """Long sequences go first. The warp looks at 32 sequences at a time, in one pass for each class of length, and a
    class is the number of bits in a sequence's count of keys. The first pass only finds the highest class."""
    turn, place, passed, bits = Int32(0), _dealt(Int32(0), tiling.cluster_size), Int32(0), Int32(32)
    while bits >= 0:
        next_bits = Int32(-1)
        for first in cutlass.range(0, indices.count + 2, 32, unroll=1):
            own = packed_sequence(indices, first + cute.arch.lane_idx(), sizes.q_len, sizes.kv_len)
            own_bits = 32 - Int32(cute.arch.clz(own.kv_len))
            next_bits = cutlass.max(next_bits, Int32((own_bits < bits) & (own.q_len > 0)) * (own_bits + 1) - 1)
            count = Int32(own_bits == bits) * count_blocks(own.q_len, sizes, tiling) * sizes.kv_heads * tiling.slices
            own_end = passed + _running_sum(count)
            passed = cutlass.min(cute.arch.shuffle_sync(own_end, 31), sizes.items)  # which bad offsets could exceed
            while place < passed:
                _publish(queue, turn, _packed_item(place, own, own_end, sizes, tiling))
                turn, place = turn + 1, _next_place(queue, indices.counter, turn, tiling)
        bits = cute.arch.warp_redux_sync(next_bits, "max")
    return turn


@cute.jit
def schedule(queue: Queue, indices: Indices, sizes: Sizes, tiling: cutlass.Constexpr) -> None:
    """The counter's second word counts the blocks that have taken their last item. The last of them zeroes both."""
    if cutlass.const_expr(tiling.is_packed):
        turns = _schedule_packed(queue, indices, sizes, tiling)
    else:
        turns = _schedule_batch(queue, indices, sizes, tiling)
    _publish(queue, turns, (Int32(0),))
    if indices.counter != 0:
        cute.arch.fence_acq_rel_gpu()
        if (_take(indices.counter + 4) == cute.arch.grid_dim()[0] - 1) & (cute.arch.lane_idx() == 0):
            cute.arch.fence_acq_rel_gpu()
            at(indices.counter, Int64, Int64(0), 1)[0] = Int64(0)
