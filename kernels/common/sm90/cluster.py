"""Where the two blocks of a cluster each multiply half of the head dim, their warps swap scores and add them up."""

from cutlass import Float32, Int32, cute
from cutlass._mlir.dialects import llvm

from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import emit
from runner.kernels.common.sm90.tiling import Tiling

STORE = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"


def cluster_rank(tiling: Tiling) -> Int32 | int:
    return cute.arch.block_idx_in_cluster() if tiling.cluster_size > 1 else 0


def _in_other_block(pointer: cute.Pointer) -> Int32:
    operands = [Int32(pointer.toint()).ir_value(), (1 - cute.arch.block_idx_in_cluster()).ir_value()]
    return Int32(llvm.inline_asm(Int32.mlir_type, operands, "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r"))


def _send(pipeline: Pipeline, count: Int32, scores: cute.Tensor) -> None:
    """Both blocks do the same at each step, so a claim here expects what the other sends."""
    barrier = _in_other_block(pipeline.producer_acquire(count))
    target = _in_other_block(pipeline.tiles[None, cute.arch.lane_idx()].iterator)
    for quad in range(cute.size(scores) // 4):
        code = f"{STORE} [$0+{512 * quad}], {{$2, $3, $4, $5}}, [$1];"
        emit(code, "r,r,f,f,f,f", target, barrier, *(scores[4 * quad + index] for index in range(4)))


def all_reduce(pipeline: Pipeline, count: Int32, scores: cute.Tensor) -> None:
    _send(pipeline, count, scores)
    flat = cute.make_tensor(scores.iterator, cute.size(scores))
    other = cute.make_rmem_tensor(cute.size(scores), Float32)
    pipeline.consumer_wait(count)
    cute.autovec_copy(pipeline.tiles[None, cute.arch.lane_idx()], other)
    flat.store(flat.load() + other.load())
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        emit("mbarrier.arrive.shared::cluster.b64 _, [$0];", "r", _in_other_block(pipeline.barriers.iterator + 1))
