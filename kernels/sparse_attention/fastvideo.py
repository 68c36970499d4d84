"""FastVideo's block-sparse kernels, from fastvideo-kernel. Each is called by name, so neither replaces the other."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from runner.references import quadrants, vsa
from runner.references.video_tiles import Layout


def prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor, engine: str) -> Callable[..., Tensor]:
    """`engine` is sm90, for ThunderKittens, or triton. They know only tiles of 64, so wider ones are split."""
    if q.dtype != torch.bfloat16 or q.shape[3] not in (64, 128):
        raise NotImplementedError("FastVideo's kernels take bf16, with head dims 64 and 128")
    kernel = getattr(importlib.import_module("fastvideo_kernel.block_sparse_attn"), f"block_sparse_attn_{engine}")
    map_to_index = importlib.import_module("fastvideo_kernel.triton_kernels.index").map_to_index
    if (slots := q.shape[2] // len(sizes)) > 64:
        mask, sizes = quadrants.halves(mask, sizes, slots)
        mask = mask & (sizes > 0)
    lists = [x.int().contiguous() for x in (*map_to_index(mask), sizes)]
    return lambda q, k, v, *_: kernel(q, k, v, *lists)[0]


def layer(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, layout: Layout, sparsity: float, engine: str) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor) -> Tensor:
        return prepare(q, k, v, mask, sizes, engine)(q, k, v)

    return vsa.in_steps(attend, q, k, v, gate, layout, sparsity)
