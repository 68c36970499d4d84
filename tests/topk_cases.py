"""Cases for DSA's selection. As a script, this runs the Triton kernels in the interpreter."""

import math

import torch

from runner.kernels.dsa_index import topk as chunked
from runner.references import dsa_index, dsa_topk


def hard_rows(sk, device="cpu"):
    """Scores [1,rows,sk] that defeat a histogram or a sample, in memory that ends at a multiple of 32 bytes."""
    noise, places = torch.randn(sk), torch.arange(sk)
    sampled = (places[: sk // 32] * 0x9E3779B9 % 2**32 >> 27) + 32 * places[: sk // 32]
    special = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42, -1e-42, -3e38])
    rows = [
        noise,
        torch.full((sk,), -2.5),
        1 + torch.randint(200, (sk,)) * 2.0**-23,
        (noise - 2).relu(),
        places.float(),
        noise.index_add(0, sampled, torch.full((len(sampled),), 100.0)),
        noise.index_add(0, sampled, torch.full((len(sampled),), -100.0)),
        special[torch.randint(2, 8, (sk,)).where(places % 97 > 1, places % 97)],
    ]
    return torch.stack(rows)[None].to(device)


def stable_topk(scores, topk, start=None, end=None):
    """What our kernels must give exactly."""
    b, sq, sk = scores.shape
    keys, order = torch.arange(sk, device=scores.device), (scores + 0).sort(descending=True, stable=True).indices
    inside = torch.ones_like(keys).bool() if start is None else (keys >= start[..., None]) & (keys < end[..., None])
    inside = inside.expand(b, sq, sk).gather(2, order)
    chosen = order.int().where(inside & (inside.cumsum(2) <= topk), -1)
    return dsa_topk.in_order(torch.nn.functional.pad(chosen, (0, topk), value=-1))[..., :topk]


def check_selection(plan, scores, topk, start=None, end=None):
    indices = scores.new_full((*scores.shape[:2], topk), -7, dtype=torch.int32)
    plan(scores, start, end, indices)(scores, start, end, indices)
    assert torch.equal(indices, stable_topk(scores, topk, start, end))


def odd_ranges(sk, device="cpu"):
    """For the eight hard rows: unaligned, empty, reversed and out of bounds."""
    bounds = [[3, 13, -5, 7, 50, sk - 9, 2**31 - 1, 1], [sk - 2, sk, sk + 9, 7, 20, sk, -(2**31), sk // 2]]
    return torch.tensor(bounds, dtype=torch.int32, device=device)[:, None]


def check_whole(function, sizes, dtype, device, ranges="none", keys="distinct"):
    values = dsa_topk.inputs(*sizes, dtype, torch.device(device), ranges, keys=keys)
    indices, topk = function(**values), values.pop("topk")
    assert dsa_topk.same_scores(indices, indices.new_empty(*sizes[:2], topk), **values) is None
    assert torch.equal(indices, dsa_topk.in_order(indices))
    return values, indices


if __name__ == "__main__":
    from functools import partial

    from runner.kernels.dsa_index import triton_select

    torch.manual_seed(0)
    check_selection(triton_select.plan, hard_rows(2100)[:, [2, 3, 7]], 300)
    check_selection(triton_select.plan, hard_rows(301), 40, *odd_ranges(301))
    chunked.SCRATCH = 5 * 70
    in_triton = partial(chunked.index_topk, language="triton")
    check_whole(in_triton, (1, 7, 70, 2, 16, 9), torch.float16, "cpu", "packed")
    check_whole(in_triton, (3, 1, 140, 2, 16, 9), dsa_index.FP8, "cpu")
    print("all right")
