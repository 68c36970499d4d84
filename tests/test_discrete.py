"""Indices, masks and codes pass where rounding explains them, and nowhere else."""

import math

import pytest
import torch
from torch.nn.functional import max_pool1d, one_hot
from verdict_cases import expect, judged, randn

FP8 = torch.float8_e4m3fn


def from_the_end(select):
    """The same selection, with ties going to the last index."""

    def flipped(x):
        values, indices = select(x.flip(-1))
        return values, x.shape[-1] - 1 - indices

    return flipped


def in_fp32(function):
    def widened(x):
        result = function(x.float())
        parts = [
            y.to(x.dtype) if y.dtype == torch.float32 else y
            for y in (result if isinstance(result, tuple) else [result])
        ]
        return tuple(parts) if isinstance(result, tuple) else parts[0]

    return widened


def top(x, k=4, **keywords):
    return tuple(x.topk(k, **keywords))


def stable_top(x):
    return tuple(y[:, :4] for y in x.sort(descending=True, stable=True))


last_top = from_the_end(stable_top)


def route(x, select=top):
    weights, experts = select(x.softmax(-1))
    return weights / weights.sum(-1, keepdim=True), experts.int()


def route_by_logits(x):
    logits, experts = last_top(x)
    return logits.float().softmax(-1).to(x.dtype), experts.int()


def skips_best(x):
    return tuple(y[:, 1:] for y in top(x, 5))


def skips_fourth(x):
    return tuple(y[:, [0, 1, 2, 4]] for y in top(x, 5))


def repeats_a_tie(x):
    values, _ = top(x)
    return values, (x[:, None] == values[..., None]).byte().argmax(-1)


def mask(x, select=top):
    return torch.zeros_like(x, dtype=torch.bool).scatter(1, select(x.sigmoid())[1], True)


def masked(x, select=top):
    return torch.full_like(x, -math.inf).scatter(1, *reversed(select(x)))


def mixture(x, select=top):
    weights, experts = route(x, select)
    table = torch.arange(x.shape[1] * 16, device=x.device).view(-1, 16).square().sin().to(x.dtype)
    return (table[experts.long()] * weights[..., None]).sum(1)


def pooled(x):
    return max_pool1d(x.sigmoid(), 4, return_indices=True)


def in_pieces(x):
    return torch.cat([rows.sigmoid().topk(4).indices for rows in x.split(100)]).sort(-1).values.int() + 7


def codes(x, most=127, rounding=torch.round):
    step = x.abs().amax(-1, keepdim=True) / most
    return rounding(x / step).clamp(-most, most).to(torch.int8), step


def by_reciprocal(x):
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x * step.reciprocal()).round().clamp(-127, 127).to(torch.int8), step


def int4(x, rounding=torch.round):
    nibbles = (codes(x, 7, rounding)[0] + 8).byte()
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def with_zero_point(x, lost=0):
    return ((x * 9.3).round() + 128 - lost).clamp(0, 255).to(torch.uint8)


def decoded(x, rounding=torch.round, most=7):
    quantised, step = codes(x, most, rounding)
    return quantised * step


def fp8(x, change=lambda y: y):
    return change(x.float() / (x.float().abs().amax(-1, keepdim=True) / 448)).to(FP8)


def truncated(y):
    return (y.view(torch.int32) & -(2**20)).view(torch.float32)


def one_row_small(y):
    y[5] *= 0.88
    return y


def one_code_off(x):
    quantised, step = codes(x)
    quantised.view(-1)[(x / step).abs().argmin()] += 1
    return quantised, step


RIGHT = {
    "argmax, last of a tie": (lambda x: last_top(x)[1][:, 0], lambda x: x.argmax(-1)),
    "argmin of computed values": (in_fp32(lambda x: x.exp().argmin(0)), lambda x: x.exp().argmin(0)),
    "max with indices": (lambda x: tuple(y[:, 0] for y in last_top(x)), lambda x: x.max(-1)),
    "sort": (from_the_end(lambda x: x.sort(stable=True)), lambda x: x.sort()),
    "sort, then slice": (lambda x: last_top(x)[1], lambda x: x.sigmoid().argsort(descending=True)[:, :4]),
    "unsorted top-k": (lambda x: tuple(y.flip(-1) for y in last_top(x)), lambda x: top(x, sorted=False)),
    "unsorted values": (lambda x: top(x)[0].flip(-1), lambda x: top(x, sorted=False)[0]),
    "pooling with indices": (pooled, pooled),
    "router": (route, route),
    "router in fp32": (in_fp32(route), route),
    "router by logits": (route_by_logits, route),
    "top-k in pieces": (lambda x: last_top(x)[1].sort(-1).values.int() + 7, in_pieces),
    "top-k mask": (lambda x: mask(x, last_top), mask),
    "masked logits": (lambda x: masked(x, last_top), masked),
    "one-hot": (lambda x: one_hot(last_top(x)[1][:, 0], 64), lambda x: one_hot(x.argmax(-1), 64)),
    "mixture of experts": (lambda x: mixture(x, last_top), mixture),
    "threshold": (lambda x: x > math.log(0.7 / 0.3), lambda x: x.sigmoid() > 0.7),
    "int8": (codes, codes),
    "int8 by reciprocal": (by_reciprocal, codes),
    "packed int4": (in_fp32(int4), int4),
    "packed int4 by itself": (int4, int4),
    "zero point": (with_zero_point, with_zero_point),
    "decoded int4": (in_fp32(decoded), decoded),
    "fp8 by way of bf16": (lambda x: fp8(x, torch.Tensor.bfloat16), fp8),
    "fp8 as bytes": (lambda x: fp8(x, torch.Tensor.bfloat16).view(torch.uint8), lambda x: fp8(x).view(torch.uint8)),
}
WRONG = {
    "second best": (lambda x: top(x)[1][:, 1], lambda x: x.argmax(-1)),
    "argmax in fp8": (lambda x: x.to(FP8).float().argmax(-1), lambda x: x.argmax(-1)),
    "a tie named twice": (repeats_a_tie, top),
    "out of order": (lambda x: tuple(y.flip(-1) for y in top(x)), top),
    "unstable": (from_the_end(lambda x: x.sort(stable=True)), lambda x: x.sort(stable=True)),
    "values and indices in two orders": (lambda x: (top(x)[0], top(x)[1].flip(-1)), lambda x: top(x, sorted=False)),
    "router skips the best": (lambda x: route(x, skips_best), route),
    "router skips the fourth": (lambda x: route(x, skips_fourth), route),
    "mask skips the fourth": (lambda x: mask(x, skips_fourth), mask),
    "mask keeps all ties": (lambda x: x.masked_fill(x < top(x)[0][:, -1:], -math.inf), masked),
    "mixture skips the fourth": (lambda x: mixture(x, skips_fourth), mixture),
    "at least, not above": (lambda x: x >= 1, lambda x: x > 1),
    "threshold off": (lambda x: x.sigmoid() > 0.68, lambda x: x.sigmoid() > 0.7),
    "int8 truncates": (lambda x: codes(x, rounding=torch.trunc), codes),
    "one int8 code off": (one_code_off, codes),
    "int4 floors": (lambda x: int4(x, torch.floor), int4),
    "zero point off": (lambda x: with_zero_point(x, 1), with_zero_point),
    "decoded int4 truncates": (lambda x: decoded(x, torch.trunc), decoded),
    "decoded int8 truncates": (lambda x: decoded(x, torch.trunc, 127), lambda x: decoded(x, most=127)),
    "fp8 a twentieth too small": (lambda x: fp8(x, lambda y: 0.95 * y), fp8),
    "fp8 truncates": (lambda x: fp8(x, truncated), fp8),
}


@pytest.mark.parametrize("name", RIGHT)
def test_what_rounding_explains_passes(device, name):
    function, reference = RIGHT[name]
    expect("pass", judged(function, randn(256, 64, device=device), reference=reference))


@pytest.mark.parametrize("name", WRONG)
def test_what_rounding_cannot_explain_is_wrong(device, name):
    function, reference = WRONG[name]
    expect("wrong", judged(function, randn(256, 64, device=device), reference=reference))


def test_one_fp8_row_with_the_wrong_scale(device):
    record = judged(lambda x: fp8(x, one_row_small), randn(64, 1024, device=device), reference=fp8)
    assert record["status"] == "wrong" and "bias" in record["reason"], record["reason"]


def test_gradients_follow_the_functions_own_ties(device):
    x = randn(256, 64, device=device)
    expect("pass", judged(last_top, x, reference=top, mode="bwd"))
    expect("wrong", judged(lambda x: (top(x)[0], last_top(x)[1]), x, reference=top, mode="bwd"))
