"""The block from public parts: in eager PyTorch, and under torch.compile around FastVideo's attention kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from runner.kernels.common.compiled import compile_afresh
from runner.kernels.sparse_attention import fastvideo
from runner.kernels.vsa.compiled_steps import gate_and_pack, tile_and_pool
from runner.references.h3_layer import in_steps, plain_linear, quantize, quantize_weight
from runner.references.modulate import EPS, residual_modulate, rmsnorm_modulate
from runner.references.nvfp4 import scaled_product
from runner.references.qknorm_rope import qknorm_rope
from runner.references.swiglu import swiglu
from runner.references.video_tiles import Layout, geometry, select, tile_scores

LINEARS = ("w_qkvg", "w_out", "w_fc_in", "w_fc_out")


def _on_cublas(weight: Tensor, linears: str, input_scale: float) -> Callable[..., Tensor]:
    """Gives a function of a quantised [B,L,K], which multiplies it by some rows of the weight."""
    operand, w_scale = quantize_weight(weight, linears)
    operand = operand.contiguous()
    scales = [weight.new_tensor(scale, dtype=torch.float32) for scale in (input_scale, w_scale)]

    def product(x: Tensor, rows: slice = slice(None)) -> Tensor:
        flat, chosen = x.flatten(0, 1).contiguous(), operand[rows]
        if linears == "fp8":
            out = torch._scaled_mm(flat, chosen.T, scales[0], scales[1], out_dtype=torch.bfloat16)
        else:
            out = flat @ chosen.T if linears == "bf16" else scaled_product(flat, chosen, input_scale * w_scale)
        return out.unflatten(0, x.shape[:2])

    return product


def _eager_linear(weight: Tensor, linears: str, input_scale: float) -> Callable[[Tensor], Tensor]:
    if linears != "fp8" or not weight.is_cuda or torch.cuda.get_device_capability(weight.device) < (8, 9):
        return plain_linear(weight, linears, input_scale)
    product = _on_cublas(weight, linears, input_scale)
    return lambda x: product(quantize(x, linears, input_scale))


def eager(
    *inputs: Any,
    input_scales: Sequence[float],
    linears: str = "bf16",
    sparsity: float = 0.8,
    eps: float = EPS,
    **weights: Tensor,
) -> Callable[..., Tensor]:
    """A set-up function: the reference, with its weights quantised once, and on fp8 tensor cores if there are any."""
    four = [_eager_linear(weights[name], linears, scale) for name, scale in zip(LINEARS, input_scales, strict=True)]
    block = partial(in_steps, four, weights["norm_weights"], weights["qk_weights"], eps)
    return lambda *inputs, **_: block(*inputs, sparsity)  # type: ignore[call-arg]


def _compiled_steps(linears: str, input_scales: Sequence[float], eps: float) -> list[Callable[..., Any]]:
    """Everything between two calls of cuBLAS or of the attention kernel is one function, which Inductor may fuse.

    The norm of q and k stays apart from their pooling, since Inductor makes the two slower together.
    """

    def norm(*arguments: Any) -> Tensor:
        return quantize(rmsnorm_modulate(*arguments, eps), linears, input_scales[0])  # type: ignore[call-arg]

    def gather(*arguments: Tensor) -> Tensor:
        return quantize(gate_and_pack(*arguments).flatten(2), linears, input_scales[1])

    def residual_norm(*arguments: Any) -> tuple[Tensor, Tensor]:
        hidden, out = residual_modulate(*arguments, eps).values()  # type: ignore[call-arg]
        return hidden, quantize(out, linears, input_scales[2])

    def activate(x: Tensor) -> Tensor:
        return quantize(swiglu(x), linears, input_scales[3])

    steps: list[Any] = [norm, qknorm_rope, tile_and_pool, gather, residual_norm, activate, residual_modulate]
    return [compile_afresh(step) for step in steps]


def compiled_around(
    attend: Callable[..., Tensor],
    input_scales: Sequence[float],
    norm_weights: Tensor,
    qk_weights: Tensor,
    linears: str = "bf16",
    sparsity: float = 0.8,
    eps: float = EPS,
    **weights: Tensor,
) -> Callable[..., Tensor]:
    """The block, given `attend(q, k, v, mask, sizes)` on tiled tensors. It makes the same cuBLAS calls as ours."""
    qkvg, out, fc_in, fc_out = (
        _on_cublas(weights[name], linears, scale) for name, scale in zip(LINEARS, input_scales, strict=True)
    )
    norm, rotate, pool, gather, residual_norm, activate, residual = _compiled_steps(linears, input_scales, eps)
    half, heads = len(weights["w_qkvg"]) // 2, (2, -1, qk_weights.shape[1])

    def block(x: Tensor, index: Tensor, tables: Tensor, cos: Tensor, sin: Tensor, layout: Layout, **_: Any) -> Tensor:
        sizes, untile, source = geometry(layout, x.device)
        with record_function("norm"):
            y = norm(x, index, norm_weights[0], tables[1], tables[0])
        with record_function("qkvg"):
            pair = qkvg(y, slice(half)).unflatten(2, heads)
        with record_function("qknorm"):
            q, k = (rotate(one, weight, cos, sin, eps) for one, weight in zip(pair.unbind(2), qk_weights, strict=True))
        del pair
        with record_function("pool"):
            (q, pooled_q), (k, pooled_k) = pool(q, source, sizes), pool(k, source, sizes)
        with record_function("qkvg"):
            y = qkvg(y, slice(half, None)).unflatten(2, heads)
        with record_function("pool"):
            v, pooled_v = pool(y[:, :, 0], source, sizes)
        with record_function("select"):
            scores = tile_scores(pooled_q, pooled_k)
            mask = select(scores, layout, sparsity)
        with record_function("gate"):
            coarse = scores.softmax(-1) @ pooled_v
        del scores, pooled_q, pooled_k, pooled_v
        with record_function("attend"):
            fine = attend(q, k, v, mask, sizes)
        del q, k, v, mask
        with record_function("gather"):
            y = gather(fine, coarse, y[:, :, 1], untile)
        del fine, coarse
        with record_function("out"):
            y = out(y)
        with record_function("residual_norm"):
            x, y = residual_norm(x, y, index, tables[2], norm_weights[1], tables[4], tables[3])
        with record_function("fc_in"):
            y = fc_in(y)
        with record_function("swiglu"):
            y = activate(y)
        with record_function("fc_out"):
            y = fc_out(y)
        with record_function("residual"):
            return residual(x, y, index, tables[5])["hidden"]

    return block


def with_fastvideo(*inputs: Any, engine: str, **weights_and_options: Any) -> Callable[..., Tensor]:
    """A set-up function."""
    kernel = fastvideo._kernel(engine)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor) -> Tensor:
        return kernel(q, k, v, *fastvideo._lists(q, mask, sizes))[0]

    return compiled_around(attend, **weights_and_options)
