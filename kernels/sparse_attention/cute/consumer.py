"""The two warpgroups that compute, one for each member of a pair. They take turns, as in dense attention.

A warpgroup skips the other's loads, so it does not see every phase of a slot's barrier. It waits for tiles only in its
turn: by then one of the two has seen the slot's last phase end.
"""

import operator
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup

from runner.kernels.fmha.cute import softmax
from runner.kernels.fmha.cute.buffers import Buffers, Ring
from runner.kernels.fmha.cute.producer import Operand
from runner.kernels.fmha.cute.results import Results, at, conclude, final_row
from runner.kernels.fmha.cute.schedule import divide
from runner.kernels.fmha.cute.tiling import ROWS
from runner.kernels.fmha.cute.worker import Worker, weigh_first, weigh_quickly
from runner.kernels.sparse_attention.cute.work import Ticket, Work, read_ticket, token_of


class Load(NamedTuple):
    count: Int32  # in the rings
    is_own: cutlass.Boolean

    def release(self, ring: Ring) -> None:
        """For the other warpgroup too, if that does not use it."""
        ring.release_as(self.count, 1 + Int32(self.is_own))


def _load(worker: Worker, ticket: Ticket, before: Int32, step: Int32) -> Load:
    is_own = step >= ticket.shared
    return Load(before + step + Int32(is_own) * (step - ticket.shared + worker.number), is_own)


@cute.jit
def _hide(scores: cute.Tensor, seen: list[Int32]) -> None:
    for member in cutlass.range_constexpr(2):
        if seen[member] < ROWS:
            softmax.hide(cute.make_tensor(scores.iterator + member * ROWS // 2, ROWS // 2), [seen[member]] * 2)


def _step(worker: Worker, ticket: Ticket, work: Work, before: Int32, step: Int32, is_first: bool) -> None:
    load, last = (_load(worker, ticket, before, step - n) for n in range(2))
    entries = ticket.entries(work, load.count - before)
    worker.wait_for_turn()
    worker.buffers.k.wait(load.count)
    scores = worker.start_scores(load.count)
    if is_first:
        worker.acc.fill(0.0)
    else:
        worker.start_values(last.count)
    worker.pass_turn()
    warpgroup.wait_group(0 if is_first else 1)
    load.release(worker.buffers.k)
    _hide(scores, [entries[member] >> 16 + 8 * worker.number & 0xFF for member in range(2)])
    if is_first:
        weigh_first(worker, scores)
    else:
        warpgroup.wait_group(0)
        last.release(worker.buffers.v)
        weigh_quickly(worker, scores)


def _last_step(worker: Worker, load: Load) -> None:
    worker.wait_for_turn()
    worker.start_values(load.count)
    worker.pass_turn()
    warpgroup.wait_group(0)
    load.release(worker.buffers.v)


def _pairs(address: Int64, dtype: type, first: Int64, worker: Worker) -> list[cute.TensorSSA]:
    """This thread's columns of a row."""
    columns = (8 * index + worker.thread % 4 * 2 for index in range(worker.tiling.head_dim // 8))
    return [at(address, dtype, first + column, 2).load() for column in columns]


def _finish(worker: Worker, ticket: Ticket, load: Load, gate: Operand, work: Work, is_packed: bool) -> None:
    """The gated branch's loads start before the last multiply, which hides them."""
    batch, head, part = ticket.place(work)
    part, sequence, size = part + worker.number, Int64(batch * work.heads + head), worker.tiling.head_dim
    slots = [part * ROWS + worker.thread // 32 * 16 + worker.thread % 32 // 4 + row for row in (0, 8)]
    tokens = [token_of(slot, work, is_packed) for slot in slots]
    if is_packed:
        tile = cutlass.min(divide(part, divide(work.parts, work.tiles)[0])[0], work.tiles - 1)
        coarse = _pairs(work.coarse, Float32, (sequence * work.tiles + tile) * size, worker)
        first = batch * gate.batch_stride + head * gate.head_stride
        gates = [
            _pairs(gate.address, worker.dtype, first + cutlass.max(x, 0) * gate.row_stride, worker) for x in tokens
        ]
    _last_step(worker, load)
    results = Results(work.out, work.lse, *[Int64(0)] * 4)
    for half, token in enumerate(tokens):
        top, total = worker.running.top[half], softmax.across_row(worker.running.total[half], operator.add)
        if is_packed:
            row = (Int64(batch) * work.tokens + token) * work.heads + head
        else:
            row = sequence * (work.parts * ROWS) + token
        factor = conclude(top, total, row, results, (token >= 0) & (worker.thread % 4 == 0) & (not is_packed))
        values = [worker.acc[index] * factor for index in softmax.row_of(worker.acc, half)]
        for index in range(size // 4 if is_packed else 0):
            values[index] += coarse[index // 2][index % 2] * Float32(gates[half][index // 2][index % 2])
        final_row(values, row, Int32(0), token >= 0, results, worker.tiling, worker.dtype)


@cute.jit
def consume(
    buffers: Buffers,
    gate: Operand,
    work: Work,
    scale: Float32,
    tiling: cutlass.Constexpr,
    is_packed: cutlass.Constexpr,
) -> None:
    worker = Worker(buffers, scale, tiling)
    if worker.number == 1:
        Worker.pass_turn(worker)  # inside a branch, the DSL takes a method's object to be changed
    turn, before = Int32(0), Int32(0)
    pair, shared, steps = read_ticket(buffers, turn)
    while steps > 0:
        ticket = Ticket(pair, shared, steps)
        Worker.take_queries(worker, turn)
        _step(worker, ticket, work, before, Int32(0), True)
        for step in cutlass.range(1, steps, unroll=1):
            _step(worker, ticket, work, before, step, False)
        _finish(worker, ticket, _load(worker, ticket, before, steps - 1), gate, work, is_packed)
        turn, before = turn + 1, before + Ticket.loads(ticket)
        pair, shared, steps = read_ticket(buffers, turn)
    if worker.number == 0:  # so that no barrier is left half met
        Worker.wait_for_turn(worker)
