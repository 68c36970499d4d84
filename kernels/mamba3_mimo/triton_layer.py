"""Mamba-3 MIMO in Triton, forwards and backwards, for any sizes and GPU.

One launch sums the angles and decays. A second walks along each sequence and stores the state before every chunk, and
for a backward also the gradient of the state after it. The rest treat all chunks at once.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.plans import Run
from runner.kernels.common.triton_tools import on_device_of
from runner.kernels.mamba3_mimo import triton_keys, triton_schedule, triton_states, triton_values
from runner.kernels.mamba3_mimo.checks import TENSORS, WEIGHTS, by_name
from runner.kernels.mamba3_mimo.operands import new_like
from runner.kernels.mamba3_mimo.triton_tiles import FACTORS, Sizes

SHARED = ("q", "k", "v", "z", "q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o")  # every kernel's first arguments
ROWS = 64
RUN = 8  # chunks whose shares of the mimo weights' gradients one program adds up
PROGRAMS = 256  # enough to fill a GPU
OPTIONS = {"enable_fp_fusion": True, "num_stages": 1}


class Schedule(NamedTuple):
    chunks: Tensor
    theta: Tensor
    factors: Tensor
    total_angle: Tensor


def sizes_of(x: dict[str, Any], tf32: bool) -> Sizes:
    (B, S, R, G, N), (H, P), A = x["q"].shape, x["v"].shape[2:], x["angles"].shape[3]
    on_device_of(x["q"])
    if R > 8:
        raise NotImplementedError("takes ranks up to 8")
    if B * S * H * R * triton.cdiv(N, 64) >= 2**35 or S >= 2**30 or max(H * P, H * R * N, P * N) >= 2**24:
        raise NotImplementedError("takes up to 2^30 tokens a row, and fewer than 2^24 numbers in a token or a state")
    widest, ranks = 128 // x["q"].itemsize, power_of_two(R)
    blocks = (min(power_of_two(size, 16), widest) for size in (N, P))
    precision = "tf32x3" if x["q"].dtype == torch.float32 and not tf32 else "tf32"
    return Sizes(H, G, N, P, R, A, ROWS // ranks, ranks, ROWS, *blocks, precision)  # type: ignore[call-arg, arg-type]


def count_chunks(dt: Tensor, cu_seqlens: Tensor | None, L: Sizes) -> int:
    """Packed sequences get as many as any lengths could need."""
    B, _, S = dt.shape
    return B * triton.cdiv(S, L.C) if cu_seqlens is None else S // L.C + len(cu_seqlens) - 1


def _schedule(x: dict[str, Any], cu_seqlens: Tensor | None, L: Sizes) -> Schedule:
    B, _, S = x["dt"].shape
    sequences = B if cu_seqlens is None else len(cu_seqlens) - 1
    count, new = count_chunks(x["dt"], cu_seqlens, L), x["dt"].new_empty
    shapes = (count, L.H, L.C, L.A), (count, L.H, FACTORS.value, L.C), (sequences, L.H, L.A)
    found = Schedule(new((count, 4), dtype=torch.int64), *map(new, shapes))
    grid = sequences * L.H, triton.cdiv(L.A, triton_schedule.ANGLES.value) + 1
    triton_schedule.prepare[grid](
        x["angles"], x["adt"], x["dt"], x["trap"], cu_seqlens, *found, sequences, S, L, **OPTIONS
    )
    return found


def _walk(x: dict[str, Any], cu_seqlens: Tensor | None, schedule: Schedule, ends: tuple[Any, ...], L: Sizes) -> None:
    """`ends` are the seven tensors of the two directions."""
    sequences, directions = len(schedule.total_angle), 1 if ends[3] is None else 2
    walkers = sequences * L.H * triton.cdiv(L.P, L.BLOCK_P) * directions
    width = min(power_of_two(L.N, 16), 2 * L.BLOCK_N)
    while width > 32 and walkers * triton.cdiv(L.N, width) < PROGRAMS:
        width //= 2
    grid = sequences * L.H, triton.cdiv(L.N, width) * triton.cdiv(L.P, L.BLOCK_P), directions
    arguments = *map(x.get, SHARED), *schedule[1:], cu_seqlens, *ends, sequences, x["q"].shape[1]
    triton_states.walk[grid](*arguments, dataclasses.replace(L, BLOCK_N=width), **OPTIONS)


def plan(*arguments: Any) -> Run:
    """The forward. Its arguments are TENSORS, the carry, cu_seqlens, tf32 and return_state."""
    *tensors, _, _, tf32, return_state = arguments
    L = sizes_of(by_name(tensors), tf32)

    def run(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        *tensors, carry, cu_seqlens = arguments
        x = by_name(tensors)
        schedule = _schedule(x, cu_seqlens, L)
        y, states = new_like(x["v"], cu_seqlens is not None), x["v"].new_empty(len(schedule.chunks), L.H, L.P, L.N)
        final = x["dt"].new_empty(len(schedule.total_angle), L.H, L.P, L.N) if return_state else None
        _walk(x, cu_seqlens, schedule, (carry, states, final, None, None, None, None), L)
        grid = len(states) * L.H, triton.cdiv(L.P, L.BLOCK_P)
        triton_values.outputs[grid](*map(x.get, SHARED), x.get("D"), *schedule[:3], states, y, L, **OPTIONS)
        return y, final, schedule.total_angle

    return run


def begin_backward(arguments: tuple[Any, ...], L: Sizes) -> tuple[Schedule, Tensor, Tensor, dict[str, Tensor]]:
    """The schedule, and room for the states, for their gradients and for the larger inputs' gradients."""
    *tensors, carry, cu_seqlens = arguments[:-3]
    x = by_name(tensors)
    schedule = _schedule(x, cu_seqlens, L)
    states, d_states = (x["v"].new_empty(len(schedule.chunks), L.H, L.P, L.N) for _ in range(2))
    d = {name: new_like(each, cu_seqlens is not None) for name, each in x.items() if name not in WEIGHTS}
    if carry is not None:
        d["carry"] = torch.empty_like(carry)
    return schedule, states, d_states, d


def end_backward(
    x: dict[str, Tensor], d: dict[str, Tensor], chunks: Tensor, from_values: Tensor, from_keys: Tensor, L: Sizes
) -> None:
    """Fills in the gradients of adt, dt and trap."""
    grid = len(chunks), triton.cdiv(L.H, triton_schedule.HEADS.value)
    tensors = x["dt"], x["trap"], chunks, from_values, from_keys, d["adt"], d["dt"], d["trap"]
    triton_schedule.finish[grid](*tensors, x["q"].shape[1], from_values.shape[2], from_keys.shape[2], L, **OPTIONS)


def plan_backward(*arguments: Any) -> Run:
    """Its arguments are TENSORS, the carry, cu_seqlens, the gradients of the forward's three results, and tf32."""
    L = sizes_of(by_name(arguments[: len(TENSORS)]), arguments[-1])
    value_blocks, key_blocks = triton.cdiv(L.P, L.BLOCK_P), triton.cdiv(L.N, L.BLOCK_N)

    def run(*arguments: Any) -> dict[str, Tensor]:
        x, (carry, cu_seqlens, d_y, d_final, d_total_angle) = by_name(arguments[:-5]), arguments[-5:]
        schedule, states, d_states, d = begin_backward(arguments, L)
        _walk(x, cu_seqlens, schedule, (carry, states, None, d_y, d_final, d_states, d.get("carry")), L)
        count, new = len(states), x["dt"].new_empty
        shared, walked = [*map(x.get, SHARED)], (*schedule[:3], states, d_states, d_y)

        length = max(1, min(RUN, count * L.H * value_blocks // (4 * PROGRAMS)))
        d_weights, from_values = (
            new(triton.cdiv(count, length), 4, L.H, L.R, L.P),
            new(count, L.H, value_blocks, 3, L.C),
        )
        results = d["v"], d.get("z"), d_weights, from_values
        grid = len(d_weights) * L.H, value_blocks
        triton_values.gradients[grid](*shared, x.get("D"), *walked, *results, count, length, L, **OPTIONS)
        d["mimo_v"], d["mimo_z"], d["mimo_o"], d_skip = d_weights.sum(0)
        d["D"] = d_skip.sum((1, 2))

        d_biases, from_keys = new(count, 2, L.H, L.R, L.N), new(count, L.H, key_blocks, 2, L.C)
        inputs = *shared, x["angles"], x["dt"], *walked, d_total_angle
        outputs = d["q"], d["k"], d_biases, d["angles"], from_keys
        triton_keys.gradients[(count * L.G * key_blocks,)](*inputs, *outputs, x["q"].shape[1], L, **OPTIONS)
        d["q_bias"], d["k_bias"] = d_biases.sum(0)
        end_backward(x, d, schedule.chunks, from_values, from_keys, L)
        return d

    return run
