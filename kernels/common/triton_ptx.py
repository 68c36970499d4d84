"""PTX instructions that Triton does not choose by itself. The interpreter, and AMD's GPUs, get plain Triton."""

import torch
import triton
import triton.language as tl

from runner.kernels.common.devices import is_hopper

HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret and torch.version.hip is None)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To fp32. A pair of bf16 takes two instructions, where `to` takes three."""
    if HAS_PTX and x.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }",
            "=f,=f,r",
            [x],
            tl.float32,
            is_pure=True,
            pack=2,
        )
    else:
        return x.to(tl.float32)


@triton.jit
def saturated_fma(x: tl.tensor, FACTOR: tl.constexpr, TERM: tl.constexpr) -> tl.tensor:
    """x · FACTOR + TERM in fp32, clamped to [0, 1], in one instruction. NaN gives 0."""
    factor, term = tl.full(x.shape, FACTOR, tl.float32), tl.full(x.shape, TERM, tl.float32)
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "fma.rn.sat.f32 $0, $1, $2, $3;", "=f,f,f,f", [x, factor, term], tl.float32, is_pure=True, pack=1
        )
    else:
        return tl.where(x == x, tl.minimum(tl.maximum(tl.fma(x, factor, term), 0.0), 1.0), 0.0)


@triton.jit
def shift_in_sign(word: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Twice the uint32 `word`, plus the sign bit of the fp32 `x`, in one instruction."""
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $2, $1, 1;", "=r,r,f", [word, x], tl.uint32, is_pure=True, pack=1
        )
    else:
        return word << 1 | x.to(tl.uint32, bitcast=True) >> 31


def can_prefetch(x: torch.Tensor) -> bool:
    """Only Hopper can, and only where the rows of `x` are whole runs of 16 bytes."""
    sizes = (x.data_ptr(), *(n * x.itemsize for n in (*x.stride()[:-1], x.shape[-1])))
    return bool(HAS_PTX) and is_hopper(x) and x.stride(-1) == 1 and all(n % 16 == 0 for n in sizes)


@triton.jit
def prefetch(start: tl.tensor, BYTES: tl.constexpr, is_wanted: tl.tensor) -> None:
    """Have the copy engine bring these bytes into L2. 16 must divide their address and their number."""
    tl.inline_asm_elementwise(
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.lt.u32 first, $0, $3;"
        " @first cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r,r",
        [start.to(tl.int64), tl.full([], BYTES, tl.int32), is_wanted.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
