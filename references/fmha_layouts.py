"""Sequences of mixed lengths for `fmha`: where they lie when packed, padded or paged, and finding them again."""

import itertools
import math
import random
from collections.abc import Iterator

import torch
from torch import Tensor

LENGTHS = ("equal", "mixed", "padded", "packed")


def _shares(batch: int, total: int) -> list[int]:
    """Offsets that cut `total` into lengths that are spread about as documents' are."""
    draws = random.Random(0)
    ends = list(itertools.accumulate(draws.lognormvariate(0, 1) for _ in range(batch)))
    return [0, *(round(total * end / ends[-1]) for end in ends)]


def offsets(batch: int, q_len: int, kv_len: int, lengths: str, page_size: int | None) -> dict[str, list[int]]:
    """The arguments that give the lengths. They depend on the sizes alone, so that a case has one cost."""
    if lengths not in LENGTHS:
        raise ValueError(f"lengths must be {', '.join(LENGTHS[:-1])} or {LENGTHS[-1]}, not {lengths!r}")
    if page_size is not None and (type(page_size) is not int or page_size < 1):
        raise ValueError(f"page_size must be a whole number above 0, not {page_size!r}")
    if page_size and lengths in ("padded", "packed"):
        raise ValueError(f"page_size does not go with lengths={lengths}")
    if lengths == "packed":
        return {"cu_seqlens_q": _shares(batch, batch * q_len), "cu_seqlens_k": _shares(batch, batch * kv_len)}
    if lengths == "equal":
        return {"kv_lens": [kv_len] * batch} if page_size else {}
    draws = random.Random(0)
    ends = [draws.randint(min(q_len, (kv_len + 1) // 2), kv_len) for _ in range(batch)]
    return {"kv_lens": ends} | (
        {"kv_starts": [draws.randint(0, end // 2) for end in ends]} if lengths == "padded" else {}
    )


def sequence_sizes(batch: int, q_len: int, kv_len: int, given: dict[str, list[int]]) -> list[tuple[int, int]]:
    """The queries and keys of each sequence, from its `offsets`."""
    if "cu_seqlens_q" in given:
        pairs = zip(*map(itertools.pairwise, (given["cu_seqlens_q"], given["cu_seqlens_k"])), strict=True)
        return [(b - a, d - c) for (a, b), (c, d) in pairs]
    ranges = zip(given.get("kv_starts", [0] * batch), given.get("kv_lens", [kv_len] * batch), strict=True)
    return [(q_len, end - start) for start, end in ranges]


def shuffled_pages(batch: int, kv_len: int, page_size: int) -> list[list[int]]:
    width = math.ceil(kv_len / page_size)
    pages = random.Random(0).sample(range(batch * width), batch * width)
    return [pages[item * width : (item + 1) * width] for item in range(batch)]


def packed_sequences(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """In the order of the queries. Those before the first sequence and after the last have no keys."""
    q_cuts, k_cuts = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    q_cuts, k_cuts = [0, *q_cuts, q.shape[2]], [k_cuts[0], *k_cuts, k_cuts[-1]]
    for (a, b), (c, d) in zip(itertools.pairwise(q_cuts), itertools.pairwise(k_cuts), strict=True):
        yield q[:, :, a:b], k[:, :, c:d], v[:, :, c:d]


def cached_sequences(
    q: Tensor, k: Tensor, v: Tensor, kv_starts: Tensor | None, kv_lens: Tensor | None, page_table: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """One for each batch item."""
    starts, ends = ([None] * len(q) if x is None else x.clamp(min=0).tolist() for x in (kv_starts, kv_lens))
    for item, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if page_table is None:
            keys, values = k[item], v[item]
        else:
            pages = page_table[item, : math.ceil((end or 0) / k.shape[2])].to(torch.int64)
            keys, values = (x[pages].transpose(0, 1).flatten(1, 2) for x in (k, v))
        yield q[item, None], keys[None, :, start:end], values[None, :, start:end]
