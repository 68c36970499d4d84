"""PyTorch's FlexAttention, compiled. Full tiles are listed apart, so that it masks only the partial ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention


def _lists(mask: Tensor) -> tuple[Tensor, Tensor]:
    return mask.sum(-1, dtype=torch.int32), mask.byte().argsort(dim=-1, descending=True, stable=True).int()


def prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor) -> Callable[..., Tensor]:
    slots, sizes = q.shape[2] // len(sizes), sizes.clone()
    blocks = BlockMask.from_kv_blocks(
        *_lists(mask & (sizes < slots)),
        *_lists(mask & (sizes >= slots)),
        BLOCK_SIZE=slots,
        mask_mod=lambda batch, head, query, key: key % slots < sizes[key // slots],
    )
    options: Any = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4} if slots == 64 else None
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    return lambda q, k, v, *_: compiled(q, k, v, block_mask=blocks, kernel_options=options)
