"""FlashAttention-4, from the flash-attn-4 package."""

import torch
from flash_attn.cute import flash_attn_func
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> tuple[Tensor, Tensor]:
    if q.shape[-1] > 256 or q.shape[-1] % 8:
        raise NotImplementedError("flash-attn-4 takes head dims that are multiples of 8, up to 256")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if q.shape[-1] == 256 and torch.cuda.get_device_capability(q.device)[0] in (10, 11):
        # Release b19's kernel for this case ignores strides (flash-attention issue 2665).
        q, k, v = (x.contiguous() for x in (q, k, v))
    out, lse = flash_attn_func(q, k, v, causal=causal, return_lse=True)
    return out.transpose(1, 2), lse
