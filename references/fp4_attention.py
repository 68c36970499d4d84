"""Attention with FP4 queries, keys, values and weights, as SageAttention3 computes it. See docs/h3_fp4_attention.md."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from runner.references import nvfp4, quadrants, sparse_attention, video_tiles
from runner.references.quadrants import BLOCK
from runner.references.video_tiles import Layout

TWO_LEVEL = nvfp4.LARGEST
SCORES_PER_PIECE = 2**26
PATTERNS = ("dense", "padded", "sparse")
SMOOTHINGS = ("none", "block", "all")


def inputs(
    batch: int,
    prefix: Sequence[int],
    frames: int,
    height: int,
    width: int,
    tile: int,
    heads: int,
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
    pattern: str = "dense",
    sparsity: float = 0.8,
    correlated: bool = True,
) -> dict[str, Tensor]:
    """`dense` has the packed tokens; `padded` and `sparse` have them in tiles, and only `sparse` has a mask."""
    if pattern == "dense":
        layout = Layout.of(prefix, frames, height, width, tile)
        tokens = video_tiles.synthetic_tokens(batch, layout, heads, head_dim, dtype, device, correlated)
        return {name: x.transpose(1, 2).contiguous() for name, x in tokens.items()}
    sizes = (batch, prefix, frames, height, width, tile, heads, head_dim)
    values = sparse_attention.inputs(*sizes, dtype, device, sparsity, correlated)
    return values if pattern == "sparse" else {name: values[name] for name in "qkv"}


def _nearest(x: Tensor, least: float, mantissa: int, most: float) -> Tensor:
    """To a format whose smallest normal number is `least`. Adding a large power of two rounds, with ties to even."""
    size = x.abs().clamp(max=most)
    shift = (size.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=least) * 2 ** (23 - mantissa)
    return (size + shift - shift).copysign(x)


def e2m1(x: Tensor) -> Tensor:
    return _nearest(x, 1, 1, 6)


def e4m3(x: Tensor) -> Tensor:
    return _nearest(x, 2**-6, 3, 448)


def through_fp4(x: Tensor) -> Tensor:
    """Quantised in groups of 16 along the last axis, and decoded to fp32."""
    groups = x.float().unflatten(-1, (-1, 16))
    # On a GPU, torch would turn a division by a plain 6 into a product, which rounds differently.
    scales = e4m3(groups.abs().amax(-1, keepdim=True) / groups.new_tensor([6.0]))
    return (e2m1(groups * torch.where(scales > 0, scales.reciprocal(), 0)) * scales).flatten(-2)


def smoothed(q: Tensor, k: Tensor, smooth_q: str, smooth_k: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """q and k less their means, and q's means [B,H,blocks or 1,D]. Those count the zeros that fill the last block."""
    if smooth_q not in SMOOTHINGS:
        raise ValueError(f"smooth_q must be one of {', '.join(SMOOTHINGS)}, not {smooth_q!r}")
    k = k - k.contiguous().mean(2, keepdim=True) if smooth_k else k
    if smooth_q == "none":
        return q, k, None
    padded = pad(q, (0, 0, 0, -q.shape[2] % BLOCK)).contiguous()
    blocks = padded.unflatten(2, (-1, BLOCK) if smooth_q == "block" else (1, -1))
    means = blocks.mean(3, keepdim=True)
    return (blocks - means).flatten(2, 3)[:, :, : q.shape[2]], k, means[:, :, :, 0]


def _rows(scores: Tensor, v: Tensor, backwards: bool, factor: int, blur: bool) -> Tensor:
    """The online softmax of masked scores [rows, keys], with every block's running maximum worked out at once."""
    scores = scores.unflatten(1, (-1, BLOCK))
    tops = scores.amax(2, keepdim=True)
    tops = tops.flip(1).cummax(1).values.flip(1) if backwards else tops.cummax(1).values
    fading = (tops - tops.amax(1, keepdim=True).nan_to_num(neginf=0)).exp()
    weights = factor * (scores - tops.nan_to_num(neginf=0)).exp()
    total = (weights.sum(2, keepdim=True) * fading).sum(1)
    if blur:
        weights = ((weights.view(torch.int32) + 2**9) & -(2**10)).view(torch.float32)
    groups = weights.unflatten(2, (-1, 16))
    units = groups.amax(3, keepdim=True) / 6
    rounded = (e2m1(groups / units.masked_fill(units == 0, 1)) * e4m3(units)).flatten(2)
    return (rounded * fading).flatten(1) @ v / total.masked_fill(total == 0, 1)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    sizes: Tensor | None = None,
    smooth_q: str = "none",
    smooth_k: bool = False,
    two_level: bool = False,
    blur: bool = False,
) -> Tensor:
    """In fp32, on values that bf16 holds. Dense attention visits its blocks last to first, sparse first to last.

    `blur` keeps 14 bits of each weight. That flips a few codes, as any other exponential does more rarely, so the
    limits that it earns allow a flipped code and little else.
    """
    if torch.is_grad_enabled() and q.requires_grad:
        raise NotImplementedError("FP4 attention has no backward")
    out, length, spare = torch.empty_like(q), q.shape[2], -q.shape[2] % BLOCK
    q, k, means = smoothed(q.bfloat16(), k.bfloat16(), smooth_q, smooth_k)
    places = torch.arange(length + spare, device=q.device)
    real = places < length
    if sizes is not None:
        slots = length // len(sizes)
        tiles = (places // slots).clamp(max=len(sizes) - 1)
        real &= places % slots < sizes[tiles]
    for item, head in torch.ones(q.shape[:2]).nonzero().tolist():
        keys, values = (pad(x[item, head].float(), (0, 0, 0, spare)) for x in (k, v))
        queries, fp4_keys, values = through_fp4(q[item, head]), through_fp4(keys), through_fp4(values.T).T
        for rows in places[:length].split(max(1, SCORES_PER_PIECE // len(places))):
            scores = queries[rows] @ fp4_keys.T
            if means is not None:
                scores += means[item, head, rows // BLOCK % means.shape[2]].float() @ keys.T
            seen = real if mask is None else real & mask[item, head, tiles[rows]][:, tiles]
            scores = (scores / math.sqrt(q.shape[3])).masked_fill(~seen, -math.inf)
            out[item, head, rows] = _rows(scores, values, mask is None, TWO_LEVEL if two_level else 1, blur).to(out)
    return out


def metrics(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, mask: Tensor | None = None, sizes: Tensor | None = None
) -> dict[str, float]:
    """The error against attention with no quantisation, over the real tokens."""
    figures: dict[str, float] = {}
    if mask is None or sizes is None:
        exact = scaled_dot_product_attention(q.float(), k.float(), v.float())
    else:
        slots = q.shape[2] // len(sizes)
        real = (torch.arange(slots, device=q.device) < sizes[:, None]).flatten()
        exact = sparse_attention.attention(q.float(), k.float(), v.float(), mask, sizes)["out"][:, :, real]
        out, figures = out[:, :, real], quadrants.densities(mask, sizes, slots)
    ours, theirs, apart = (float(x.norm(dim=3).double().norm()) for x in (out.float(), exact, out - exact))
    cosine = (ours**2 + theirs**2 - apart**2) / (2 * ours * theirs)
    return {"rel_l2_vs_exact": apart / theirs, "cosine_vs_exact": cosine} | figures


def cost(
    batch: int,
    prefix: Sequence[int],
    frames: int,
    height: int,
    width: int,
    tile: int,
    heads: int,
    head_dim: int,
    pattern: str = "dense",
    sparsity: float = 0.8,
    smooth_q: str = "none",
) -> dict[str, Any]:
    for name, value, choices in (("pattern", pattern, PATTERNS), ("smooth_q", smooth_q, SMOOTHINGS)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if head_dim % 16:
        raise ValueError(f"16 must divide head_dim={head_dim}")
    layout = Layout.of(prefix, frames, height, width, tile)
    length = layout.tokens if pattern == "dense" else layout.tiles * tile
    pairs = layout.pairs(sparsity) * tile * tile if pattern == "sparse" else length * length
    work = {"flops": 4 * batch * heads * pairs * head_dim, "bytes": 8 * batch * heads * length * head_dim}
    return video_tiles.figures(layout) | work
