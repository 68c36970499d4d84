"""Attention for Hopper in CuTe DSL: checking the arguments, and making the outputs."""

import functools
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common import cute_tools
from runner.kernels.common.cute_tools import ELEMENTS
from runner.kernels.common.devices import expect_hopper
from runner.kernels.common.layouts import for_tma, power_of_two
from runner.kernels.common.sm90.tiling import ROWS, Tiling
from runner.kernels.fmha.checks import check_arguments
from runner.kernels.fmha.cute import kernel
from runner.kernels.fmha.cute.schedule import plan
from runner.kernels.fmha.cute.tiling import choose


@functools.cache
def _compiled(tiling: Tiling, dtype: torch.dtype) -> Any:
    return cute_tools.load(kernel.launch, (tiling, ELEMENTS[dtype]), kernel.examples(), Path(__file__).parent)


def _check(q: Tensor, k: Tensor, v: Tensor, splits: int | None) -> None:
    check_arguments(q, k, v)
    if q.dtype not in ELEMENTS or q.shape[3] % 8 or v.shape[3] % 8:
        raise NotImplementedError("takes bf16 and fp16, with head dims that are multiples of 8")
    if q.shape[:3].numel() >= 2**30:
        raise NotImplementedError("takes under 2^30 rows in all")
    if splits is not None and (type(splits) is not int or not 0 < splits <= 1024):
        raise NotImplementedError(f"splits must be 1 to 1024, not {splits!r}")
    expect_hopper(q)


def _launch(
    q: Tensor, k: Tensor, v: Tensor, outputs: list[Tensor], causal: bool, splits: int | None, knobs: dict[str, Any]
) -> None:
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = q.shape, v.shape
    group, rows = heads // kv_heads, batch * heads * q_len
    is_short, is_raw = power_of_two(group) * q_len <= ROWS, len(outputs) > 2
    tiling = choose(head_dim, value_dim, group, is_short, exact_max=is_raw, **knobs)
    processors = torch.cuda.get_device_properties(q.device).multi_processor_count
    sizes = plan(tiling, (batch, kv_heads, group, q_len, kv_len), causal, processors, splits)
    if sizes.items >= 2**30:
        raise NotImplementedError("these knobs cut the work into too many pieces")
    partials = [q.new_empty(sizes.splits, rows, n, dtype=torch.float32) for n in (value_dim, 2) if sizes.splits > 1]
    addresses = [*(x.data_ptr() for x in outputs), 0][:3] + ([x.data_ptr() for x in partials] or [0, 0])
    blocks = tiling.cluster_size * min(sizes.items, processors // tiling.cluster_size)
    arguments = *map(cute_tools.operand, (q, k, v)), (*addresses, rows), sizes, blocks
    _compiled(tiling, q.dtype)(*arguments, cute_tools.current_stream(q))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    normalize: bool = True,
    *,
    per_head: bool = False,
    splits: int | None = None,
    p_path: str | None = None,
    pv_width: int | None = None,
    warpgroups: int | None = None,
    block_n: int | None = None,
    stages: int | None = None,
) -> tuple[Tensor, ...]:
    """(out, lse) for q [B,H,T,D], k [B,Hkv,S,D] and v [B,Hkv,S,Dv], or (out, row_max, row_sum) if not normalised.

    It runs on the current stream. An input that TMA cannot read is copied first. docs/fmha.md gives the knobs.
    """
    _check(q, k, v, splits)
    out = q.new_empty(*q.shape[:3], v.shape[3])
    outputs = [out, *(q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(1 if normalize else 2))]
    if not out.numel() or not k.shape[2]:
        return tuple(x.fill_(value) for x, value in zip(outputs, (0, -torch.inf, 0), strict=False))
    q, k, v = map(for_tma, (q, k, v))
    knobs = {"p_path": p_path, "pv_width": pv_width, "warpgroups": warpgroups, "block_n": block_n, "stages": stages}
    with torch.cuda.device(q.device):
        if not per_head:
            _launch(q, k, v, outputs, causal, splits, knobs)
            return tuple(outputs)
        for item, head in itertools.product(*map(range, q.shape[:2])):
            own, shared = ((slice(item, item + 1), slice(n, n + 1)) for n in (head, head * k.shape[1] // q.shape[1]))
            _launch(q[own], k[shared], v[shared], [x[own] for x in outputs], causal, splits, knobs)
    return tuple(outputs)
