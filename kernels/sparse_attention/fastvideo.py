"""FastVideo's block-sparse kernels, from fastvideo-kernel. Each is called by name, so neither replaces the other."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.peers import forget_tuning
from runner.kernels.vsa.compiled_steps import around
from runner.references import quadrants
from runner.references.video_tiles import Layout


def _kernel(engine: str) -> Callable[..., Any]:
    """`engine` is sm90, for ThunderKittens, or triton."""
    if engine == "triton":
        forget_tuning(import_module("fastvideo_kernel.triton_kernels.block_sparse_attn_triton"))
    else:
        try:
            import_module("fastvideo_kernel._C.fastvideo_kernel_ops")
        except ImportError as error:  # the package itself hides this until the first call
            raise NotImplementedError(
                f"fastvideo-kernel's CUDA extension does not load under torch {torch.__version__}; "
                f"release 0.3.1 is built for torch 2.11 with CUDA 13 ({error})"
            ) from error
    return getattr(import_module("fastvideo_kernel.block_sparse_attn"), f"block_sparse_attn_{engine}")


def _lists(q: Tensor, mask: Tensor, sizes: Tensor) -> list[Tensor]:
    """The kernels' index. They know only tiles of 64, so wider ones are split."""
    if q.dtype != torch.bfloat16 or q.shape[3] not in (64, 128):
        raise NotImplementedError("FastVideo's kernels take bf16, with head dims 64 and 128")
    if (slots := q.shape[2] // len(sizes)) > 64:
        mask, sizes = quadrants.halves(mask, sizes, slots)
        mask = mask & (sizes > 0)
    map_to_index = import_module("fastvideo_kernel.triton_kernels.index").map_to_index
    return [x.int().contiguous() for x in (*map_to_index(mask), sizes)]


def prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor, engine: str) -> Callable[..., Tensor]:
    """A set-up function for the kernel alone, which builds the index once."""
    kernel, lists = _kernel(engine), _lists(q, mask, sizes)
    return lambda q, k, v, *_: kernel(q, k, v, *lists)[0]


def prepare_layer(*inputs: Any, engine: str) -> Callable[..., Tensor]:
    """A set-up function for the whole layer.

    The package's own `video_sparse_attn` is another operator: it has no prefix, and picks tiles by scores in bf16.
    """
    kernel = _kernel(engine)
    return around(lambda q, k, v, mask, sizes: kernel(q, k, v, *_lists(q, mask, sizes))[0])


_layer = functools.cache(prepare_layer)


def layer(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, layout: Layout, sparsity: float, engine: str) -> Tensor:
    """The whole layer, on packed bf16 tensors [B,L,H,D]."""
    return _layer(engine=engine)(q, k, v, gate, layout, sparsity)
