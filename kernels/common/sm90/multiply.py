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


def _multiply(acc: cute.Tensor, product: cute.TiledMma, a: cute.Tensor, b: cute.Tensor, adds: bool) -> None:
    atom = cute.make_mma_atom(product.op)
    for depth in range(cute.size(a, mode=[2])):
        atom.set(warpgroup.Field.ACCUMULATE, adds or depth > 0)
        cute.gemm(atom, acc, a[None, None, depth], b[None, None, depth], acc)


def issue(product: cute.TiledMma, acc: cute.Tensor, a: cute.Tensor, b: cute.Tensor, adds: bool, *more: Any) -> None:
    """Start it, as one group for `warpgroup.wait_group`. Each of `more` is a further (product, a, b) to add."""
    warpgroup.fence()
    _multiply(acc, product, a, b, adds)
    for other, left, right in more:
        _multiply(acc, other, left, right, True)
    warpgroup.commit_group()
