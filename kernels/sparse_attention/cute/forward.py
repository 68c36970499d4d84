"""Block-sparse attention for Hopper in CuTe DSL. Neighbouring query tiles share the key tiles that both attend to."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common import cute_tools
from runner.kernels.common.cute_tools import ELEMENTS
from runner.kernels.common.devices import expect_hopper
from runner.kernels.common.layouts import for_tma
from runner.kernels.common.sm90.tiling import Tiling
from runner.kernels.sparse_attention.checks import check_heads, check_tiles
from runner.kernels.sparse_attention.cute import kernel
from runner.kernels.sparse_attention.cute.work import Work
from runner.kernels.sparse_attention.triton_forward import Packing, prepared
from runner.kernels.sparse_attention.triton_pairs import Pairs, build_pairs


@functools.cache
def _compiled(tiling: Tiling, dtype: torch.dtype, is_packed: bool) -> Any:
    return cute_tools.load(
        kernel.launch, (tiling, ELEMENTS[dtype], is_packed), kernel.examples(), Path(__file__).parent
    )


def choose(head_dim: int, stages: int | None = None) -> Tiling:
    if stages is not None and (type(stages) is not int or stages not in (2, 3)):
        raise NotImplementedError(f"stages must be 2 or 3, not {stages!r}")
    return Tiling(head_dim, head_dim, 1, 2, 128, stages or 3, -(-head_dim // 64) * 64, "registers", "registers")


def attend(
    q: Tensor, k: Tensor, v: Tensor, index: Pairs, out: Tensor, extra: Tensor | Packing, stages: int | None = None
) -> None:
    """Every tensor is [B,H,rows,D]. `extra` is where the log-sum-exp goes, or a packing.

    `out` is contiguous, or with a packing it is a view of a contiguous [B,L,H,D].
    """
    tiling = choose(q.shape[3], stages)
    expect_hopper(q)
    (batch, heads, slots, _), is_packed = k.shape, isinstance(extra, Packing)
    lse, source, gate, coarse = (out, *extra) if isinstance(extra, Packing) else (extra, out, out, out)
    tensors = index.entries, index.counts, index.order, index.counts.new_zeros(1), out, lse, source, coarse
    sizes = q.shape[2], batch, heads, index.tiles, slots // 64, *index.entries.shape[::-1]
    operands = [for_tma(x) for x in (q, k, v, gate)]
    with torch.cuda.device(q.device):
        _compiled(tiling, q.dtype, is_packed)(
            *map(cute_tools.operand, operands),
            Work(*(x.data_ptr() for x in tensors), *sizes),
            min(len(index.order), torch.cuda.get_device_properties(q.device).multi_processor_count),
            cute_tools.current_stream(q.device),
        )


def prepare(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor, *, stages: int | None = None
) -> Callable[..., tuple[Tensor, Tensor]]:
    """`sparse_attention` for this mask and these shapes, with its index built once. It then needs only (q, k, v)."""
    check_heads(q, k=k, v=v)
    index = build_pairs(mask, sizes, check_tiles(q, mask, sizes))
    return prepared(q, lambda q, k, v, out, lse: attend(q, k, v, index, out, lse, stages))


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor, *, stages: int | None = None
) -> tuple[Tensor, Tensor]:
    """Block-sparse attention. Tile i attends to the first sizes[j] keys of each tile j with mask[i,j].

    Args:
        q, k, v: [B,H,n·E,D], bf16 or fp16. A tile's E slots are 64, 128 or 256, and D is a multiple of 8 up to 128.
            All of v must be finite.
        mask: bool [B,H,n,n].
        sizes: int32 [n], the real tokens at the front of each tile.

    Returns:
        out, like q, and lse, fp32 [B,H,n·E]. A row with no keys has out = 0 and lse = −∞.
    """
    return prepare(q, k, v, mask, sizes, stages=stages)(q, k, v)
