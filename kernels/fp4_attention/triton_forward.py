"""FP4 attention's numerics on 16-bit tensor cores, which multiply its values exactly."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.profiler import record_function

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.triton_softmax import FIRST_SHIFT, max_or_zero, needs_exact_pass, saturate
from runner.kernels.common.triton_tools import descriptor, dot, on_device_of
from runner.kernels.fp4_attention.triton_rounding import nearest, round_and_scale, through_fp4
from runner.kernels.sparse_attention.checks import check_heads, check_tiles
from runner.references.fp4_attention import TWO_LEVEL, smoothed
from runner.references.quadrants import BLOCK, to_blocks

LOG2_6, HUGE = tl.constexpr(math.log2(6)), tl.constexpr(2.0**100)


@triton.jit
def _online_softmax(
    scores: tl.tensor,
    v: tl.tensor,
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    scale: tl.tensor,
    FACTOR: tl.constexpr,
    MASKED: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """One block of the online softmax, in base 2. `row_max` is scaled unless EXACT, as in common/triton_softmax.py.

    A weight over its group's scale is 6·2^(score − the group's largest), so it takes no division. Codes are kept times
    2^-14 and scales times 2^7, for `round_and_scale`.
    """
    groups = (saturate(scores) if EXACT else scores).reshape(scores.shape[0], 8, 16)
    group_max = tl.max(groups, 2)
    if EXACT:
        new_max = tl.maximum(row_max, tl.max(group_max, 1))
        group_scales = tl.exp2((group_max - max_or_zero(new_max)[:, None]) * scale)
        codes = tl.exp2((groups - max_or_zero(group_max)[:, :, None]) * scale + (LOG2_6 - 14))
        correction = tl.exp2((row_max - max_or_zero(new_max)) * scale)
    else:
        new_max = tl.maximum(row_max, tl.max(group_max, 1) * scale)
        offsets = LOG2_6 - 14 - group_max * scale
        if MASKED:  # a group may have no keys
            offsets = tl.minimum(offsets, HUGE)
        group_scales = tl.exp2(group_max * scale - new_max[:, None])
        codes = tl.exp2(groups * scale + offsets[:, :, None])
        correction = tl.exp2(row_max - new_max)
    group_scales *= FACTOR * 2**7 / 6
    rounded = nearest(tl.minimum(group_scales, 448.0 * 2**7) if FACTOR > 1 else group_scales, 2.0, 3)  # e4m3
    weights = round_and_scale(codes, rounded.to(tl.float16)[:, :, None]).reshape(scores.shape)
    row_sum = row_sum * correction + tl.sum((codes * group_scales[:, :, None]).reshape(scores.shape), 1)
    return dot(weights, v, acc * correction[:, None]), new_max, row_sum


@triton.jit
def _scores(
    q: tl.tensor, K: tl.tensor, Delta: tl.tensor, batch: tl.tensor, head: tl.tensor, key: tl.tensor, length: tl.tensor
) -> tl.tensor:
    scores = dot(q, K.load([batch, head, key, 0]).reshape(128, q.shape[1]).T, None)
    if Delta is not None:
        keys = key + tl.arange(0, 128)
        scores += tl.load(Delta + keys, keys < length, other=0.0)[None, :]
    return scores


@triton.jit
def _attend(
    q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Delta: tl.tensor,
    Listed: tl.tensor,
    Counts: tl.tensor,
    Valid: tl.tensor,
    Quads: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    FACTOR: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """One pass of a block of queries over its keys."""
    BLOCK_D: tl.constexpr = q.shape[1]
    STAGES: tl.constexpr = 1 if EXACT else None
    blocks, program, places = tl.cdiv(length, 128), tl.program_id(0), tl.arange(0, 128)
    acc, row_sum = tl.zeros([128, BLOCK_D], tl.float32), tl.zeros([128], tl.float32)
    row_max = tl.full([128], -float("inf") if EXACT else FIRST_SHIFT, tl.float32)
    if Listed is None:  # last to first, so only the first block visited can be ragged
        for number in tl.range(0, blocks if EXACT else 1, num_stages=1):
            key = (blocks - 1 - number) * 128
            scores = _scores(q, K, Delta, batch, head, key, length)
            scores = tl.where((key + places < length)[None, :], scores, -float("inf"))
            v = V.load([batch, head, key, 0]).reshape(128, BLOCK_D)
            acc, row_max, row_sum = _online_softmax(scores, v, acc, row_max, row_sum, scale, FACTOR, True, EXACT)
        if not EXACT:
            for number in range(1, blocks):
                key = (blocks - 1 - number) * 128
                v = V.load([batch, head, key, 0]).reshape(128, BLOCK_D)
                scores = _scores(q, K, Delta, batch, head, key, length)
                acc, row_max, row_sum = _online_softmax(scores, v, acc, row_max, row_sum, scale, FACTOR, False, False)
    else:
        count = tl.load(Counts + program)
        for number in tl.range(0, count, num_stages=STAGES):
            entry = program.to(tl.int64) * blocks + (count - 1 - number)
            key = tl.load(Listed + entry) * 128
            v = V.load([batch, head, key, 0]).reshape(128, BLOCK_D)
            quad = 15 if Quads is None else tl.load(Quads + entry).to(tl.int32)
            bits = (quad >> places // 64 * 2)[:, None]
            left, right = (bits & 1) * tl.load(Valid + key // 64), (bits >> 1 & 1) * tl.load(Valid + key // 64 + 1)
            visible = (places % 64)[None, :] < tl.where((places < 64)[None, :], left, right)
            scores = tl.where(visible, _scores(q, K, Delta, batch, head, key, length), -float("inf"))
            acc, row_max, row_sum = _online_softmax(scores, v, acc, row_max, row_sum, scale, FACTOR, True, EXACT)
    return acc, row_max, row_sum


@triton.jit(do_not_specialize=["heads", "length", "delta_rows"])
def _forward(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Delta: tl.tensor,
    Listed: tl.tensor,
    Counts: tl.tensor,
    Valid: tl.tensor,
    Quads: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    delta_rows: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    FACTOR: tl.constexpr,
) -> None:
    blocks = tl.cdiv(length, 128)
    program, places = tl.program_id(0), tl.arange(0, 128)
    sequence, block = program // blocks, program % blocks
    batch, head = sequence // heads, sequence % heads
    if Delta is not None:
        Delta += (sequence.to(tl.int64) * delta_rows + block % delta_rows) * length
    q = Q.load([batch, head, block * 128, 0]).reshape(128, BLOCK_D)
    acc, shift, row_sum = _attend(
        q, K, V, Delta, Listed, Counts, Valid, Quads, batch, head, length, scale, FACTOR, False
    )
    # A group of very low scores beside usual ones leaves no large shift, but its codes overflow and leave NaN.
    if needs_exact_pass(tl.where(tl.sum(acc, 1) * 0 == 0, shift, HUGE)):
        acc, shift, row_sum = _attend(
            q, K, V, Delta, Listed, Counts, Valid, Quads, batch, head, length, scale, FACTOR, True
        )

    rows, columns = (block * 128 + places)[:, None], tl.arange(0, BLOCK_D)[None, :]
    out = (acc / tl.where(row_sum == 0, 1.0, row_sum)[:, None]).to(Out.dtype.element_ty)
    tl.store(Out + (sequence.to(tl.int64) * length + rows) * D + columns, out, (rows < length) & (columns < D))


def fp4_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    sizes: Tensor | None = None,
    smooth_q: str = "none",
    smooth_k: bool = False,
    two_level: bool = False,
    *,
    zero_delta_s: bool = False,
    stages: int = 2,
) -> Tensor:
    """SageAttention3's FP4 attention, quantisation included. docs/h3_fp4_attention.md defines it.

    Args:
        q, k, v: bf16 [B,H,L,D]. D is a multiple of 16 up to 128.
        mask, sizes: bool [B,H,n,n] and int32 [n], as for `sparse_attention`. They make it block-sparse.
        smooth_q: 'none', 'block' or 'all'. The last two need delta_s, an fp32 row of L for each of q's means.
        smooth_k: subtract k's mean over the tokens first.
        two_level: scale the weights by 2688 before they are rounded.
        zero_delta_s: fill and add a delta_s of zeros without smoothing, as FastVideo does, to show what that costs.

    Returns:
        bf16 [B,H,L,D].
    """
    check_heads(q, k=k, v=v)
    batch, heads, length, head_dim = q.shape
    if head_dim % 16 or q.dtype != torch.bfloat16:
        raise NotImplementedError("takes bf16, and head dims that are multiples of 16")
    if torch.version.hip is not None:
        raise NotImplementedError("needs an NVIDIA GPU")
    if (mask is None) != (sizes is None):
        raise ValueError("mask and sizes come together")
    if q.numel() == 0:
        return q.new_empty(q.shape)
    lists: tuple[Tensor | None, ...] = (None,) * 4
    if mask is not None and sizes is not None:
        slots = check_tiles(q, mask, sizes)
        with record_function("mask_to_blocks"):
            lists = tuple(x if x is None else x.contiguous() for x in to_blocks(mask, sizes, slots))
    blocks, block_d = triton.cdiv(length, BLOCK), power_of_two(head_dim)
    with record_function("quantize"):
        q, k, means = smoothed(q, k, smooth_q, smooth_k)
        delta = None if means is None else means.float() @ k.float().mT
        if zero_delta_s and delta is None:
            delta = q.new_zeros(batch, heads, blocks, length, dtype=torch.float32)
        operands = through_fp4(q), through_fp4(k), through_fp4(v, over_tokens=True, dtype=torch.float16)
    out = q.new_empty(q.shape)
    try:
        with record_function("attend"), on_device_of(q):
            _forward[(batch * heads * blocks,)](
                *(descriptor(x, BLOCK, block_d) for x in operands),
                *(out, delta, *lists, heads, length, 1 if delta is None else delta.shape[2]),
                math.log2(math.e) / math.sqrt(head_dim),
                D=head_dim,
                BLOCK_D=block_d,
                FACTOR=float(TWO_LEVEL if two_level else 1),
                enable_fp_fusion=True,
                num_warps=8,
                num_stages=stages,
            )
    except triton.OutOfResources as error:
        raise NotImplementedError(f"{stages} stages need more shared memory than the GPU has") from error
    return out


def effect_of_zeros(out: Tensor, zero_delta_s: bool = False, **arguments: Any) -> dict[str, float]:
    """How far a result with `zero_delta_s` is from one without."""
    return {"no_delta_s_max_abs_diff": float((out - fp4_attention(**arguments)).abs().max())} if zero_delta_s else {}
