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
from runner.kernels.common.layouts import for_tma, power_of_two, tma_can_read, tma_strides
from runner.kernels.common.plans import Run, after, planned
from runner.kernels.common.sm90.tiling import ROWS, Tiling
from runner.kernels.fmha.checks import check_arguments, new_outputs
from runner.kernels.fmha.cute import kernel
from runner.kernels.fmha.cute.schedule import make_schedule
from runner.kernels.fmha.cute.tiling import choose

KNOBS = ("p_path", "pv_width", "warpgroups", "block_n", "stages")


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


def _plan_launch(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, normalize: bool, splits: int | None, knobs: dict[str, Any]
) -> Run:
    """Gives a function of q, k, v and the outputs."""
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = q.shape, v.shape
    group, rows, device = heads // kv_heads, batch * heads * q_len, q.device
    tiling = choose(head_dim, value_dim, group, power_of_two(group) * q_len <= ROWS, **knobs, exact_max=not normalize)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    sizes = make_schedule(tiling, (batch, kv_heads, group, q_len, kv_len), causal, processors, splits)
    if sizes.items >= 2**30:
        raise NotImplementedError("these knobs cut the work into too many pieces")
    blocks = tiling.cluster_size * min(sizes.items, processors // tiling.cluster_size)
    partial_rows = sizes.splits * rows if sizes.splits > 1 else 0
    q_strides, k_strides, v_strides = map(tma_strides, (q, k, v))
    compiled = _compiled(tiling, q.dtype)

    def launch(q: Tensor, k: Tensor, v: Tensor, out: Tensor, first: Tensor, row_sum: Tensor | None = None) -> None:
        partial = statistics = 0
        if partial_rows:
            scratch = first.new_empty(partial_rows * (value_dim + 2))
            partial = scratch.data_ptr()
            statistics = partial + 4 * partial_rows * value_dim
        compiled(
            (q.data_ptr(), *q_strides),
            (k.data_ptr(), *k_strides),
            (v.data_ptr(), *v_strides),
            (out.data_ptr(), first.data_ptr(), 0 if row_sum is None else row_sum.data_ptr(), partial, statistics, rows),
            sizes,
            blocks,
            cute_tools.current_stream(device),
        )

    return launch


def _head_by_head(launch: Run) -> Run:
    def launch_each(q: Tensor, k: Tensor, v: Tensor, *outputs: Tensor) -> None:
        for item, head in itertools.product(*map(range, q.shape[:2])):
            shared = head * k.shape[1] // q.shape[1]
            launch(q[item, head], k[item, shared], v[item, shared], *(x[item, head] for x in outputs))

    return launch_each


def _no_keys(q: Tensor, k: Tensor, v: Tensor, *outputs: Tensor) -> None:
    for x, value in zip(outputs, (0, -torch.inf, 0), strict=False):
        x.fill_(value)


def plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    normalize: bool,
    per_head: bool = False,
    splits: int | None = None,
    *values: Any,
) -> Run:
    """`attention` for tensors laid out as these are. `values` are those of KNOBS."""
    _check(q, k, v, splits)
    knobs = dict(zip(KNOBS, values, strict=False))
    launch: Run
    if not q.numel() or not k.shape[2]:
        launch = _no_keys
    elif not all(map(tma_can_read, (q, k, v))):
        return after(for_tma, plan(for_tma(q), for_tma(k), for_tma(v), causal, normalize, per_head, splits, *values))
    elif per_head:
        launch = _head_by_head(_plan_launch(q[:1, :1], k[:1, :1], v[:1, :1], causal, normalize, splits, knobs))
    else:
        launch = _plan_launch(q, k, v, causal, normalize, splits, knobs)
    shape = (*q.shape[:3], v.shape[3])

    def run(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        outputs = new_outputs(q, shape, normalize)
        launch(q, k, v, *outputs)
        return outputs

    return run


_attention = planned(plan)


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
    """Attention on Hopper, on the current stream. docs/fmha.md gives the keyword-only knobs.

    D and Dv are multiples of 8, up to 512. An input that TMA cannot read is copied first.

    Args:
        q: [B,H,T,D], bf16 or fp16.
        k: [B,Hkv,S,D], in q's dtype. Hkv divides H.
        v: [B,Hkv,S,Dv], in q's dtype.
        causal: row i sees keys 0 to i + S − T, so the last query sees them all.
        normalize: whether to divide by each row's sum of weights.

    Returns:
        (out, lse), or (out, row_max, row_sum) if not normalised. `out` is [B,H,T,Dv] in q's dtype. The statistics are
        fp32 [B,H,T], in natural logarithms.
    """
    return _attention((q, k, v), causal, normalize, per_head, splits, p_path, pv_width, warpgroups, block_n, stages)
