"""Small pieces of CuTe DSL: inline PTX, addresses, and the arguments that describe a tensor."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass._mlir.dialects import llvm


class Operand(NamedTuple):
    """A tensor [B,H,L,D] whose last axis is contiguous."""

    address: Int64
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64


class Source(NamedTuple):
    atom: cute.CopyAtom
    tensor: cute.Tensor  # of coordinates


def emit(code: str, kinds: str, *operands: Any) -> None:
    """PTX that has effects and no result."""
    llvm.inline_asm(None, [x.ir_value() for x in operands], code, f"{kinds},~{{memory}}", has_side_effects=True)


def divide(a: Int32, b: Int32 | int) -> tuple[Int32, Int32]:
    """divmod for what is not negative, which takes fewer instructions."""
    quotient = Int32(cutlass.Uint32(a) // cutlass.Uint32(b))
    return quotient, a - quotient * b


def at(address: Int64, dtype: Any, offset: Int64, count: int) -> cute.Tensor:
    """`count` elements that one instruction can move."""
    size = dtype.width // 8
    start = cute.make_ptr(dtype, address + offset * size, cute.AddressSpace.gmem, assumed_align=count * size)
    return cute.make_tensor(start, count)


def pack_pair(low: Float32, high: Float32, dtype: Any) -> Int32:
    """Two 16-bit numbers in a register. Left to itself, the compiler sometimes parts them and joins them again."""
    code = f"cvt.rn.{'bf16' if dtype is cutlass.BFloat16 else 'f16'}x2.f32 $0, $1, $2;"
    return Int32(llvm.inline_asm(Int32.mlir_type, [high.ir_value(), low.ir_value()], code, "=r,f,f"))
