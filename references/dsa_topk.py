"""DSA's selection: the keys with each row's `topk` largest index scores. docs/dsa_index.md says more."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.references import dsa_index

TOPK = 2048
SCORES_PER_PIECE = 2**24
UNIT = 64 * 2.0**-24  # the runner's rounding unit for fp32


def inputs(
    b: int,
    sq: int,
    sk: int,
    h: int,
    d: int,
    topk: int,
    dtype: torch.dtype,
    device: torch.device,
    ranges: str = "none",
    signed: bool = True,
    keys: str = "distinct",
) -> dict[str, Any]:
    """`keys` may be `equal`, `few` (five, repeated), or `crowded`, which differ in only one small channel."""
    values: dict[str, Any] = dsa_index.inputs(b, sq, sk, h, d, dtype, device, ranges, signed)
    if keys != "distinct":
        k, source = values["k"].float(), torch.randint(5 if keys == "few" else 1, (sk,), device=device) % sk
        copies = k[source]
        if keys == "crowded":
            copies[..., 0] = k[..., 0] / 64
        values["k"] = copies.to(dtype)
        if "k_scale" in values:
            values["k_scale"] = values["k_scale"][source]
    return values | {"topk": topk}


def largest(scores: Tensor, topk: int, has_ranges: bool) -> Tensor:
    """In no order. With ranges, a score of −∞ marks a key outside them, and its place gets −1."""
    values, indices = scores.topk(min(topk, scores.shape[2]), sorted=False)
    indices = indices.int().masked_fill_(values == -math.inf, -1) if has_ranges else indices.int()
    return pad(indices, (0, topk - scores.shape[2]), value=-1) if topk > scores.shape[2] else indices


def in_order(indices: Tensor) -> Tensor:
    """Each row ascending, with its −1s last."""
    last = torch.iinfo(torch.int32).max
    ordered = indices.masked_fill(indices == -1, last).sort().values
    return ordered.masked_fill_(ordered == last, -1)


def _pieces(q: Tensor, weights: Tensor, k: Tensor, k_scale: Any, *bounds: Any) -> Iterator[tuple[slice, list[Any]]]:
    """Runs of queries, each with the inputs of its scores."""
    step = max(1, SCORES_PER_PIECE // (k.shape[0] * k.shape[1]))
    for rows in (slice(first, first + step) for first in range(0, len(q), step)):
        yield rows, [q[rows], weights[rows], k, k_scale, *(x if x is None else x[..., rows] for x in bounds)]


def reference(
    q: Tensor, weights: Tensor, k: Tensor, k_scale: Any = None, start: Any = None, end: Any = None, topk: int = TOPK
) -> Tensor:
    pieces = _pieces(q, weights, k, k_scale, start, end)
    return in_order(torch.cat([largest(dsa_index.reference(*x), topk, start is not None) for _, x in pieces], 1))


def _faults(indices: Tensor, given: list[Any]) -> dict[str, Tensor]:
    """For each way to be wrong, the rows [b,sq] that are."""
    exact = dsa_index.reference(*(x.double() for x in given[:3]), *given[3:])
    sk, inside = exact.shape[2], exact != -math.inf
    places = indices.long().masked_fill((indices < 0) | (indices >= sk), sk)
    chosen = inside.new_zeros(*exact.shape[:2], sk + 1).scatter_(2, places, True)[..., :sk] & inside
    count = inside.sum(2).clamp(max=indices.shape[2])
    error = (dsa_index.reference(*given) - exact).where(inside, 0).abs().amax(2)
    slack = torch.maximum(4 * error, UNIT * exact.where(inside, 0).abs().amax(2))
    worst_chosen, best_left = exact.where(chosen, math.inf).amin(2), exact.where(~chosen, -math.inf).amax(2)
    return {
        "repeats a key, or has one outside its range": chosen.sum(2) != (indices != -1).sum(2),
        "has too few keys": chosen.sum(2) < count,
        "leaves out a key that is better than one it has": best_left > worst_chosen + slack,
    }


def same_scores(
    output: Any,
    expected: Tensor,
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Any = None,
    start: Any = None,
    end: Any = None,
) -> str | None:
    """The pass rule. Order is free, and two keys may swap only if their true scores are within rounding error."""
    if not isinstance(output, Tensor) or (output.shape, output.dtype) != (expected.shape, expected.dtype):
        return f"expected int32 {list(expected.shape)}"
    for rows, given in _pieces(q, weights, k, k_scale, start, end):
        for fault, wrong in _faults(output[:, rows], given).items():
            if wrong.any():
                item, row = wrong.nonzero()[0].tolist()
                return f"row {rows.start + row} of batch item {item} {fault}"
    return None


def cost(
    b: int, sq: int, sk: int, h: int, d: int, topk: int, dtype: torch.dtype, ranges: str = "none"
) -> dict[str, float]:
    scores = dsa_index.cost(b, sq, sk, h, d, dtype, ranges)
    return {
        "flops": scores["flops"],
        "bytes": scores["bytes"] + 4 * b * sq * (topk - sk),
        "scores_mib": scores["output_mib"],
        "output_mib": 4 * b * sq * topk / 2**20,
    }
