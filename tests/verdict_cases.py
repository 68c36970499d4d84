"""Shorthand for tests that ask only for a verdict."""

import torch

from runner import benchmark


def judged(function, *inputs, reference, **keywords):
    return benchmark(function, *inputs, reference=reference, timer="none", flops=0, bytes=0, **keywords)


def outcome(record):
    """The status, or `weak` for a pass with that flag."""
    return "weak" if record["status"] == "pass" and "weak" in record["flags"] else record["status"]


def expect(expected, record):
    assert outcome(record) == expected, (record["reason"], record["notes"])


def randn(*shape, device, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)
