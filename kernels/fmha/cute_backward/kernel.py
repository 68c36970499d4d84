"""The roles in a pass, and the host code that launches all of the backward."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, cute
from cutlass.cute.nvgpu import cpasync

from runner.kernels.common import cute_tools
from runner.kernels.common.sm90.primitives import Operand, Source
from runner.kernels.common.sm90.softmax import Scales
from runner.kernels.fmha.cute.sequences import Indices
from runner.kernels.fmha.cute_backward.buffers import allocate, initialise
from runner.kernels.fmha.cute_backward.consumer import Gradients, consume
from runner.kernels.fmha.cute_backward.dq import send
from runner.kernels.fmha.cute_backward.passes import LOADING_REGISTERS, REGISTERS, WARPGROUPS, granule
from runner.kernels.fmha.cute_backward.producer import describe, produce
from runner.kernels.fmha.cute_backward.scratch import QUERIES, STRIP, Scratch, finish, prepare
from runner.kernels.fmha.cute_backward.work import Sizes, grid_of, own_item


@cute.kernel
def backward(
    first_held: Source,
    second_held: Source,
    first_streamed: Source,
    second_streamed: Source,
    gradients: Gradients,
    scratch: Scratch,
    indices: Indices,
    sizes: Sizes,
    scales: Scales,
    tiling: cutlass.Constexpr,
    padding: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    buffers = allocate(tiling, dtype)
    if warp == 0:
        with cute.arch.elect_one():
            initialise(buffers)
    elif warp == 1:
        for source in (first_held, first_streamed, second_held, second_streamed):
            cpasync.prefetch_descriptor(source.atom)
    item = own_item(indices, sizes, tiling, padding)
    cute.arch.sync_threads()
    if warp < 4:
        cute.arch.setmaxregister_decrease(LOADING_REGISTERS)
        if item.steps > 0:
            if warp == 0:
                produce(buffers, 0, first_held, first_streamed, scratch, item, sizes, tiling)
            elif warp == 1:
                produce(buffers, 1, second_held, second_streamed, scratch, item, sizes, tiling)
            elif cutlass.const_expr(tiling.adds_dq):
                send(buffers, warp - 2, scratch, item, sizes, tiling)
    else:
        cute.arch.setmaxregister_increase(REGISTERS)
        consume(buffers, gradients, scratch, item, sizes, scales, tiling)


@cute.jit
def launch(
    passes: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    d_out: Operand,
    dq: Operand,
    dk: Operand,
    dv: Operand,
    scratch: Scratch,
    indices: Indices,
    sizes: Sizes,
    scales: Scales,
    scale: Float32,
    stream: CUstream,
) -> None:
    padding, pieces = granule(passes), sizes.batch * sizes.kv_heads * sizes.group * (sizes.padded_len // QUERIES)
    prepare(out, d_out, scratch, indices, sizes, scales, passes[0], padding, dtype).launch(
        grid=(pieces, 1, 1), block=(8 * QUERIES, 1, 1), stream=stream
    )
    for number in cutlass.range_constexpr(len(passes)):
        tiling = passes[number]
        gradients = Gradients(dk if cutlass.const_expr(tiling.holds_keys) else dq, dv, scale)
        sources, (heads, tiles) = describe(q, k, v, d_out, sizes, tiling, dtype), grid_of(indices, sizes, tiling)
        backward(*sources, gradients, scratch, indices, sizes, scales, tiling, padding, dtype).launch(
            grid=(heads * tiles, 1, 1), block=(128 * (WARPGROUPS + 1), 1, 1), min_blocks_per_mp=1, stream=stream
        )
        if cutlass.const_expr(tiling.adds_dq):
            finish(dq, scratch, indices, sizes, scale, tiling, padding, dtype).launch(
                grid=(pieces, 1, 1), block=(QUERIES // 2 * tiling.widths[0] // STRIP, 1, 1), stream=stream
            )


def examples() -> list[Any]:
    *tuples, _, stream = cute_tools.examples(*[Operand] * 8, Scratch, Indices, Sizes, Scales)
    return [*tuples, Float32(0), stream]
