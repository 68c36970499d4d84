"""Check and time several versions of a function from Python. Usage: python examples/functions.py [OUT]"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from runner import benchmark

device = "cuda" if torch.cuda.is_available() else "cpu"
rows, classes = (4096, 32000) if device == "cuda" else (64, 1000)


def entropy(log_p: Tensor, dim: int) -> Tensor:
    """The reference. It accepts any scores, since it normalises them itself."""
    return -(log_p.softmax(dim) * log_p.log_softmax(dim)).sum(dim)


def trusting(log_p: Tensor, dim: int) -> Tensor:
    """Right only for true log-probabilities."""
    return -torch.linalg.vecdot(log_p.exp(), log_p, dim=dim)


def in_bits(log_p: Tensor, dim: int) -> Tensor:
    """Wrong: it takes logarithms to the base 2."""
    return -(log_p.exp() * log_p.exp().log2()).sum(dim)


def log_probabilities() -> list[Tensor]:
    """Scaled log-probabilities are no longer valid, so the runner is told how to draw fresh ones."""
    return [F.log_softmax(3 * torch.randn(rows, classes, device=device), -1)]


results = benchmark(
    [trusting, in_bits],
    reference=entropy,
    inputs=log_probabilities,
    kwargs={"dim": -1},
    budget_s=0.2,
    out=sys.argv[1] if sys.argv[1:] else None,
)
print(results)
