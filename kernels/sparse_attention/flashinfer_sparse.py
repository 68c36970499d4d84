"""FlashInfer's attention over blocks of varying size. It lists every key, so its plan is made once."""

from collections.abc import Callable

import torch
from flashinfer import VariableBlockSparseAttentionWrapper
from torch import Tensor


def prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor) -> Callable[..., Tensor]:
    sequences, slots = q.shape[0] * q.shape[1], q.shape[2] // len(sizes)
    if q.shape[3] not in (64, 128, 256):
        raise NotImplementedError("FlashInfer's prefill takes head dims 64, 128 and 256")
    if int((mask.sum((0, 1, 2)) * sizes).sum()) >= 2**31:
        raise NotImplementedError("FlashInfer lists every key of every tile, and here they are over 2^31")
    # Each tile becomes two blocks of columns: its keys, and its padding, which no row attends to.
    widths = torch.stack([sizes, slots - sizes], 1).flatten().repeat(sequences, 1)
    blocks = torch.stack([mask, torch.zeros_like(mask)], 4).flatten(3).flatten(0, 1)
    wrapper = VariableBlockSparseAttentionWrapper(q.new_empty(2**27, dtype=torch.uint8))
    heights = sizes.new_full((sequences, len(sizes)), slots)
    wrapper.plan(blocks, heights, widths, sequences, sequences, q.shape[3], q_data_type=q.dtype)
    return lambda q, k, v, *_: wrapper.run(*(x.flatten(0, 1) for x in (q, k, v))).view(q.shape)
