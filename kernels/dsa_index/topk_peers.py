"""Our scores for every row, followed by someone else's top-k."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.kernels.dsa_index.scores import index_scores
from runner.references.dsa_topk import TOPK, largest


def with_torch(
    q: Tensor, weights: Tensor, k: Tensor, k_scale: Any = None, start: Any = None, end: Any = None, topk: int = TOPK
) -> Tensor:
    return largest(index_scores(q, weights, k, k_scale, start, end, language=None), topk, start is not None)


def with_flashinfer(q: Tensor, weights: Tensor, k: Tensor, **_: Any) -> Callable[..., Tensor]:
    """A set-up function. `top_k_ragged_transform` is the call that FlashInfer has for DSA: it writes only int32."""
    from flashinfer import top_k_ragged_transform

    sq, b = q.shape[:2]
    zeros, whole = (torch.full((b * sq,), value, dtype=torch.int32, device=q.device) for value in (0, len(k)))

    def select(
        q: Tensor, weights: Tensor, k: Tensor, k_scale: Any = None, start: Any = None, end: Any = None, topk: int = TOPK
    ) -> Tensor:
        scores = index_scores(q, weights, k, k_scale, start, end, language=None).flatten(0, 1)
        if start is None:
            return top_k_ragged_transform(scores, zeros, whole, topk).view(b, sq, topk)
        first, lengths = (x.expand(b, sq).contiguous().flatten() for x in (start, end - start))
        return top_k_ragged_transform(scores, first, lengths, topk, row_starts=first).view(b, sq, topk)

    return select
