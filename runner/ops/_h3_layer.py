"""A MiniMax-H3 block as a module, built from the other functions of `runner.ops`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from runner.ops._fusions import EPS, residual_modulate, rmsnorm_modulate, swiglu
from runner.ops._h3_steps import modulate_quantize, quantize, swiglu_quantize, vsa_attend, vsa_pool
from runner.ops._linears import fp8_linear
from runner.references.h3_layer import check_format, quantize_weight
from runner.references.nvfp4 import scaled_product
from runner.references.video_tiles import Layout


class _Linear(nn.Module):
    """It takes activations that are already its operand."""

    weight: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, linears: str, input_scale: float) -> None:
        super().__init__()
        operand, w_scale = quantize_weight(weight.detach(), linears)
        self.linears, self.input_scale, self.alpha = linears, float(input_scale), input_scale * w_scale
        self.register_buffer("weight", operand.contiguous(), persistent=False)
        # cuBLAS wants each scale at a multiple of 16 bytes.
        scales = weight.new_tensor([[input_scale] * 4, [w_scale] * 4], dtype=torch.float32)
        self.register_buffer("scales", scales, persistent=False)

    def forward(self, x: Tensor, rows: slice = slice(None)) -> Tensor:
        weight, flat = self.weight[rows], x.flatten(0, 1)
        if self.linears == "fp8":
            out = fp8_linear(flat, self.scales[0, 0], weight, self.scales[1, 0])
        else:
            out = flat @ weight.T if self.linears == "bf16" else scaled_product(flat, weight, self.alpha)
        return out.unflatten(0, x.shape[:2])


class H3Layer(nn.Module):
    """One MiniMax-H3 block, for inference. It is made from a checkpoint's weights, and its state dict is empty.

    Args:
        w_qkvg: bf16 [4·H·D, C], the projections to q, k, v and the attention's gate, in that order.
        w_out: bf16 [C, H·D].
        w_fc_in: bf16 [2F, C], the value and then the gate.
        w_fc_out: bf16 [C, F].
        norm_weights: [2,C], of the norms before attention and before the feed-forward network.
        qk_weights: [2,D], of the norms of q and of k. D is a multiple of 8 up to 128.
        linears: 'bf16', 'fp8' or 'nvfp4'. For the last two, 16 must divide C, F and H·D.
        input_scales: for each of the four linears, what its input is divided by before it is quantised.
        language: of the attention kernel, 'cute' or 'triton'. By default, the first of those that takes the inputs.
    """

    norm_weights: Tensor
    qk_weights: Tensor

    def __init__(
        self,
        w_qkvg: Tensor,
        w_out: Tensor,
        w_fc_in: Tensor,
        w_fc_out: Tensor,
        norm_weights: Tensor,
        qk_weights: Tensor,
        linears: str = "bf16",
        input_scales: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
        eps: float = EPS,
        *,
        language: str | None = None,
    ) -> None:
        super().__init__()
        weights = w_qkvg, w_out, w_fc_in, w_fc_out
        _check_weights(*weights, norm_weights, qk_weights)
        check_format(linears, *(weight.shape[1] for weight in weights))
        if len(input_scales) != 4 or not all(scale > 0 for scale in input_scales):
            raise ValueError(f"input_scales must be four positive numbers, not {input_scales}")
        self.linears, self.eps, self.language = linears, eps, language
        self.qkvg, self.out, self.fc_in, self.fc_out = (
            _Linear(weight, linears, scale) for weight, scale in zip(weights, input_scales, strict=True)
        )
        self.register_buffer("norm_weights", norm_weights.detach(), persistent=False)
        self.register_buffer("qk_weights", qk_weights.detach(), persistent=False)

    def forward(
        self, x: Tensor, index: Tensor, tables: Tensor, cos: Tensor, sin: Tensor, layout: Layout, sparsity: float = 0.8
    ) -> Tensor:
        """The next hidden states, like x.

        Args:
            x: bf16 [B,L,C], in the order that `layout` describes.
            index: int32 or int64 [L], each token's row of the tables.
            tables: [6,R,C]: shift, scale and gate for attention, then the same for the feed-forward network.
            cos, sin: [L,P], for the first P channels of each head.
            sparsity: the share of the video's tiles that a video tile leaves out.
        """
        if x.dtype != torch.bfloat16:
            raise NotImplementedError(f"takes x in bf16, not {x.dtype}")
        if tables.ndim != 3 or len(tables) != 6:
            raise ValueError(f"expected tables [6,R,C]; got {list(tables.shape)}")
        # Each step's result replaces its input, which is then freed.
        y = self._attention(x, index, tables, cos, sin, layout, sparsity).flatten(2)
        if self.linears != "bf16":
            with record_function("quantize"):
                y = quantize(y, self.linears, self.out.input_scale)
        with record_function("out"):
            y = self.out(y)
        with record_function("residual_norm"):
            x, y = self._residual_norm(x, y, index, tables)
        with record_function("fc_in"):
            y = self.fc_in(y)
        with record_function("swiglu"):
            y = swiglu(y) if self.linears == "bf16" else swiglu_quantize(y, self.linears, self.fc_out.input_scale)
        with record_function("fc_out"):
            y = self.fc_out(y)
        with record_function("residual"):
            hidden: Any = residual_modulate(x, y, index, tables[5])
        return hidden

    def _norm(self, x: Tensor, index: Tensor, tables: Tensor) -> Any:
        norm = self.norm_weights[0], tables[1], tables[0]
        if self.linears == "bf16":
            return rmsnorm_modulate(x, index, *norm, self.eps)
        return modulate_quantize(x, index, *norm, self.linears, self.qkvg.input_scale, eps=self.eps)

    def _residual_norm(self, x: Tensor, branch: Tensor, index: Tensor, tables: Tensor) -> Any:
        norm = self.norm_weights[1], tables[4], tables[3]
        if self.linears == "bf16":
            return residual_modulate(x, branch, index, tables[2], *norm, self.eps)
        return modulate_quantize(x, index, *norm, self.linears, self.fc_in.input_scale, branch, tables[2], self.eps)

    def _attention(
        self, x: Tensor, index: Tensor, tables: Tensor, cos: Tensor, sin: Tensor, layout: Layout, sparsity: float
    ) -> Tensor:
        """It projects in two halves, so that the first is freed before the second is made."""
        half, head_dim = len(self.qkvg.weight) // 2, self.qk_weights.shape[1]
        heads = 2, half // 2 // head_dim, head_dim
        with record_function("norm"):
            x = self._norm(x, index, tables)
        with record_function("qkvg"):
            pair = self.qkvg(x, slice(half)).unflatten(2, heads)
        with record_function("pool"):
            q = vsa_pool(pair[:, :, 0], layout, self.qk_weights[0], cos, sin, self.eps, tiled=False)
            k = vsa_pool(pair[:, :, 1], layout, self.qk_weights[1], cos, sin, self.eps)
        del pair
        with record_function("qkvg"):
            pair = self.qkvg(x, slice(half, None)).unflatten(2, heads)
        del x
        with record_function("pool"):
            v = vsa_pool(pair[:, :, 0], layout)
        return vsa_attend(*q, *k, *v, pair[:, :, 1], layout, sparsity, language=self.language)


def _check_weights(*weights: Tensor) -> None:
    shapes = [tuple(weight.shape) for weight in weights]
    if all(len(shape) == 2 and min(shape) > 0 for shape in shapes):
        (hidden, inner), ffn, head_dim = shapes[1], shapes[3][1], shapes[5][1]
        expected = [(4 * inner, hidden), (hidden, inner), (2 * ffn, hidden), (hidden, ffn), (2, hidden), (2, head_dim)]
        if shapes == expected and inner % head_dim == 0:
            if any(weight.dtype != torch.bfloat16 for weight in weights[:4]):
                raise NotImplementedError("takes the linears' weights in bf16")
            return
    raise ValueError(f"expected weights [4HD,C], [C,HD], [2F,C], [C,F], [2,C] and [2,D]; got {shapes}")
