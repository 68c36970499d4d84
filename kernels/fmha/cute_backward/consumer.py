"""The warpgroups that compute.

With keys held, a step is S = K·Qᵀ, dP = V·dOᵀ, dV += P·dO, dK += dS·Q and a share of dq. With queries held, the two
pairs swap their parts, and the same code gives dQ += dS·K. P and dS go from one multiply to the next in registers.

A share of dq needs both warpgroups' dS. It is computed a step late, so that neither waits for the other, and so that
some multiply is running during each piece of arithmetic: dP during P, dV during dS, and dK while dq is sent.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup

from runner.kernels.common.sm90.epilogue import runs_of, store_if, vector_of
from runner.kernels.common.sm90.multiply import issue, product_of
from runner.kernels.common.sm90.primitives import Operand, at
from runner.kernels.common.sm90.softmax import Scales, row_of
from runner.kernels.common.sm90.tiling import ROWS
from runner.kernels.fmha.cute_backward.buffers import Buffers, transposed
from runner.kernels.fmha.cute_backward.dq import DqSum
from runner.kernels.fmha.cute_backward.passes import DELTA, SHIFT, TERMS, Pass
from runner.kernels.fmha.cute_backward.scratch import Scratch, row_at
from runner.kernels.fmha.cute_backward.weights import Softmax, held_rows, weigh
from runner.kernels.fmha.cute_backward.work import Item, Place, Sizes, first_place, next_place

TWO_ONES = 0x3F803F80  # in bf16


class Gradients(NamedTuple):
    """Of the held pair."""

    first: Operand
    second: Operand
    scale: Float32  # of the scores, and so of the first's gradient


def _as_operand(pairs: cute.Tensor, product: cute.TiledMma, depth: int, dtype: Any) -> cute.Tensor:
    return cute.make_tensor(cute.recast_ptr(pairs.iterator, dtype=dtype), product.partition_shape_A((ROWS, depth)))


class Products:
    """The multiplies with a streamed tile. `which` is 0 for the first of a pair, and 1 for the second."""

    def __init__(self, buffers: Buffers, tiling: Pass, dtype: Any) -> None:
        self.buffers, self.tiling, self.dtype = buffers, tiling, dtype
        self.summed = [which for which, wanted in enumerate((tiling.needs_ds, tiling.sums_dv)) if wanted]
        self.scoring, self.folding = product_of(dtype, tiling.block), product_of(BFloat16, tiling.block, "registers")
        self.summing = [product_of(dtype, width, "registers", transposed="b") for width in tiling.widths]
        self.sums = {}
        for which in self.summed:
            shape = self.summing[which].partition_shape_C((ROWS, tiling.widths[which]))
            self.sums[which] = cute.make_rmem_tensor(shape, Float32)
            self.sums[which].fill(0.0)
        self.number = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 128) - 1

    def _terms(self, kind: int, step: Int32) -> tuple[Any, ...]:
        """The product of ones and that statistic's terms; see scratch.py. Both halves of its depth are one memory."""
        ones, whole = cute.make_rmem_tensor(4, Int32), self.folding.get_slice(0)
        ones.fill(TWO_ONES)
        slots, words = self.tiling.stages[0], self.tiling.statistics_words * self.tiling.block
        layout = cute.make_layout(
            ((8, self.tiling.block // 8), (8, 2), slots), stride=((8, 16 * TERMS), (1, 0), 2 * words)
        )
        start = cute.recast_ptr(self.buffers.statistics.iterator + 32 * kind, cute.make_swizzle(0, 4, 3), BFloat16)
        terms = whole.make_fragment_B(whole.partition_B(cute.make_tensor(start, layout)))
        slot = self.buffers.streamed[0].slot(step)
        return self.folding, _as_operand(ones, self.folding, 16, BFloat16), terms[None, None, None, slot]

    def issue_scores(self, which: int, step: Int32) -> cute.Tensor:
        """Once the step's tile has come. Where the pass folds, they are less the shift, or dP is less delta."""
        whole, pipeline = self.scoring.get_slice(0), self.buffers.streamed[which]
        halves = cute.flat_divide(self.buffers.held[which].tiles, (ROWS, self.tiling.widths[which]))
        a = whole.make_fragment_A(whole.partition_A(halves))[None, None, None, self.number, 0, 0]
        b = whole.make_fragment_B(whole.partition_B(pipeline.tiles))[None, None, None, pipeline.slot(step)]
        scores = cute.make_rmem_tensor(self.scoring.partition_shape_C((ROWS, self.tiling.block)), Float32)
        folds = self.tiling.folds if which else self.tiling.folds_shift
        issue(self.scoring, scores, a, b, False, *[self._terms((SHIFT, DELTA)[which], step)] if folds else [])
        return scores

    def issue_sum(self, which: int, step: Int32, pairs: cute.Tensor) -> None:
        product, pipeline = self.summing[which], self.buffers.streamed[which]
        whole, a = product.get_slice(0), _as_operand(pairs, product, self.tiling.block, self.dtype)
        b = whole.make_fragment_B(whole.partition_B(transposed(pipeline.tiles)))[None, None, None, pipeline.slot(step)]
        issue(product, self.sums[which], a, b, True)


def _step_for_dv(products: Products, state: Softmax, step: Int32, place: Place) -> None:
    first, second = products.buffers.streamed
    first.consumer_wait(step)
    has_large_max, scores = state.has_large_max(step), products.issue_scores(0, step)
    warpgroup.wait_group(0)
    weigh(state, scores, step, place.row, state.is_masked(place.row), has_large_max)
    cute.arch.sync_warp()
    first.consumer_release(step)
    second.consumer_wait(step)
    products.issue_sum(1, step, state.p)
    warpgroup.wait_group(0)
    second.consumer_release(step)


def _step(
    products: Products, state: Softmax, dq: DqSum | None, step: Int32, place: Place, before: Place | None
) -> None:
    """`before` is the place of the last step, if its share of dq is due."""
    (first, second), sums_dv = products.buffers.streamed, products.tiling.sums_dv
    if not products.tiling.needs_ds:
        _step_for_dv(products, state, step, place)
        return
    first.consumer_wait(step)
    if sums_dv:  # a wait between two multiplies would be held up by the first
        second.consumer_wait(step)
    has_large_max, scores = state.has_large_max(step), products.issue_scores(0, step)
    if not sums_dv:
        second.consumer_wait(step)
    dp, is_masked = products.issue_scores(1, step), state.is_masked(place.row)
    warpgroup.wait_group(1)
    weigh(state, scores, step, place.row, is_masked, has_large_max)
    has_early_dv = sums_dv and not products.tiling.packs_late
    if has_early_dv:
        products.issue_sum(1, step, state.p)
    warpgroup.wait_group(int(has_early_dv))
    if not sums_dv:
        second.consumer_release(step)
    state.find_ds(step, scores, dp)
    if dq:  # first, or ptxas puts dS off until the share's registers are taken too
        dq.publish(step, state.ds, before is not None)
    if products.tiling.packs_late:
        products.issue_sum(1, step, state.p)
    shares = dq.issue(step - 1) if dq and before else []
    products.issue_sum(0, step, state.ds)
    warpgroup.wait_group(1)
    if sums_dv:
        second.consumer_release(step)
    if dq and before:
        dq.add(step, before, shares)
    if dq:
        dq.hand_over()
    warpgroup.wait_group(0)
    first.consumer_release(step)


@cute.jit
def _sum_held(products: cutlass.Constexpr, state: cutlass.Constexpr, item: Item) -> None:
    row, head = first_place(item)
    for step in cutlass.range(item.steps, unroll=1):
        _step(products, state, None, step, Place(row, head), None)
        row, head = next_place(Place(row, head), item, products.tiling)


@cute.jit
def _sum_held_and_dq(products: cutlass.Constexpr, state: cutlass.Constexpr, dq: cutlass.Constexpr, item: Item) -> None:
    row, head = first_place(item)
    _step(products, state, dq, Int32(0), Place(row, head), None)
    for step in cutlass.range(1, item.steps, unroll=1):
        place = next_place(Place(row, head), item, products.tiling)
        _step(products, state, dq, step, place, Place(row, head))
        row, head = place
    DqSum.wait_for_both(dq, item.steps)
    shares = DqSum.issue(dq, item.steps - 1)
    warpgroup.wait_group(0)
    DqSum.add(dq, item.steps, Place(row, head), shares)
    DqSum.hand_over(dq)


def _work(products: Products, scratch: Scratch, item: Item, sizes: Sizes, scales: Scales) -> None:
    buffers, tiling, dtype = products.buffers, products.tiling, products.dtype
    state = Softmax(buffers, scratch, item, sizes, scales, tiling, dtype)
    for pipeline in filter(None, buffers.held):
        pipeline.consumer_wait(Int32(0))
    if tiling.adds_dq:
        _sum_held_and_dq(products, state, DqSum(buffers, scratch.dq, item, sizes, tiling, dtype), item)
    else:
        _sum_held(products, state, item)


def _store(products: Products, gradients: Gradients, partial: Int64 | None, item: Item, sizes: Sizes) -> None:
    """Into the gradients, or else into this split's part of `partial`."""
    tiling = products.tiling
    dims = tiling.head_dim, tiling.value_dim
    for which, sums in products.sums.items():
        for half, row in enumerate(held_rows(item)):
            values = [sums[index] if which else sums[index] * gradients.scale for index in row_of(sums, half)]
            exists, target = row < item.mask.q_len, gradients[which]
            if partial is None:
                start = row_at(target, item.batch, item.held_head, item.held_start + row)
                for column, run in runs_of(values, Int32(0), products.dtype):
                    store_if(at(target.address, Int32, (start + column) >> 1, 4), run, exists & (column < dims[which]))
                continue
            head = Int64((item.batch * sizes.kv_heads + item.held_head) * sizes.splits + item.split)
            start = (head * sizes.kv_len + item.held_start + row) * sum(dims) + which * dims[0]
            for first in range(0, dims[which], 8):
                two = vector_of(values[first // 4 : first // 4 + 2], Float32)
                store_if(at(partial, Float32, start + first + cute.arch.lane_idx() % 4 * 2, 2), two, exists)


@cute.jit
def _work_and_store(
    products: cutlass.Constexpr, gradients: Gradients, scratch: Scratch, item: Item, sizes: Sizes, scales: Scales
) -> None:
    if item.steps > 0:
        _work(products, scratch, item, sizes, scales)
    if cutlass.const_expr(not products.tiling.holds_keys):  # noqa: SIM114
        _store(products, gradients, None, item, sizes)
    elif sizes.splits == 1:
        _store(products, gradients, None, item, sizes)
    else:
        _store(products, gradients, scratch.partial, item, sizes)


def consume(
    buffers: Buffers, gradients: Gradients, scratch: Scratch, item: Item, sizes: Sizes, scales: Scales, tiling: Pass
) -> None:
    products = Products(buffers, tiling, buffers.streamed[0].tiles.element_type)
    _work_and_store(products, gradients, scratch, item, sizes, scales)
