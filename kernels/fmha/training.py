"""Attention with gradients: a forward that keeps each row's statistics and a backward, as ops that autograd joins.

Inference has an op of its own, since one with a backward passes through Python's autograd layer at every call.
"""

import math
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.library import define, first_that_takes, imported
from runner.kernels.common.plans import Run
from runner.kernels.fmha.checks import ARGUMENTS, TENSORS, Problem, check_differentiable, new_gradient, new_outputs

INDICES = ", ".join(f"Tensor? {name}" for name in Problem._fields[3:TENSORS])
OPTIONS = "bool causal, bool normalize, float? scale, int? window, float? softcap"
SETTINGS = "bool deterministic, int? block_m, str? dq_path, int? head_splits"


def _plan_in_cute(*arguments: Any) -> Run:
    problem = Problem(*arguments[:ARGUMENTS])
    imported("fmha.cute_backward.backward:choose_passes")(problem, *arguments[ARGUMENTS:])
    return imported("fmha.cute.forward:plan_training")(problem)


def _plan_forward(*arguments: Any) -> Run:
    check_differentiable(Problem(*arguments[:ARGUMENTS]))
    return first_that_takes("attention with a backward", {"cute": _plan_in_cute}, None, *arguments[:-1])


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    problem = Problem(*arguments[:ARGUMENTS])
    check_differentiable(problem)
    out, lse = new_outputs(problem.q, (*problem.q.shape[:-1], problem.v.shape[-1]), True)
    return out, lse, lse.new_empty((*lse.shape, 2))


def _plan_backward(*arguments: Any) -> Run:
    *options, deterministic, block_m, dq_path, head_splits, _ = arguments[TENSORS + 4 :]
    gradients = imported("fmha.cute_backward.backward:gradients")

    def run(*tensors: Any) -> list[Tensor]:
        in_order = deterministic or torch.are_deterministic_algorithms_enabled()
        problem = Problem(*tensors[:TENSORS], *options)
        return gradients(problem, *tensors[TENSORS:], in_order, block_m, dq_path, head_splits)

    return run


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, _, statistics = output
    ctx.options = inputs[TENSORS:]
    ctx.save_for_backward(*inputs[:TENSORS], out, statistics)
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    *tensors, out, statistics = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    found = _backward(*tensors, out, statistics, d_out, d_lse, *ctx.options)
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


_forward = define(
    "attention_training",
    f"Tensor q, Tensor k, Tensor v, {INDICES}, {OPTIONS}, {SETTINGS}",
    "(Tensor, Tensor, Tensor)",
    _fake_forward,
    _plan_forward,
    backward=True,
)
_backward = define(
    "attention_backward",
    f"Tensor q, Tensor k, Tensor v, {INDICES}, Tensor out, Tensor statistics, Tensor d_out, Tensor? d_lse, "
    f"{OPTIONS}, {SETTINGS}",
    "Tensor[]",
    lambda *tensors: [new_gradient(x) for x in tensors[:3]],
    _plan_backward,
)
torch.library.register_autograd(_forward, _differentiate, setup_context=_remember)


def needs_gradient(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)


def attention(
    problem: Problem,
    deterministic: bool = False,
    block_m: int | None = None,
    dq_path: str | None = None,
    head_splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """out and lse. The kernels take a positive scale, so its sign goes into q here, where autograd sees that."""
    if problem.scale is not None and problem.scale <= 0:
        sign = math.copysign(problem.scale != 0, problem.scale)
        problem = problem._replace(q=problem.q * sign, scale=abs(problem.scale) or None)
    out, lse, _ = _forward(*problem, deterministic, block_m, dq_path, head_splits)
    return out, lse
