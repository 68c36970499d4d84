"""Judging Mamba-3's kernels and their gradients. As a script, it tries the Triton ones in the interpreter."""

import contextlib
from functools import partial

import torch
from attention_cases import failures
from harness import trial

from runner.kernels.mamba3_mimo import layer
from runner.kernels.mamba3_mimo.checks import SCHEDULE
from runner.references import mamba3_mimo as mamba

BF16, FP16, FP32, CPU = torch.bfloat16, torch.float16, torch.float32, torch.device("cpu")
BARE = {"gate": False, "skip": False}
UNCAST = (*SCHEDULE, "state_angle", "state_h", "cu_seqlens")


def cast(values, dtype):
    return {name: x if name in UNCAST else x.to(dtype) for name, x in values.items()}


def draw(sizes, dtype, device=CPU, **options):
    """`sizes` are (B, S, H, G, N, P, R, divisor)."""
    return cast(mamba.inputs(*sizes, device, **options), dtype)


def widened(values):
    return {name: x.double() if x.is_floating_point() else x for name, x in values.items()}


def with_gradients(function, values):
    """The results, and then the gradient of each input for upstream gradients that every dtype holds exactly."""
    values = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in values.items()}
    results = function(**values)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randint(-64, 65, x.shape, generator=generator).to(x) / 32 for x in results]
    leaves = {f"d{name}": x for name, x in values.items() if x.requires_grad}
    gradients = torch.autograd.grad(results, list(leaves.values()), seeds)
    return {f"out{i}": x.detach() for i, x in enumerate(results)} | dict(zip(leaves, gradients, strict=True))


def assert_right(function, values, context=contextlib.nullcontext):
    """One call and its backward, by the runner's limits."""
    with context():
        found = with_gradients(function, values)
    plain, oracle = with_gradients(mamba.chunked, values), with_gradients(mamba.chunked, widened(values))
    assert not {name: wrong for name in oracle if (wrong := failures(found[name], plain[name], oracle[name]))}


def judged(language, make, device, **conditions):
    """The runner's record."""
    function, operator = partial(layer.backend, language), {"positional": []}
    return trial(function, make, mamba.chunked, device, operator=operator, timer="none", **conditions)


if __name__ == "__main__":
    torch.manual_seed(0)
    ours = partial(layer.backend, "triton")
    assert_right(ours, draw((1, 24, 1, 1, 40, 36, 3, 4), FP32, state=True, packed=True))
    assert_right(ours, draw((1, 70, 2, 1, 6, 3, 1, 2), FP32, decay=1000.0, **BARE))
    print("all right")
