"""Where each sequence's queries and keys lie. Whatever the caller's offsets say, that is inside the tensors."""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from runner.kernels.common.sm90.primitives import at


class Indices(NamedTuple):
    """Addresses of int32 tensors, or 0."""

    counter: Int64  # of the items that blocks have taken; see counters.py
    cu_seqlens_q: Int64
    cu_seqlens_k: Int64
    kv_starts: Int64
    kv_lens: Int64
    page_table: Int64
    page_table_stride: Int64
    count: Int32  # of packed sequences, or of pages in the cache


class Sequence(NamedTuple):
    batch: Int32
    q_start: Int32
    q_len: Int32
    kv_start: Int32
    kv_len: Int32


def _clamped(address: Int64, index: Int32, least: Int32, most: Int32) -> Int32:
    return cutlass.max(cutlass.min(at(address, Int32, Int64(index), 1)[0], most), least)


@cute.jit
def cached_sequence(indices: Indices, batch: Int32, q_len: Int32, capacity: Int32) -> Sequence:
    start, end = Int32(0), capacity
    if indices.kv_starts != 0:
        start = _clamped(indices.kv_starts, batch, Int32(0), capacity)
    if indices.kv_lens != 0:
        end = _clamped(indices.kv_lens, batch, start, capacity)
    return Sequence(batch, Int32(0), q_len, start, end - start)


def packed_sequence(indices: Indices, number: Int32, q_len: Int32, kv_len: Int32) -> Sequence:
    """Number 0 is the queries before the first sequence, and `count` + 1 those after the last. They have no keys,
    and later numbers are empty."""
    low, high = cutlass.min(cutlass.max(number - 1, 0), indices.count), cutlass.min(number, indices.count)
    q_start = Int32(number > 0) * _clamped(indices.cu_seqlens_q, low, Int32(0), q_len)
    q_end = _clamped(indices.cu_seqlens_q, high, q_start, q_len)
    q_end = Int32(cutlass.select_(number == indices.count + 1, q_len, q_end))
    kv_start = _clamped(indices.cu_seqlens_k, low, Int32(0), kv_len)
    kv_end = _clamped(indices.cu_seqlens_k, high, kv_start, kv_len)
    return Sequence(Int32(0), q_start, q_end - q_start, kv_start, kv_end - kv_start)
