"""The kernel's roles, and the host code that launches it."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from runner.kernels.common import cute_tools
from runner.kernels.common.sm90.buffers import allocate, initialise
from runner.kernels.common.sm90.primitives import Operand, Source
from runner.kernels.sparse_attention.cute.consumer import consume
from runner.kernels.sparse_attention.cute.producer import describe, load_tiles, schedule
from runner.kernels.sparse_attention.cute.work import Work


@cute.kernel
def forward(
    q: Operand,
    k: Source,
    v: Source,
    gate: Operand,
    work: Work,
    tiling: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
    is_packed: cutlass.Constexpr,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    buffers = allocate(tiling, dtype, words=4)
    if warp == 0:
        with cute.arch.elect_one():
            initialise(buffers, tiling, extra_q_readers=2)
    cute.arch.sync_threads()
    if warp < 4:
        cute.arch.setmaxregister_decrease(tiling.loading_registers)
        if warp == 0:
            load_tiles(buffers, buffers.k, k, work, tiling)
        elif warp == 1:
            load_tiles(buffers, buffers.v, v, work, tiling)
        elif warp == 2:
            schedule(buffers, q, work, tiling, is_packed)
    else:
        cute.arch.setmaxregister_increase(tiling.registers)
        consume(buffers, gate, work, Float32(tiling.scale), tiling, is_packed)


@cute.jit
def launch(
    tiling: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
    is_packed: cutlass.Constexpr,
    q: Operand,
    k: Operand,
    v: Operand,
    gate: Operand,
    work: Work,
    blocks: Int32,
    stream: CUstream,
) -> None:
    forward(q, *describe(k, v, work, tiling, dtype), gate, work, tiling, dtype, is_packed).launch(
        grid=(blocks, 1, 1), block=(384, 1, 1), min_blocks_per_mp=1, stream=stream
    )


def examples() -> list[Any]:
    return cute_tools.examples(*[Operand] * 4, Work)
