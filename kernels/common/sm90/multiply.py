"""A warpgroup's asynchronous multiplies (`wgmma`), which sum in fp32."""

from typing import Any

from cutlass import Float32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from runner.kernels.common.sm90.tiling import ROWS

SOURCES = {"shared": warpgroup.OperandSource.SMEM, "registers": warpgroup.OperandSource.RMEM}


def product_of(dtype: Any, width: int, a_path: str = "shared", transposed: str = "") -> cute.TiledMma:
    """A·Bᵀ, 64 rows by `width`. An operand's summed axis is the contiguous one, unless `transposed` has its letter."""
    majors = (OperandMajorMode.MN if name in transposed else OperandMajorMode.K for name in "ab")
    return hopper_helpers.make_trivial_tiled_mma(
        dtype, dtype, *majors, Float32, (1, 1, 1), (ROWS, width), SOURCES[a_path]
    )


def issue(product: cute.TiledMma, acc: cute.Tensor, a: cute.Tensor, b: cute.Tensor, adds: bool) -> None:
    """Start it, as one group for `warpgroup.wait_group`."""
    atom = cute.make_mma_atom(product.op)
    warpgroup.fence()
    for depth in range(cute.size(a, mode=[2])):
        atom.set(warpgroup.Field.ACCUMULATE, adds or depth > 0)
        cute.gemm(atom, acc, a[None, None, depth], b[None, None, depth], acc)
    warpgroup.commit_group()
