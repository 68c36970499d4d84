"""FlashInfer's single-request prefill, which uses its FlashAttention-3 kernels on Hopper."""

from flashinfer import single_prefill_with_kv_cache
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    if q.shape[-1] not in (64, 128, 256):
        raise NotImplementedError("FlashInfer's prefill takes head dims 64, 128 and 256")
    if q.stride(-1) != 1 or k.stride(-1) != 1 or v.stride(-1) != 1:
        raise NotImplementedError("FlashInfer needs a contiguous last axis")
    if causal and q.shape[2] > k.shape[2]:
        raise NotImplementedError("FlashInfer refuses causal attention with q_len > kv_len")
    # Batch items become more heads of one request: one launch, and no copy unless a batch is token-major.
    # Its Hopper kernels take strides, but read sizes as [tokens, heads, dim] whatever layout is named.
    out = single_prefill_with_kv_cache(*(x.flatten(0, 1).transpose(0, 1) for x in (q, k, v)), causal=causal)
    return out.transpose(0, 1).unflatten(0, q.shape[:2])
