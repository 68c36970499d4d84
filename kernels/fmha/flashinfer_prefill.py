"""FlashInfer: its single-request prefill, or its batch wrappers for token-major batches, decoding and offsets."""

import math
from collections.abc import Callable
from typing import Any

import flashinfer
import torch
from torch import Tensor

WORKSPACE_BYTES, PAGE_SIZE = 2**27, 16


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
    if q.shape[2] == 1 and q.shape[3] == v.shape[3]:
        return _decoding(q, k, v, causal, options)
    if len(q) > 1 and _follow_each_other(q, k, v):
        return _batch_in_a_row(q, k, v, causal, options)
    # Batch items become more heads of one request, which is one launch.
    # Its Hopper kernels take strides, but read sizes as [tokens, heads, dim] whatever layout is named.
    tensors = (x.flatten(0, 1).transpose(0, 1) for x in (q, k, v))
    out = flashinfer.single_prefill_with_kv_cache(*tensors, causal=causal, **options)
    return out.transpose(0, 1).unflatten(0, q.shape[:2])


def _expect_keys(causal: bool, has_enough: Tensor | bool) -> None:
    if causal and not has_enough:
        raise NotImplementedError("FlashInfer refuses causal attention with q_len > kv_len")


def _follow_each_other(*tensors: Tensor) -> bool:
    """Whether the sequences of a batch lie as one long one does, so that they can be packed or paged with no copy."""
    return all(len(x) == 1 or x.stride(0) == x.shape[2] * x.stride(2) for x in tensors)


def _recut(x: Tensor, length: int) -> Tensor:
    """The same tokens as sequences of that length."""
    return x.transpose(1, 2).reshape(-1, length, x.shape[1], x.shape[3]).transpose(1, 2)


def _batch_in_a_row(q: Tensor, k: Tensor, v: Tensor, causal: bool, options: dict[str, Any]) -> Callable[..., Tensor]:
    offsets = (x.shape[2] * torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) for x in (q, k))
    run, q_len = _packed(q, v, causal, options, *offsets), q.shape[2]
    return lambda q, k, v, **_: _recut(run(*(_recut(x, len(x) * x.shape[2]) for x in (q, k, v))), q_len)


def _decoding(q: Tensor, k: Tensor, v: Tensor, causal: bool, options: dict[str, Any]) -> Callable[..., Tensor]:
    """Only its decoder splits the keys among blocks, and only between pages."""
    page_size = math.gcd(k.shape[2], PAGE_SIZE) if _follow_each_other(k, v) else k.shape[2]
    table = torch.arange(len(k) * k.shape[2] // page_size, dtype=torch.int32, device=q.device).view(len(k), -1)
    run = _paged(q, _recut(v, page_size), causal, options, table.new_full((len(k),), k.shape[2]), table)
    return lambda q, k, v, **_: run(q, _recut(k, page_size), _recut(v, page_size))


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
