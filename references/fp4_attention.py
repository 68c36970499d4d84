"""Attention with FP4 queries, keys, values and weights, as SageAttention3 computes it. See docs/h3_fp4_attention.md."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from runner.references import nvfp4, quadrants, sparse_attention, video_tiles
from runner.references.quadrants import BLOCK
from runner.references.video_tiles import Layout

TWO_LEVEL = nvfp4.LARGEST
SCORES_PER_PIECE = 2**26
SCORES_WORTH_COMPILING = 2**35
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


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a·b in fp32, of 4-D operands whose values bf16 holds exactly, so that a GPU may use its tensor cores."""
    if not a.is_cuda:
        return a.float() @ b.float()
    a = a.bfloat16().expand(*b.shape[:2], -1, -1)
    return torch.bmm(a.flatten(0, 1), b.flatten(0, 1), out_dtype=torch.float32).unflatten(0, b.shape[:2])


def _online_softmax(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, delta: Tensor | None, factor: int, lost_bit: Tensor
) -> Tensor:
    """q [n,rows,D] against k and v [n,blocks,128,D], in that order, with every running maximum worked out at once.

    `seen` [n,blocks,128] masks the keys. Each weight's bits are rounded to a multiple of the integer `lost_bit`.
    """
    scores = _product(q[:, None], k.mT)  # [n, blocks, rows, 128]
    scores = (scores if delta is None else scores + delta) / math.sqrt(q.shape[2])
    scores = scores.masked_fill(~seen[:, :, None], -math.inf)
    row_max = scores.amax(3, keepdim=True).cummax(1).values
    rescale = (row_max - row_max[:, -1:].nan_to_num(neginf=0)).exp()
    weights = (factor * (scores - row_max.nan_to_num(neginf=0)).exp()).unflatten(3, (8, 16))
    row_sum = (weights.sum(4).sum(3, keepdim=True) * rescale).sum(1)
    weights = ((weights.view(torch.int32) + (lost_bit >> 1)) & -lost_bit).view(torch.float32)
    units = weights.amax(4, keepdim=True) / 6
    rounded = (e2m1(weights / units.masked_fill(units == 0, 1)) * e4m3(units)).flatten(3)
    return (_product(rounded, v) * rescale).sum(1) / row_sum.masked_fill(row_sum == 0, 1)


@functools.cache
def _fused_online_softmax() -> Callable[..., Tensor]:
    return torch.compile(_online_softmax, fullgraph=True, dynamic=True, options={"compile_threads": 1})


def _dense_pieces(real: Tensor, length: int, room: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Rows [1,rows], their key blocks [1,blocks] from last to first, and the keys that they see [1,blocks,128]."""
    blocks = torch.arange(len(real) // BLOCK, device=real.device).flip(0)[None]
    seen = real.view(-1, BLOCK)[blocks]
    for rows in torch.arange(length, device=real.device).split(max(1, room // len(real))):
        yield rows[None], blocks, seen


def _sparse_pieces(seen: Tensor, slots: int, room: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The same for n tiles at a time, from the keys [tiles,keys] that each sees. A block with none is left out."""
    seen = seen.unflatten(1, (-1, BLOCK))
    wanted = seen.any(2)
    blocks = wanted.byte().argsort(dim=1, descending=True, stable=True)  # the wanted ones, from first to last
    counts, order = wanted.sum(1).clamp(min=1).sort(descending=True)
    first, lengths = 0, counts.tolist()
    while first < len(order):
        last = first + max(1, room // (slots * lengths[first] * BLOCK))
        tiles = order[first : last + (last + 1 == len(order))]  # torch.compile would compile again for a lone tile
        chosen = blocks[tiles, : lengths[first]]
        yield tiles[:, None] * slots + torch.arange(slots, device=seen.device), chosen, seen[tiles[:, None], chosen]
        first += len(tiles)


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
    may_compile: bool = False,
) -> Tensor:
    """In fp32, on values that bf16 holds. Dense attention visits its blocks last to first, sparse first to last.

    `blur` keeps 14 bits of each weight. That flips a few codes, as any other exponential does more rarely, so the
    limits that it earns allow a flipped code and little else. With `may_compile`, a long sequence on a GPU goes through
    torch.compile, which saves some thirty passes over the scores.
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
    softmax, room = _online_softmax, SCORES_PER_PIECE
    if may_compile and q.is_cuda and q.shape[:3].numel() * length > SCORES_WORTH_COMPILING:
        softmax, room = _fused_online_softmax(), 4 * room
    factor, lost_bit = TWO_LEVEL if two_level else 1, places.new_tensor([2**10 if blur else 1], dtype=torch.int32)
    for item, head in torch.ones(q.shape[:2]).nonzero().tolist():
        keys, values = (pad(x[item, head].float(), (0, 0, 0, spare)) for x in (k, v))
        fp4_q = through_fp4(q[item, head]).bfloat16()
        keys, fp4_k, fp4_v = (
            x.contiguous().unflatten(0, (-1, BLOCK))
            for x in (keys, through_fp4(keys).bfloat16(), through_fp4(values.T).T.bfloat16())
        )
        if mask is None:
            pieces = _dense_pieces(real, length, room)
        else:
            pieces = _sparse_pieces(real & mask[item, head][:, tiles], slots, room)
        for rows, blocks, seen in pieces:
            delta = None
            if means is not None:
                delta = means[item, head, rows // BLOCK % means.shape[2]].float()[:, None] @ keys[blocks].mT
            found = softmax(fp4_q[rows], fp4_k[blocks], fp4_v[blocks], seen, delta, factor, lost_bit)
            out[item, head, rows] = found.to(out)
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
