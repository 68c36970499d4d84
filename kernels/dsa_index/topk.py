"""DSA's selection: each query's best keys, from scores that exist only a chunk of rows at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.devices import allocator
from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.library import define, first_that_takes, imported
from runner.kernels.common.plans import Run
from runner.kernels.dsa_index.scores import PARAMETERS, check_inputs, for_each_item

TOPK = 2048
SCRATCH = 2**25  # fp32 scores, which is 128 MiB
Chunk = tuple[slice, slice]  # of the batch, and of the queries


def _cut(count: int, most: int, multiple: int = 1) -> list[slice]:
    """Nearly equal runs of up to `most`, in whole multiples if there is room for one."""
    multiple = multiple if most >= multiple else 1
    runs = -(-count // (most // multiple * multiple))
    size = -(-count // (runs * multiple)) * multiple
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def _chunks(b: int, sq: int, h: int, rows: int) -> list[Chunk]:
    """Each has at most that many rows: whole batch items, or some queries of one."""
    if rows >= sq:
        return [(items, slice(0, sq)) for items in _cut(b, rows // sq)]
    return [(items, queries) for items in _cut(b, 1) for queries in _cut(sq, rows, 512 // power_of_two(h))]


def _hides_selection(q: Tensor, sk: int) -> bool:
    """Whether a row's multiplies take longer than three warps need to select from it. Both are in an SM's cycles."""
    multiplies = sk * power_of_two(q.shape[2]) * q.shape[3] * q.itemsize / 4096
    return multiplies >= 0.6 * sk + 35000


def _plan_chunks(language: str, *arguments: Any) -> Run:
    *tensors, topk = arguments
    q, (sq, b, h, _), sk = tensors[0], tensors[0].shape, len(tensors[2])
    # Where it can, the launch that scores a chunk also selects from the chunk before, so two are kept.
    overlaps = language == "cuda" and b * sq * sk > SCRATCH >= 2 * sk and _hides_selection(q, sk)
    chunks = _chunks(b, sq, h, SCRATCH // (1 + overlaps) // sk)
    shapes = [(items.stop - items.start, queries.stop - queries.start, sk) for items, queries in chunks]
    room = -(-shapes[0][0] * shapes[0][1] * sk // 8) * 8

    def arguments_of_chunks(indices: Tensor, q: Tensor, weights: Tensor, k: Tensor, *others: Any) -> Iterator[Any]:
        """For each chunk, the inputs of its scores and the arguments of its selection."""
        scratch, k_scale, bounds = q.new_empty(1 + overlaps, room, dtype=torch.float32), others[0], others[1:]
        for number, ((items, queries), shape) in enumerate(zip(chunks, shapes, strict=True)):
            scores = scratch[number % len(scratch), : shape[0] * shape[1] * sk].view(shape)
            ranges = [x if x is None else x[items, queries] for x in for_each_item(q, *bounds)]
            keys = k[:, items], None if k_scale is None else k_scale[:, items]
            inputs = q[queries, items], weights[queries, items], *keys, *ranges
            yield inputs, (scores, *ranges, indices[items, queries])

    plan_scores, plan_select = (imported(f"dsa_index.{language}_{step}:plan") for step in ("forward", "select"))
    selects = (True,) if overlaps else ()
    launches = [
        (plan_scores(*inputs, *selects), plan_select(*selection))
        for inputs, selection in arguments_of_chunks(q.new_empty(b, sq, topk, dtype=torch.int32), *tensors)
    ]

    new_indices, new_scores = (
        allocator((b, sq, topk), torch.int32, q.device),
        allocator((room,), torch.float32, q.device),
    )

    def run_whole(*tensors: Any) -> Tensor:
        """As in decoding, where views would take longer than the launches, which read only addresses."""
        (score, select), indices, scores = launches[0], new_indices(), new_scores()
        score(*tensors, scores)
        select(scores, *tensors[4:], indices)
        return indices

    def run(*tensors: Any) -> Tensor:
        indices, earlier = new_indices(), ()
        for number, (inputs, selection) in enumerate(arguments_of_chunks(indices, *tensors)):
            score, select = launches[number]
            score(*inputs, selection[0], *earlier)
            if overlaps and number + 1 < len(chunks):
                earlier = selection
            else:
                select(*selection)
        return indices

    return run if len(chunks) > 1 else run_whole


def _fake(q: Tensor, weights: Tensor, k: Tensor, k_scale: Any, start: Any, end: Any, topk: int) -> Tensor:
    check_inputs(q, weights, k, k_scale, [x for x in (start, end) if x is not None])
    if not 0 < topk <= 2**30:
        raise ValueError(f"topk must be from 1 to 2^30, not {topk}")
    if q.dtype == torch.float64 or len(k) > SCRATCH:
        raise NotImplementedError("takes bf16, fp16, fp32 and fp8 e4m3, and up to 2^25 keys")
    return q.new_empty(q.shape[1], q.shape[0], topk, dtype=torch.int32)


def _plan(*arguments: Any) -> Run:
    *given, language = arguments
    shape = _fake(*given).shape
    if 0 in shape or not len(given[2]):
        return lambda q, *_: q.new_full(shape, -1, dtype=torch.int32)
    plans: dict[str, Any] = {name: partial(_plan_chunks, name) for name in ("cuda", "triton")}
    return first_that_takes("index_topk", plans, language, *given)


_index_topk = define("index_topk", f"{PARAMETERS}, int topk={TOPK}", "Tensor", _fake, _plan)


def index_topk(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None = None,
    start: Tensor | None = None,
    end: Tensor | None = None,
    topk: int = TOPK,
    *,
    language: str | None = None,
) -> Tensor:
    """The keys with each query's `topk` largest `index_scores`. It needs at most 128 MiB besides its result.

    Args:
        q: [sq,b,h,d], bf16, fp16, fp32 or fp8 e4m3. h is at most 128, and d at most 256.
        weights: [sq,b,h], in q's dtype; fp32 if that is fp8.
        k: [sk,b,d], in q's dtype.
        k_scale: fp32 [sk,b], with fp8 and only then. Key t's scores are multiplied by k_scale[t,b].
        start, end: int32 [sq] or [b,sq]. Row s chooses among the keys start[s] ≤ t < end[s].
        topk: how many keys a row gets.
        language: 'cuda' or 'triton'. By default, the first of those that takes the inputs.

    Returns:
        int32 [b,sq,topk]. A row's keys ascend, and are followed by −1 if it has too few. Of equal scores the first
        wins, and NaN counts as the largest.
    """
    inputs = q, weights, k, k_scale
    if any(getattr(x, "requires_grad", False) for x in inputs):  # indices have no gradient, so inputs may need one
        with torch.no_grad():
            return _index_topk(*inputs, start, end, topk, language)
    return _index_topk(*inputs, start, end, topk, language)
