"""One whole MiniMax-H3 block, from hidden states to hidden states. docs/h3_layer.md defines it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.profiler import record_function

from runner.references import sparse_attention
from runner.references.modulate import EPS, residual_modulate, rmsnorm_modulate
from runner.references.nvfp4 import LARGEST, scaled_product
from runner.references.qknorm_rope import qknorm_rope
from runner.references.swiglu import swiglu
from runner.references.video_tiles import Layout
from runner.references.vsa import vsa

FP8 = torch.float8_e4m3fn
FORMATS = ("bf16", "fp8", "nvfp4")
ELEMENTS_PER_PIECE = 2**27
Linear = Callable[[Tensor], Tensor]


def check_format(linears: str, *widths: int) -> None:
    if linears not in FORMATS:
        raise ValueError(f"linears must be one of {', '.join(FORMATS)}, not {linears!r}")
    if linears != "bf16" and any(width % 16 for width in widths):
        raise ValueError(f"{linears} linears need widths that are multiples of 16, not {sorted(set(widths))}")


def quantize(x: Tensor, to: str, scale: float) -> Tensor:
    """x / scale in e4m3, or as each NVFP4 code times its block's scale, in bf16. For `bf16` it is x itself."""
    if to == "bf16":
        return x
    x = x.float() * (1 / scale)
    if to == "fp8":
        return x.clamp(-448, 448).to(FP8)
    blocks = x.unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1, keepdim=True) * (1 / 6)).clamp(max=448).to(FP8).float()
    scaled = (blocks * torch.where(scales == 0, 0, scales.reciprocal())).clamp(-6, 6)
    steps = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return ((scaled / steps).round() * steps * scales).flatten(-2).bfloat16()


def quantize_weight(weight: Tensor, to: str) -> tuple[Tensor, float]:
    """The operand, and its scale, which puts the largest element at the top of the format's range."""
    if to == "bf16":
        return weight, 1.0
    scale = float(weight.abs().amax()) / (448 if to == "fp8" else LARGEST) or 1.0
    return quantize(weight, to, scale), scale


def plain_linear(weight: Tensor, linears: str, input_scale: float) -> Linear:
    """It multiplies in the weight's dtype, which holds every quantised value, a piece of the rows at a time."""
    operand, w_scale = quantize_weight(weight, linears)
    operand, alpha = operand.to(weight.dtype), input_scale * w_scale

    def linear(x: Tensor) -> Tensor:
        if linears == "bf16":
            return x @ operand.T
        pieces = x.flatten(0, 1).split(max(1, ELEMENTS_PER_PIECE // x.shape[2]))
        rounded = torch.cat([quantize(rows, linears, input_scale).to(x.dtype) for rows in pieces])
        return scaled_product(rounded, operand, alpha).unflatten(0, x.shape[:2])

    return linear


def in_steps(
    four: Sequence[Linear],
    norm_weights: Tensor,
    qk_weights: Tensor,
    eps: float,
    x: Tensor,
    index: Tensor,
    tables: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: Layout,
    sparsity: float,
) -> Tensor:
    """Each step as a pass of its own, around the four linears."""
    qkvg, out, fc_in, fc_out = four
    with record_function("norm"):
        y = rmsnorm_modulate(x, index, norm_weights[0], tables[1], tables[0], eps)
    with record_function("qkvg"):
        q, k, v, gate = qkvg(y).unflatten(2, (4, -1, qk_weights.shape[1])).unbind(2)
    with record_function("qknorm"):
        q, k = qknorm_rope(q, qk_weights[0], cos, sin, eps), qknorm_rope(k, qk_weights[1], cos, sin, eps)
    y = vsa(q, k, v, gate, layout, sparsity).flatten(2)
    del q, k, v, gate
    with record_function("out"):
        y = out(y)
    with record_function("residual_norm"):
        x, y = residual_modulate(x, y, index, tables[2], norm_weights[1], tables[4], tables[3], eps).values()
    with record_function("fc_in"):
        y = fc_in(y)
    with record_function("swiglu"):
        y = swiglu(y)
    with record_function("fc_out"):
        y = fc_out(y)
    with record_function("residual"):
        return residual_modulate(x, y, index, tables[5])["hidden"]


def block(
    x: Tensor,
    index: Tensor,
    tables: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: Layout,
    w_qkvg: Tensor,
    w_out: Tensor,
    w_fc_in: Tensor,
    w_fc_out: Tensor,
    norm_weights: Tensor,
    qk_weights: Tensor,
    input_scales: Sequence[float],
    linears: str = "bf16",
    sparsity: float = 0.8,
    eps: float = EPS,
) -> Tensor:
    weights = zip((w_qkvg, w_out, w_fc_in, w_fc_out), input_scales, strict=True)
    four = [plain_linear(weight, linears, scale) for weight, scale in weights]
    return in_steps(four, norm_weights, qk_weights, eps, x, index, tables, cos, sin, layout, sparsity)


def _angles(layout: Layout, rotary_dim: int, device: torch.device) -> Tensor:
    """[L,P]. The frame, the row and the column each turn a third of the pairs, and the prefix counts as frames."""
    first, pairs = sum(layout.prefix), torch.arange(rotary_dim // 2, device=device)
    prefix = torch.arange(-first, 0, device=device)[:, None] * torch.tensor([1, 0, 0], device=device)
    places = torch.cat([prefix, torch.ones(layout.video, device=device).nonzero()])
    return (places[:, pairs % 3] * 10000 ** (-(pairs // 3) * 6 / max(rotary_dim, 1))).repeat(1, 2)


def inputs(
    batch: int,
    prefix: Sequence[int],
    frames: int,
    height: int,
    width: int,
    tile: int,
    hidden: int,
    ffn: int,
    heads: int,
    head_dim: int,
    rotary_dim: int,
    table_rows: int,
    dtype: torch.dtype,
    device: torch.device,
    correlated: bool = True,
) -> dict[str, Any]:
    """Each branch adds about as much as x holds, so that x cannot hide its faults. Each key is near its query, and
    `correlated` tokens vary smoothly over the video."""
    layout, inner = Layout.of(prefix, frames, height, width, tile), heads * head_dim
    x = torch.randn(batch, layout.tokens, hidden, device=device)
    if correlated:
        coarse = torch.randn(batch, hidden, *(max(2, n // 6) for n in layout.video), device=device)
        x[:, sum(prefix) :].mul_(0.5).add_(interpolate(coarse, layout.video, mode="trilinear").flatten(2).mT)
    shapes = {"w_qkvg": (4 * inner, hidden), "w_out": (hidden, inner)}
    shapes |= {"w_fc_in": (2 * ffn, hidden), "w_fc_out": (hidden, ffn)}
    weights = {name: torch.randn(shape, device=device).mul_(shape[1] ** -0.5) for name, shape in shapes.items()}
    weights["w_qkvg"][inner : 2 * inner].add_(weights["w_qkvg"][:inner]).mul_(0.5**0.5)
    weights["norm_weights"] = 1 + 0.2 * torch.randn(2, hidden, device=device)
    weights["qk_weights"] = 1 + 0.2 * torch.randn(2, head_dim, device=device)
    angles = _angles(layout, rotary_dim, device)
    return {
        "x": x.to(dtype),
        "index": torch.randint(table_rows, (layout.tokens,), device=device),
        "tables": 0.5 * torch.randn(6, table_rows, hidden, dtype=dtype, device=device),
        "cos": angles.cos().to(dtype),
        "sin": angles.sin().to(dtype),
        "layout": layout,
        **{name: weight.to(dtype) for name, weight in weights.items()},
        "input_scales": (0.125, 0.0625, 0.25, 2.0),
    }


def metrics(
    out: Tensor,
    x: Tensor,
    index: Tensor,
    tables: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: Layout,
    w_qkvg: Tensor,
    w_out: Tensor,
    w_fc_in: Tensor,
    w_fc_out: Tensor,
    norm_weights: Tensor,
    qk_weights: Tensor,
    sparsity: float = 0.8,
    eps: float = EPS,
) -> dict[str, float]:
    """What the number format costs: the distance from the plain block in bf16, over what that block adds to x."""
    weights = w_qkvg, w_out, w_fc_in, w_fc_out, norm_weights, qk_weights
    plain = block(x, index, tables, cos, sin, layout, *weights, [1.0] * 4, "bf16", sparsity, eps).float()
    return {"rel_l2_vs_bf16": float((out - plain).norm() / (plain - x).norm())}


def cost(
    batch: int,
    prefix: Sequence[int],
    frames: int,
    height: int,
    width: int,
    tile: int,
    hidden: int,
    ffn: int,
    heads: int,
    head_dim: int,
    rotary_dim: int,
    dtype: torch.dtype,
    linears: str = "bf16",
    sparsity: float = 0.8,
) -> dict[str, float]:
    check_format(linears, hidden, ffn, heads * head_dim)
    if rotary_dim % 2 or rotary_dim > head_dim:
        raise ValueError(f"rotary_dim={rotary_dim} must be even and at most head_dim={head_dim}")
    attention = sparse_attention.cost(batch, prefix, frames, height, width, tile, heads, head_dim, dtype, sparsity)
    rows, weights = batch * attention["tokens"], hidden * (5 * heads * head_dim + 3 * ffn)
    return {
        "flops": 2 * rows * weights + attention["flops"],
        "fp8_flops": 2 * rows * weights * (linears == "fp8"),
        "bytes": 2 * rows * hidden * dtype.itemsize + weights * {"bf16": 2, "fp8": 1, "nvfp4": 9 / 16}[linears],
        "tokens": attention["tokens"],
    }
