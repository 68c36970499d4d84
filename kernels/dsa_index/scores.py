"""DSA index scores as an ordinary function: with autograd, and usable under torch.compile."""

from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.devices import allocator, is_hopper
from runner.kernels.common.library import LIBRARY, define, first_that_takes, imported, plan_in
from runner.kernels.common.plans import Run, planned

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn)
PLANS = {"cuda": plan_in("dsa_index.cuda_forward:plan"), "triton": plan_in("dsa_index.triton_forward:plan")}
PARAMETERS = "Tensor q, Tensor weights, Tensor k, Tensor? k_scale=None, Tensor? start=None, Tensor? end=None"


def check_inputs(q: Tensor, weights: Tensor, k: Tensor, k_scale: Tensor | None, bounds: list[Tensor]) -> None:
    if q.ndim != 4 or k.ndim != 3 or weights.shape != q.shape[:3] or k.shape[1:] != (q.shape[1], q.shape[3]):
        shapes = f"{list(q.shape)}, {list(weights.shape)}, {list(k.shape)}"
        raise ValueError(f"expected q [sq,b,h,d], weights [sq,b,h], k [sk,b,d]; got {shapes}")
    if q.dtype not in DTYPES:
        raise NotImplementedError(f"takes bf16, fp16, fp32, fp64 and fp8 e4m3, not {q.dtype}")
    is_fp8 = q.dtype == torch.float8_e4m3fn
    if k.dtype != q.dtype or weights.dtype != (torch.float32 if is_fp8 else q.dtype):
        raise ValueError("q, weights and k must have one dtype; with fp8 q and k, the weights are fp32")
    if is_fp8 != (k_scale is not None) or (
        k_scale is not None and (k_scale.shape, k_scale.dtype) != (k.shape[:2], torch.float32)
    ):
        raise ValueError("fp8 inputs, and no others, come with k_scale [sk,b] in fp32")
    if len(bounds) == 1 or any(
        x.dtype != torch.int32 or x.shape not in ((q.shape[0],), (q.shape[1], q.shape[0])) for x in bounds
    ):
        raise ValueError("start and end come together, as int32 [sq] or [b,sq]")
    tensors = [q, weights, k, *bounds, *([] if k_scale is None else [k_scale])]
    if any(x.device != q.device for x in tensors):
        raise ValueError("all inputs must be on one device")
    if not (0 < q.shape[2] <= 128 and 0 < q.shape[3] <= 256) or max(q.shape[0] * q.shape[1], k.shape[0]) > 2**30:
        raise NotImplementedError("takes h from 1 to 128, d from 1 to 256, and up to 2^30 queries and keys")


def for_each_item(q: Tensor, *bounds: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.expand(q.shape[1], q.shape[0]) for x in bounds]


def _describe_scores(
    q: Tensor, weights: Tensor, k: Tensor, k_scale: Tensor | None, *bounds: Tensor | None
) -> tuple[tuple[int, ...], torch.dtype]:
    check_inputs(q, weights, k, k_scale, [x for x in bounds if x is not None])
    return (q.shape[1], q.shape[0], k.shape[0]), torch.promote_types(weights.dtype, torch.float32)


def _fake(*tensors: Any) -> Tensor:
    shape, dtype = _describe_scores(*tensors)
    return tensors[0].new_empty(shape, dtype=dtype)


def _plan(q: Tensor, weights: Tensor, k: Tensor, k_scale: Any, start: Any, end: Any, language: str | None) -> Run:
    shape, dtype = _describe_scores(q, weights, k, k_scale, start, end)
    if 0 in shape:
        return lambda q, *_: q.new_empty(shape, dtype=dtype)
    launch = first_that_takes("index_scores", PLANS, language, q, weights, k, k_scale, *for_each_item(q, start, end))
    new_scores = allocator(shape, dtype, q.device)

    def run(*tensors: Tensor | None) -> Tensor:
        out = new_scores()
        launch(*tensors, out)
        return out

    return run


def _plan_backward(upstream: Tensor, q: Tensor, weights: Tensor, k: Tensor, *others: Any) -> Run:
    """After a forward in CUDA it is in CUDA too, unless d is not a multiple of 8."""
    *bounds, language = others
    if language == "triton" or not _cuda_takes(q, k):
        backward = imported("dsa_index.triton_backward:backward")
        return lambda *tensors: backward(*tensors[:4], *for_each_item(tensors[1], *tensors[4:]))
    launch = imported("dsa_index.cuda_backward:plan")(upstream, q, weights, k, *for_each_item(q, *bounds))

    def run(*tensors: Any) -> tuple[Tensor, ...]:
        gradients = tuple(x.new_empty(x.shape) for x in tensors[1:4])
        launch(*tensors, *gradients)
        return gradients

    return run


def _cuda_takes(q: Tensor, k: Tensor) -> bool:
    try:
        return is_hopper(q) and imported("dsa_index.cuda_backward:takes")(q, k)
    except ModuleNotFoundError:  # the forward was then in Triton too
        return False


_planned_backward = planned(_plan_backward)


def _backward(
    upstream: Tensor, q: Tensor, weights: Tensor, k: Tensor, start: Any, end: Any, language: Any = None
) -> Any:
    return _planned_backward((upstream, q, weights, k, start, end), language)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, weights, k, k_scale, start, end, ctx.language = inputs
    if k_scale is not None:
        raise NotImplementedError("has no backward in fp8")
    ctx.save_for_backward(q, weights, k, start, end)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *torch.ops.runner.index_scores_backward(upstream, *ctx.saved_tensors, ctx.language), None, None, None, None


# An op with a backward passes through Python's autograd layer even when nothing needs a gradient, which takes longer
# than the launch. So there is a second op without one.
_differentiable = define("index_scores", PARAMETERS, "Tensor", _fake, _plan, backward=True)
_forward_only = define("index_scores_forward", PARAMETERS, "Tensor", _fake, _plan)
LIBRARY.define(
    "index_scores_backward(Tensor upstream, Tensor q, Tensor weights, Tensor k, Tensor? start, Tensor? end,"
    " str? language=None) -> (Tensor, Tensor, Tensor)"
)
LIBRARY.impl("index_scores_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "runner::index_scores_backward", lambda _, *tensors: tuple(x.new_empty(x.shape) for x in tensors[:3])
)
torch.library.register_autograd(_differentiable, _differentiate, setup_context=_remember)


def index_scores(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None = None,
    start: Tensor | None = None,
    end: Tensor | None = None,
    *,
    language: str | None = "cuda",
) -> Tensor:
    """out[b,s,t] = Σ_h weights[s,b,h] · relu(q[s,b,h] · k[t,b]). It has a backward, except in fp8.

    Args:
        q: [sq,b,h,d], bf16, fp16, fp32, fp64 or fp8 e4m3.
        weights: [sq,b,h], in q's dtype; fp32 if that is fp8.
        k: [sk,b,d], in q's dtype.
        k_scale: fp32 [sk,b], with fp8 and only then. Column t is multiplied by k_scale[t,b].
        start, end: int32 [sq] or [b,sq]. Row s is −∞ outside start[s] ≤ t < end[s].
        language: 'cuda' is for Hopper, 'triton' for any GPU, dtype and strides, and None the first of
            those that takes the inputs.

    Returns:
        [b,sq,sk], in fp32; fp64 for fp64 inputs.
    """
    needs_gradient = torch.is_grad_enabled() and (q.requires_grad or weights.requires_grad or k.requires_grad)
    return (_differentiable if needs_gradient else _forward_only)(q, weights, k, k_scale, start, end, language)
