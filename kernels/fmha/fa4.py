"""FlashAttention-4, from the flash-attn-4 package."""

from flash_attn.cute import flash_attn_func
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> tuple[Tensor, Tensor]:
    if q.shape[-1] > 256 or q.shape[-1] % 8:
        raise NotImplementedError("flash-attn-4 takes head dims that are multiples of 8, up to 256")
    out, lse = flash_attn_func(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=causal, return_lse=True)
    return out.transpose(1, 2), lse
