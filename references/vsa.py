"""The whole layer of video sparse attention, from packed tensors to a packed one. docs/h3_attention.md defines it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from runner.references import sparse_attention, video_tiles
from runner.references.video_tiles import Layout, geometry, pool, scatter, select, tile_scores

MARGIN = 2e-5  # of a row's largest score; some 30 times the rounding error of fp32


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
    sparsity: float = 0.8,
    correlated: bool = True,
) -> dict[str, Any]:
    layout = Layout.of(prefix, frames, height, width, tile)
    tokens = video_tiles.synthetic_tokens(batch, layout, heads, head_dim, dtype, device, correlated)
    separate_ties(tokens["q"], tokens["k"], layout, sparsity)
    return tokens | {"gate": 0.1 * torch.randn_like(tokens["q"]), "layout": layout, "sparsity": sparsity}


def separate_ties(q: Tensor, k: Tensor, layout: Layout, sparsity: float) -> None:
    """Where a row's last chosen tile nearly ties with the next, rounding would decide the mask, and a right kernel
    could differ from the oracle. One of that row's queries is drawn again until none does."""
    (sizes, _, source), first, keep = geometry(layout, q.device), layout.prefix_tiles, layout.keep(sparsity)
    keys = pool(scatter(k, layout), sizes)[:, :, first:].double()
    for _ in range(20 if keep < layout.video_tiles else 0):
        scores = tile_scores(pool(scatter(q, layout), sizes)[:, :, first:].double(), keys)
        last, following = scores.topk(keep + 1).values[..., -2:].unbind(-1)
        item, head, row = (last - following < MARGIN * scores.abs().amax(-1)).nonzero(as_tuple=True)
        if not len(row):
            return
        token = source[(first + row) * layout.slots].long()
        q[item, token, head] = torch.randn_like(q[item, token, head])


def in_steps(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, gate: Tensor, layout: Layout, sparsity: float
) -> Tensor:
    """Each step as a pass of its own, around a block-sparse kernel."""
    sizes, untile, _ = geometry(layout, q.device)
    with record_function("scatter"):
        q, k, v, gate = (scatter(x, layout) for x in (q, k, v, gate))
    with record_function("pool"):
        pooled_q, pooled_k, pooled_v = (pool(x, sizes) for x in (q, k, v))
    with record_function("select"):
        scores = tile_scores(pooled_q, pooled_k)
        mask = select(scores, layout, sparsity)
    with record_function("transpose"):
        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    with record_function("attend"):
        out = attend(q, k, v, mask, sizes)
    with record_function("transpose"):
        out = out.transpose(1, 2).contiguous()
    with record_function("gate"):
        coarse = (scores.softmax(-1) @ pooled_v).transpose(1, 2).to(out.dtype)
        out = out + (coarse[:, :, None] * gate.unflatten(1, (len(sizes), -1))).flatten(1, 2)
    with record_function("gather"):
        return out[:, untile]


def vsa(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, layout: Layout, sparsity: float = 0.8) -> Tensor:
    return in_steps(lambda *x: sparse_attention.attention(*x)["out"], q, k, v, gate, layout, sparsity)


def cost(
    batch: int,
    prefix: Sequence[int],
    frames: int,
    height: int,
    width: int,
    tile: int,
    heads: int,
    head_dim: int,
    dtype: torch.dtype,
    sparsity: float = 0.8,
) -> dict[str, float]:
    figures = sparse_attention.cost(batch, prefix, frames, height, width, tile, heads, head_dim, dtype, sparsity)
    return figures | {"bytes": 5 * batch * figures["tokens"] * heads * head_dim * dtype.itemsize}
