"""Attention for Hopper in CuTe DSL: checking the arguments, and making the outputs."""

import ctypes
import functools
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common import cute_tools, devices
from runner.kernels.common.counters import kept_counter
from runner.kernels.common.cute_tools import ELEMENTS
from runner.kernels.common.layouts import (
    for_tma,
    is_unit_strided,
    power_of_two,
    tma_can_read,
    tma_strides,
    unit_strided,
)
from runner.kernels.common.plans import Run, planned
from runner.kernels.common.sm90.tiling import ROWS
from runner.kernels.fmha import training
from runner.kernels.fmha.checks import ARGUMENTS, TENSORS, Problem, check_problem, output_allocator, with_positive_scale
from runner.kernels.fmha.cute import kernel
from runner.kernels.fmha.cute.schedule import count_thread_blocks, make_schedule
from runner.kernels.fmha.cute.tiling import Variant, choose

KNOBS = ("p_path", "pv_width", "warpgroups", "block_n", "stages", "keeps_statistics")
LONG = 8192  # keys


@functools.cache
def _compiled(tiling: Variant, dtype: torch.dtype) -> Any:
    return cute_tools.load(kernel.launch, (tiling, ELEMENTS[dtype]), kernel.examples(), Path(__file__).parent)


def _check(problem: Problem, per_head: bool, splits: int | None) -> None:
    check_problem(problem)
    q, k, v = problem[:3]
    if q.dtype not in ELEMENTS or q.shape[3] % 8 or v.shape[3] % 8:
        raise NotImplementedError("takes bf16 and fp16, with head dims that are multiples of 8")
    if q.shape[:3].numel() >= 2**30:
        raise NotImplementedError("takes under 2^30 rows in all")
    if problem.page_table is not None and k.shape[2] % 8:
        raise NotImplementedError(f"takes pages whose size is a multiple of 8, not {k.shape[2]}")
    if splits is not None and (type(splits) is not int or not 0 < splits <= 1024):
        raise NotImplementedError(f"splits must be 1 to 1024, not {splits!r}")
    if problem.cu_seqlens_q is not None and splits not in (None, 1):
        raise NotImplementedError("does not split the keys of packed sequences")
    if per_head and problem.is_ragged:
        raise NotImplementedError("per_head takes no packed sequences, lengths or pages")
    devices.expect_hopper(q)


def _variant(problem: Problem, knobs: dict[str, Any]) -> Variant:
    (_, heads, q_len, head_dim), (_, kv_heads, rows, value_dim) = problem.q.shape, problem.v.shape
    group = heads // kv_heads
    return choose(
        *(head_dim, value_dim, group, power_of_two(group) * q_len <= ROWS),
        **knobs,
        exact_max=not problem.normalize,
        is_long_fp16=problem.q.dtype == torch.float16 and rows >= LONG and not (problem.is_ragged or problem.window),
        has_window=problem.window is not None,
        has_softcap=problem.softcap is not None,
        is_ragged=problem.is_ragged,
        is_packed=problem.cu_seqlens_q is not None,
        page_size=0 if problem.page_table is None else rows,
    )


def _plan_launch(problem: Problem, splits: int | None, knobs: dict[str, Any]) -> Run:
    """Gives a function of the outputs and the problem's tensors."""
    (batch, heads, q_len, _), (count, kv_heads, _, value_dim) = problem.q.shape, problem.v.shape
    rows, device, tiling = batch * heads * q_len, problem.q.device, _variant(problem, knobs)
    if problem.cu_seqlens_q is not None:
        batch = count = len(problem.cu_seqlens_q) - 1
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    dims = batch, kv_heads, heads // kv_heads, q_len, problem.capacity
    sizes, has_counter = make_schedule(tiling, dims, problem.reach, processors, splits)
    if sizes.items >= (2**25 if tiling.is_packed else 2**30):  # the scheduler adds up 32 sequences' items
        raise NotImplementedError(f"the work would be cut into too many pieces ({sizes.items})")
    blocks = count_thread_blocks(tiling, sizes.items, processors, has_counter)
    partial_rows = sizes.splits * rows if sizes.splits > 1 else 0
    new_scratch = devices.allocator((partial_rows * (value_dim + 2),), torch.float32, device) if partial_rows else None
    q_strides, k_strides, v_strides = map(tma_strides, problem[:3])
    table_stride = 0 if problem.page_table is None else problem.page_table.stride(0)
    scales, compiled = problem.scales, _compiled(tiling, problem.q.dtype)

    def launch(outputs: tuple[Tensor, ...], q: Tensor, k: Tensor, v: Tensor, *indices: Tensor | None) -> None:
        partial = statistics = counter = 0
        stream = devices.current_stream(device)
        if new_scratch:
            scratch = new_scratch()
            partial = scratch.data_ptr()
            statistics = partial + 4 * partial_rows * value_dim
        if has_counter and not (counter := kept_counter(device, stream)):
            zeros = q.new_zeros(2, dtype=torch.int32)
            counter = zeros.data_ptr()
        row_sum = outputs[2].data_ptr() if len(outputs) > 2 else 0
        if tiling.keeps_statistics:  # they are the third output
            statistics, row_sum = row_sum, 0
        compiled(
            (q.data_ptr(), *q_strides),
            (k.data_ptr(), *k_strides),
            (v.data_ptr(), *v_strides),
            (outputs[0].data_ptr(), outputs[1].data_ptr(), row_sum, partial, statistics, rows),
            (counter, *[0 if x is None else x.data_ptr() for x in indices], table_stride, count),
            scales,
            sizes,
            blocks,
            ctypes.c_void_p(stream),
        )

    return launch


def _head_by_head(launch: Run) -> Run:
    def launch_each(outputs: tuple[Tensor, ...], q: Tensor, k: Tensor, v: Tensor, *indices: None) -> None:
        for item, head in itertools.product(*map(range, q.shape[:2])):
            shared = head * k.shape[1] // q.shape[1]
            launch([x[item, head] for x in outputs], q[item, head], k[item, shared], v[item, shared], *indices)

    return launch_each


def _no_keys(outputs: tuple[Tensor, ...], *_: Tensor | None) -> None:
    for x, value in zip(outputs, (0, -torch.inf, 0), strict=False):
        x.fill_(value)


def _readable(*tensors: Any) -> tuple[Any, ...]:
    return *map(for_tma, tensors[:3]), *map(unit_strided, tensors[3:])


def _plan(problem: Problem, per_head: bool = False, splits: int | None = None, *values: Any) -> Run:
    _check(problem, per_head, splits)
    q, k, v = problem[:3]
    knobs = dict(zip(KNOBS, values, strict=False))
    launch: Run
    if problem.scale is not None and problem.scale <= 0:
        return with_positive_scale(problem, lambda positive: _plan(positive, per_head, splits, *values))
    if not q.numel() or not k.numel() or not problem.capacity:
        launch = _no_keys
    elif not all(map(tma_can_read, (q, k, v))) or not all(map(is_unit_strided, problem.indices)):
        on_copies = plan(*_readable(*problem[:TENSORS]), *problem[TENSORS:], per_head, splits, *values)
        return lambda *tensors: on_copies(*_readable(*tensors))
    elif per_head:
        launch = _head_by_head(_plan_launch(problem._replace(q=q[:1, :1], k=k[:1, :1], v=v[:1, :1]), splits, knobs))
    else:
        launch = _plan_launch(problem, splits, knobs)
    allocate = output_allocator(q, (*q.shape[:3], v.shape[3]), problem.normalize, knobs.get("keeps_statistics", False))

    def run(*tensors: Any) -> tuple[Tensor, ...]:
        outputs = allocate()
        launch(outputs, *tensors)
        return outputs

    return run


def plan(*arguments: Any) -> Run:
    """`attention` for tensors laid out as these are: a Problem's fields, then per_head, splits and the KNOBS."""
    return _plan(Problem(*arguments[:ARGUMENTS]), *arguments[ARGUMENTS:])


def plan_training(problem: Problem) -> Run:
    """Its third output is each row's maximum and sum, for the backward. So the keys are never split."""
    q, k, v = (x.detach() for x in problem[:3])
    return _plan(problem._replace(q=q, k=k, v=v), False, 1, *[None] * (len(KNOBS) - 1), True)


_attention = planned(plan)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    normalize: bool = True,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    deterministic: bool = False,
    per_head: bool = False,
    splits: int | None = None,
    p_path: str | None = None,
    pv_width: int | None = None,
    warpgroups: int | None = None,
    block_n: int | None = None,
    stages: int | None = None,
    block_m: int | None = None,
    dq_path: str | None = None,
    head_splits: int | None = None,
) -> tuple[Tensor, ...]:
    """Attention on Hopper, on the current stream. `runner.ops.attention` describes the arguments and the results, and
    docs/fmha.md the knobs, which start at `per_head`. The last three are the backward's.

    It takes bf16 and fp16. D and Dv are multiples of 8, up to 512, and a page's size is a multiple of 8. An input that
    TMA cannot read is copied first.
    """
    tensors = q, k, v, cu_seqlens_q, cu_seqlens_k, kv_starts, kv_lens, page_table
    knobs = per_head, splits, p_path, pv_width, warpgroups, block_n, stages
    if training.needs_gradient(q, k, v):
        if per_head or any(x is not None for x in knobs[1:]):
            raise NotImplementedError("with gradients, the only knobs are block_m, dq_path and head_splits")
        problem = Problem(*tensors, causal, normalize, scale, window, softcap)
        return training.attention(problem, deterministic, block_m, dq_path, head_splits)
    return _attention(tensors, causal, normalize, scale, window, softcap, *knobs)
