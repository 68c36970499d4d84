"""Awkward problems for our kernels over video tiles, and the runner's pass rule for one call."""

import torch

from runner.checking.accuracy import Truth
from runner.checking.results import name_outputs

BF16, FP16, CPU = torch.bfloat16, torch.float16, torch.device("cpu")
# (batch, prefix, frames, height, width, tile, heads, head_dim)
RAGGED, WIDE, NARROW = (1, [70], 5, 3, 6, 64, 1, 128), (1, [9], 4, 9, 8, 256, 1, 64), (2, [0, 3], 4, 4, 5, 64, 2, 48)
ODD, EVEN, TILE256 = (
    (1, [77, 46], 9, 6, 10, 64, 4, 128),
    (1, [64, 40], 8, 8, 8, 64, 4, 128),
    (1, [100, 70], 8, 8, 16, 256, 4, 128),
)


def widened(values, dtype=torch.float64):
    return {name: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in values.items()}


def failures(result, plain, oracle, is_gradient=False):
    """The errors of each output that the pass rule refuses."""
    found = {}
    for (name, x), true, ours in zip(
        *(name_outputs(plain).items(), name_outputs(oracle).values(), name_outputs(result).values()), strict=True
    ):
        truth = Truth(true, x.dtype, is_gradient)
        truth.calibrate(x, 1)
        if not (errors := truth.errors(ours)).accepted:
            found[name] = errors, truth.limits
    return found
