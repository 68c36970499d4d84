"""The kernel's roles, and the host code that launches it."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.utils import SmemAllocator

from runner.kernels.common import cute_tools
from runner.kernels.common.sm90.buffers import allocate, initialise
from runner.kernels.common.sm90.epilogue import Results
from runner.kernels.common.sm90.primitives import Operand, Source
from runner.kernels.common.sm90.softmax import Scales
from runner.kernels.fmha.cute.consumer import consume
from runner.kernels.fmha.cute.producer import describe, load_first, produce_keys, produce_values
from runner.kernels.fmha.cute.results import MERGE_THREADS, merge
from runner.kernels.fmha.cute.schedule import Sizes, WorkTile
from runner.kernels.fmha.cute.scheduler import allocate_queue, first_item, initialise_queue, schedule
from runner.kernels.fmha.cute.sequences import Indices

START = 7  # a named barrier, after those of the main loop


@cute.kernel
def forward(
    q: Source,
    k: Source,
    v: Source,
    results: Results,
    indices: Indices,
    scales: Scales,
    sizes: Sizes,
    tiling: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    memory = SmemAllocator()
    queue, buffers = allocate_queue(memory), allocate(tiling, dtype, memory=memory)
    first = WorkTile(*[Int32(0)] * len(WorkTile._fields))
    if warp == 0:
        if cutlass.const_expr(not tiling.is_packed):
            first = first_item(indices, sizes, tiling)
    elif warp == 1:
        cpasync.prefetch_descriptor(k.atom)
        cpasync.prefetch_descriptor(q.atom)
        cpasync.prefetch_descriptor(v.atom)
        with cute.arch.elect_one():
            initialise(buffers, tiling)
    elif warp == 2:
        with cute.arch.elect_one():
            initialise_queue(queue, readers=2 + 4 * tiling.warpgroups)
    if cutlass.const_expr(tiling.cluster_size > 1):
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    if warp == 2:  # the scheduler needs only its own barriers
        cute.arch.sync_warp()
        cute.arch.barrier_arrive(barrier_id=START, number_of_threads=128 * (tiling.warpgroups + 1))
    else:
        cute.arch.barrier(barrier_id=START, number_of_threads=128 * (tiling.warpgroups + 1))
    if cutlass.const_expr(not tiling.is_packed):  # noqa: SIM102
        if warp == 0:
            load_first(buffers, q, k, first, indices, sizes, tiling)
    cute.arch.griddepcontrol_launch_dependents()  # so that a merge is waiting when this ends
    if warp < 4:
        if cutlass.const_expr(tiling.warpgroups > 1):
            cute.arch.setmaxregister_decrease(tiling.loading_registers)
        if warp == 0:
            produce_keys(buffers, queue, q, k, indices, sizes, tiling)
        elif warp == 1:
            produce_values(buffers, queue, v, indices, sizes, tiling)
        elif warp == 2:
            schedule(queue, indices, sizes, tiling)
    else:
        if cutlass.const_expr(tiling.warpgroups > 1):
            cute.arch.setmaxregister_increase(tiling.registers)
        consume(buffers, queue, results, sizes, scales, tiling)


@cute.jit
def launch(
    tiling: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
    q: Operand,
    k: Operand,
    v: Operand,
    results: Results,
    indices: Indices,
    scales: Scales,
    sizes: Sizes,
    blocks: Int32,
    stream: CUstream,
) -> None:
    sources = describe(q, k, v, indices, sizes, tiling, dtype)
    forward(*sources, results, indices, scales, sizes, tiling, dtype).launch(
        grid=(blocks, 1, 1),
        block=(128 * (tiling.warpgroups + 1), 1, 1),
        cluster=(2, 1, 1) if cutlass.const_expr(tiling.cluster_size > 1) else None,
        min_blocks_per_mp=1,
        stream=stream,
    )
    if sizes.splits > 1:
        count = Int32((results.rows * (tiling.value_dim // 4) + MERGE_THREADS - 1) // MERGE_THREADS)
        merge(results, sizes.splits, scales.exponent, tiling, dtype).launch(
            grid=(count, 1, 1), block=(MERGE_THREADS, 1, 1), stream=stream, use_pdl=True
        )


def examples() -> list[Any]:
    return cute_tools.examples(*[Operand] * 3, Results, Indices, Scales, Sizes)
