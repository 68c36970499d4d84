"""The two warpgroups that compute, one for each member of a pair. They take turns, as in dense attention.

A warpgroup skips the other's loads, so it does not see every phase of a slot's barrier. It waits for tiles only in its
turn: by then one of the two has seen the slot's last phase end.
"""

import operator
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup

from runner.kernels.common.sm90 import softmax
from runner.kernels.common.sm90.buffers import Buffers
from runner.kernels.common.sm90.epilogue import Results, store_row, store_stats
from runner.kernels.common.sm90.mainloop import Mainloop, softmax_first_tile, softmax_lazy_rescale
from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import Operand, at, divide
from runner.kernels.common.sm90.tiling import ROWS
from runner.kernels.sparse_attention.cute.work import Work, WorkTile, read_work_tile, token_of


class Load(NamedTuple):
    count: Int32  # in the pipelines
    is_own: cutlass.Boolean

    def consumer_release(self, pipeline: Pipeline) -> None:
        """For the other warpgroup too, if that does not use it."""
        pipeline.consumer_release_as(self.count, 1 + Int32(self.is_own))


def _load(mainloop: Mainloop, item: WorkTile, before: Int32, step: Int32) -> Load:
    is_own = step >= item.shared
    return Load(before + step + Int32(is_own) * (step - item.shared + mainloop.number), is_own)


@cute.jit
def _apply_masks(scores: cute.Tensor, visible: list[Int32]) -> None:
    for member in cutlass.range_constexpr(2):
        if visible[member] < ROWS:
            softmax.apply_mask(cute.make_tensor(scores.iterator + member * ROWS // 2, ROWS // 2), [visible[member]] * 2)


def _step(mainloop: Mainloop, item: WorkTile, work: Work, before: Int32, step: Int32, is_first: bool) -> None:
    load, last = (_load(mainloop, item, before, step - n) for n in range(2))
    entries = item.entries(work, load.count - before)
    mainloop.wait_for_turn()
    mainloop.buffers.k.consumer_wait(load.count)
    scores = mainloop.issue_qk(load.count)
    if is_first:
        mainloop.acc.fill(0.0)
    else:
        mainloop.issue_pv(last.count)
    mainloop.pass_turn()
    warpgroup.wait_group(0 if is_first else 1)
    load.consumer_release(mainloop.buffers.k)
    _apply_masks(scores, [entries[member] >> 16 + 8 * mainloop.number & 0xFF for member in range(2)])
    if is_first:
        softmax_first_tile(mainloop, scores)
    else:
        warpgroup.wait_group(0)
        last.consumer_release(mainloop.buffers.v)
        softmax_lazy_rescale(mainloop, scores)


def _last_step(mainloop: Mainloop, load: Load) -> None:
    mainloop.wait_for_turn()
    mainloop.issue_pv(load.count)
    mainloop.pass_turn()
    warpgroup.wait_group(0)
    load.consumer_release(mainloop.buffers.v)


def _pairs(address: Int64, dtype: type, first: Int64, mainloop: Mainloop) -> list[cute.TensorSSA]:
    """This thread's columns of a row."""
    columns = (8 * index + mainloop.thread % 4 * 2 for index in range(mainloop.tiling.head_dim // 8))
    return [at(address, dtype, first + column, 2).load() for column in columns]


def _epilogue(mainloop: Mainloop, item: WorkTile, load: Load, gate: Operand, work: Work, is_packed: bool) -> None:
    """The gated branch's loads start before the last multiply, which hides them."""
    batch, head, part = item.place(work)
    part, sequence, size = part + mainloop.number, Int64(batch * work.heads + head), mainloop.tiling.head_dim
    slots = [part * ROWS + mainloop.thread // 32 * 16 + mainloop.thread % 32 // 4 + row for row in (0, 8)]
    tokens = [token_of(slot, work, is_packed) for slot in slots]
    if is_packed:
        tile = cutlass.min(divide(part, divide(work.parts, work.tiles)[0])[0], work.tiles - 1)
        coarse = _pairs(work.coarse, Float32, (sequence * work.tiles + tile) * size, mainloop)
        first = batch * gate.batch_stride + head * gate.head_stride
        gates = [
            _pairs(gate.address, mainloop.dtype, first + cutlass.max(x, 0) * gate.row_stride, mainloop) for x in tokens
        ]
    _last_step(mainloop, load)
    results = Results(work.out, work.lse, *[Int64(0)] * 4)
    for half, token in enumerate(tokens):
        row_max, row_sum = mainloop.stats.row_max[half], softmax.quad_reduce(mainloop.stats.row_sum[half], operator.add)
        if is_packed:
            row = (Int64(batch) * work.tokens + token) * work.heads + head
        else:
            row = sequence * (work.parts * ROWS) + token
        factor = store_stats(
            row_max,
            row_sum,
            mainloop.tiling.scale,
            row,
            results,
            (token >= 0) & (mainloop.thread % 4 == 0) & (not is_packed),
        )
        values = [mainloop.acc[index] * factor for index in softmax.row_of(mainloop.acc, half)]
        for index in range(size // 4 if is_packed else 0):
            values[index] += coarse[index // 2][index % 2] * Float32(gates[half][index // 2][index % 2])
        store_row(values, row, Int32(0), token >= 0, results, mainloop.tiling, mainloop.dtype)


@cute.jit
def consume(
    buffers: Buffers,
    gate: Operand,
    work: Work,
    scale: Float32,
    tiling: cutlass.Constexpr,
    is_packed: cutlass.Constexpr,
) -> None:
    mainloop = Mainloop(buffers, scale, tiling)
    if mainloop.number == 1:
        Mainloop.pass_turn(mainloop)  # inside a branch, the DSL takes a method's object to be changed
    turn, before = Int32(0), Int32(0)
    pair, shared, steps = read_work_tile(buffers, turn)
    while steps > 0:
        item = WorkTile(pair, shared, steps)
        Mainloop.load_q_fragment(mainloop, turn)
        _step(mainloop, item, work, before, Int32(0), True)
        for step in cutlass.range(1, steps, unroll=1):
            _step(mainloop, item, work, before, step, False)
        _epilogue(mainloop, item, _load(mainloop, item, before, steps - 1), gate, work, is_packed)
        turn, before = turn + 1, before + WorkTile.loads(item)
        pair, shared, steps = read_work_tile(buffers, turn)
    if mainloop.number == 0:  # so that no barrier is left half met
        Mainloop.wait_for_turn(mainloop)
