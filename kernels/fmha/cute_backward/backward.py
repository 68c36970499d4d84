"""Attention's backward for Hopper in CuTe DSL: its scratch memory, its outputs and its launch."""

import functools
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common import cute_tools
from runner.kernels.common.cute_tools import ELEMENTS, operand
from runner.kernels.common.layouts import for_tma, unit_strided
from runner.kernels.common.plans import Run, planned
from runner.kernels.fmha.checks import ARGUMENTS, TENSORS, Problem, new_gradient
from runner.kernels.fmha.cute_backward import kernel
from runner.kernels.fmha.cute_backward.passes import HELD, KINDS, TERMS, Pass, choose, granule
from runner.kernels.fmha.cute_backward.scratch import QUERIES
from runner.kernels.fmha.cute_backward.work import Sizes, choose_splits, count_tiles


@functools.cache
def _compiled(passes: tuple[Pass, ...], dtype: torch.dtype) -> Any:
    folder = Path(__file__).parent
    return cute_tools.load(kernel.launch, (passes, ELEMENTS[dtype]), kernel.examples(), folder, folder.parent / "cute")


def choose_passes(
    problem: Problem, deterministic: bool, block_m: int | None, dq_path: str | None, head_splits: int | None
) -> tuple[Pass, ...]:
    """It refuses bad knobs."""
    group = problem.q.shape[1] // problem.k.shape[1]
    if head_splits is not None and (head_splits < 1 or group % head_splits):
        raise NotImplementedError(f"head_splits must divide the {group} heads of a group, not be {head_splits}")
    return choose(
        *(problem.q.shape[3], problem.v.shape[3], deterministic, block_m, dq_path),
        has_softcap=problem.softcap is not None,
        is_ragged=problem.is_ragged,
        is_packed=problem.cu_seqlens_q is not None,
    )


def _sizes(problem: Problem, passes: tuple[Pass, ...], sequences: int, splits: int | None) -> Sizes:
    (batch, heads, q_len, _), (_, kv_heads, kv_len, _) = problem.q.shape, problem.k.shape
    (behind, ahead), is_packed, padding = problem.reach, passes[0].is_packed, granule(passes)
    processors = torch.cuda.get_device_properties(problem.q.device).multi_processor_count
    is_uneven = problem.is_ragged or ahead < q_len or behind < kv_len
    items, group = batch * kv_heads * count_tiles(kv_len, HELD, sequences, is_packed), heads // kv_heads
    splits = splits or choose_splits(
        items, group, min(q_len // sequences, behind + ahead + HELD), is_uneven, processors
    )
    padded_len = count_tiles(q_len, padding, sequences, is_packed) * padding
    if max(items * splits, batch * heads * padded_len // QUERIES, padded_len) >= 2**30:
        raise NotImplementedError("the backward would be cut into too many pieces")
    rounds = 3 if group * passes[0].widths[0] <= 64 else 1  # so that a section's queries and dq stay in L2
    section_items = rounds * processors * (is_uneven or passes[0].is_ordered)
    return Sizes(batch, kv_heads, group, q_len, kv_len, behind, ahead, padded_len, splits, section_items)


def _zeros(*tensors: Tensor) -> list[Tensor]:
    return [new_gradient(x).zero_() for x in tensors[:3]]


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _plan(*arguments: Any) -> Run:
    """Its arguments are those of `gradients`, in order."""
    problem = Problem(*arguments[:TENSORS], *arguments[TENSORS + 4 : ARGUMENTS + 4])
    deterministic, block_m, dq_path, head_splits = arguments[ARGUMENTS + 4 :]
    sequences = 1 if problem.cu_seqlens_q is None else len(problem.cu_seqlens_q) - 1
    if not problem.q.numel() or not problem.k.numel() or not sequences:
        return _zeros
    passes, device = choose_passes(problem, deterministic, block_m, dq_path, head_splits), problem.q.device
    sizes, compiled = _sizes(problem, passes, sequences, head_splits), _compiled(passes, problem.q.dtype)
    rows, dims = problem.q.shape[:2].numel() * sizes.padded_len, [problem.q.shape[3], problem.v.shape[3]]
    first = passes[0]
    words = len(KINDS) * rows, TERMS * rows * first.folds, rows * first.widths[0] * first.adds_dq, rows // 8
    *starts, scratch_size = 0, *itertools.accumulate(-(-count // 64) * 64 for count in words)
    partial_shape = sizes.batch, sizes.kv_heads, sizes.splits, sizes.kv_len, sum(dims)
    scales, scale = problem.scales, problem.scale or dims[0] ** -0.5
    is_ragged, is_packed = problem.is_ragged, passes[0].is_packed

    def run(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
        *indices, out, statistics, d_out, d_lse = others
        dq, dk, dv = map(new_gradient, (q, k, v))
        scratch = q.new_empty(scratch_size, dtype=torch.float32)
        partial = q.new_empty(partial_shape, dtype=torch.float32) if sizes.splits > 1 else None
        for x in [dq] * is_packed + ([dk, dv] if partial is None else [partial]) * is_ragged:
            x.zero_()  # no block writes the rows that are outside every sequence
        operands = [*map(for_tma, (q, k, v, out, d_out)), dq, dk, dv]
        indices, by_row = (
            [*map(unit_strided, indices)],
            [x if x is None else x.contiguous() for x in (statistics, d_lse)],
        )
        compiled(
            *map(operand, operands),
            (*map(_address, by_row), *(scratch.data_ptr() + 4 * start for start in starts), _address(partial)),
            (0, *map(_address, indices), 0, sequences),
            sizes,
            scales,
            scale,
            cute_tools.current_stream(device),
        )
        if partial is not None:
            for x, total in zip((dk, dv), partial.sum(2).split(dims, 3), strict=True):
                x.copy_(total)
        return [dq, dk, dv]

    return run


_gradients = planned(_plan)


def gradients(
    problem: Problem, out: Tensor, statistics: Tensor, d_out: Tensor, d_lse: Tensor | None, *settings: Any
) -> list[Tensor]:
    """dq, dk and dv, from what the forward's `plan_training` gave. `settings` are as `choose_passes` takes them."""
    return _gradients((*problem[:TENSORS], out, statistics, d_out, d_lse), *problem[TENSORS:], *settings)
