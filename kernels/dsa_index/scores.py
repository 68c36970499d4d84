"""DSA index scores as an ordinary function: with autograd, and usable under torch.compile."""

import importlib
from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn)
FORWARD, BACKWARD = "runner::dsa_index", "runner::dsa_index_backward"
RANGES = "Tensor? start, Tensor? end"


def _new_scores(q: Tensor, weights: Tensor, k: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape[1], q.shape[0], k.shape[0], dtype=torch.promote_types(weights.dtype, torch.float32))


def _forward(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None,
    start: Tensor | None,
    end: Tensor | None,
    language: str,
) -> Tensor:
    out = _new_scores(q, weights, k)
    if out.numel():
        importlib.import_module(f"{__package__}.{language}_forward").forward(q, weights, k, k_scale, start, end, out)
    return out


def _backward(*tensors: Any) -> tuple[Tensor, Tensor, Tensor]:
    from runner.kernels.dsa_index.triton_backward import backward

    return backward(*tensors)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, weights, k, _, start, end, _ = inputs
    ctx.save_for_backward(q, weights, k, start, end)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *torch.ops.runner.dsa_index_backward(upstream, *ctx.saved_tensors), None, None, None, None


torch.library.define(
    FORWARD, f"(Tensor q, Tensor weights, Tensor k, Tensor? k_scale, {RANGES}, str language) -> Tensor"
)
torch.library.define(
    BACKWARD, f"(Tensor upstream, Tensor q, Tensor weights, Tensor k, {RANGES}) -> (Tensor, Tensor, Tensor)"
)
torch.library.impl(FORWARD, ("cpu", "cuda"), _forward)
torch.library.impl(BACKWARD, ("cpu", "cuda"), _backward)
torch.library.register_fake(FORWARD, _new_scores)
torch.library.register_fake(BACKWARD, lambda _, *tensors: tuple(x.new_empty(x.shape) for x in tensors[:3]))
torch.library.register_autograd(FORWARD, _differentiate, setup_context=_remember)


def _check(q: Tensor, weights: Tensor, k: Tensor, k_scale: Tensor | None, bounds: list[Tensor]) -> None:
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
    if is_fp8 and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise NotImplementedError("has no backward in fp8")


def index_scores(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None = None,
    start: Tensor | None = None,
    end: Tensor | None = None,
    *,
    language: str = "cuda",
) -> Tensor:
    """out[b,s,t] = Σ_h weights[s,b,h] · relu(q[s,b,h] · k[t,b]) in fp32, for q [sq,b,h,d] and k [sk,b,d].

    With `start` and `end`, row s is −∞ outside start[s] ≤ t < end[s]. With fp8 q and k, column t is multiplied by
    k_scale[t,b]. `language` picks the forward: 'cuda' for Hopper, 'triton' for any GPU, dtype and strides.
    """
    if language not in ("cuda", "triton"):
        raise ValueError(f"language must be 'cuda' or 'triton', not {language!r}")
    _check(q, weights, k, k_scale, [x for x in (start, end) if x is not None])
    start, end = (None if x is None else x.expand(q.shape[1], q.shape[0]) for x in (start, end))
    return torch.ops.runner.dsa_index(q, weights, k, k_scale, start, end, language)
