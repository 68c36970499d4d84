"""FlashInfer: its single-request prefill, or its batch wrappers for decoding, mixed lengths and pages."""

from collections.abc import Callable
from typing import Any

import flashinfer
import torch
from torch import Tensor

WORKSPACE_BYTES = 2**27


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Tensor | Callable[..., Tensor]:
    """With a wrapper it is a set-up function. A server plans once for all of a model's layers, so that is not timed."""
    if kv_lens is not None and page_table is None:
        raise NotImplementedError("FlashInfer takes lengths only with pages")
    if (q.shape[-1], v.shape[-1]) not in ((64, 64), (128, 128), (256, 256), (192, 128)):
        raise NotImplementedError("FlashInfer's prefill takes head dims 64, 128 and 256, or 192 with values of 128")
    if q.stride(-1) != 1 or k.stride(-1) != 1 or v.stride(-1) != 1:
        raise NotImplementedError("FlashInfer needs a contiguous last axis")
    if (window and not causal) or (scale is not None and scale <= 0):
        raise NotImplementedError("FlashInfer takes only causal windows, and a scale above 0")
    options = {"sm_scale": scale, "window_left": (window or 0) - 1, "logits_soft_cap": softcap}
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        _expect_keys(causal, (cu_seqlens_q.diff() <= cu_seqlens_k.diff()).all())
        return _packed(q, v, causal, options, cu_seqlens_q, cu_seqlens_k)
    if kv_lens is not None and page_table is not None:
        _expect_keys(causal, (kv_lens >= q.shape[2]).all())
        return _paged(q, v, causal, options, kv_lens, page_table)
    _expect_keys(causal, q.shape[2] <= k.shape[2])
    if q.shape[2] == 1 and q.shape[3] == v.shape[3]:  # only its decoder splits the keys. Each sequence is one page
        pages = torch.arange(len(q), dtype=torch.int32, device=q.device)
        return _paged(q, v, causal, options, torch.full_like(pages, k.shape[2]), pages[:, None])
    # Batch items become more heads of one request: one launch, and no copy unless a batch is token-major.
    # Its Hopper kernels take strides, but read sizes as [tokens, heads, dim] whatever layout is named.
    tensors = (x.flatten(0, 1).transpose(0, 1) for x in (q, k, v))
    out = flashinfer.single_prefill_with_kv_cache(*tensors, causal=causal, **options)
    return out.transpose(0, 1).unflatten(0, q.shape[:2])


def _expect_keys(causal: bool, has_enough: Tensor | bool) -> None:
    if causal and not has_enough:
        raise NotImplementedError("FlashInfer refuses causal attention with q_len > kv_len")


def _packed(
    q: Tensor, v: Tensor, causal: bool, options: dict[str, Any], cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> Callable[..., Tensor]:
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(q.new_empty(WORKSPACE_BYTES, dtype=torch.uint8))
    offsets = (x.clone(memory_format=torch.contiguous_format) for x in (cu_seqlens_q, cu_seqlens_k))
    wrapper.plan(
        *offsets, q.shape[1], v.shape[1], q.shape[3], v.shape[3], causal=causal, q_data_type=q.dtype, **options
    )
    return lambda q, k, v, **_: wrapper.run(*(x[0].transpose(0, 1) for x in (q, k, v))).transpose(0, 1)[None]


def _paged(
    q: Tensor, v: Tensor, causal: bool, options: dict[str, Any], kv_lens: Tensor, page_table: Tensor
) -> Callable[..., Tensor]:
    (batch, heads, q_len, head_dim), (_, kv_heads, page_size, value_dim) = q.shape, v.shape
    if head_dim != value_dim:
        raise NotImplementedError("FlashInfer's pages hold keys and values of one width")
    counts = (kv_lens + page_size - 1) // page_size
    pages = page_table[torch.arange(page_table.shape[1], device=q.device) < counts[:, None]]
    offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    cache = offsets, pages, (kv_lens - 1) % page_size + 1, heads, kv_heads, head_dim, page_size
    workspace = q.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    if q_len == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
        wrapper.plan(*cache, q_data_type=q.dtype, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
        rows = q_len * torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        wrapper.plan(rows, *cache, causal=causal, q_data_type=q.dtype, **options)

    def run(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
        return wrapper.run(q.transpose(1, 2).flatten(0, 1), (k, v)).unflatten(0, (batch, q_len)).transpose(1, 2)

    return run
