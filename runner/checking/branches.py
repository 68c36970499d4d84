"""Noticing that every value takes the same side of a ReLU, a clamp or a comparison in the reference."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from runner.checking.decisions import COMPARISONS, bare
from runner.checking.watching import Function, Watcher

ACTIVATIONS = {"relu", "leaky_relu", "prelu", "elu", "selu", "celu"}
AT_ZERO = ACTIVATIONS | {"abs", "absolute", "sign", "sgn", "softsign"}
CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu6", "threshold", "maximum", "minimum"}
SAMPLE = 2**16
MOST_CALLS = 8  # of each function
MOST_VALUES = 2**33  # in all such calls together


class SeenEnough(Exception):
    """A huge reference is watched only at its start, since its compiled parts run eagerly while it is."""


def _sample(x: Tensor) -> Tensor:
    for axis in range(x.ndim):
        x = x[(slice(None),) * axis + (slice(None, None, 1 + x.numel() // SAMPLE),)]
    return x.detach()


class Branches(Watcher):
    """For each such call, how many of its branches were taken. With `may_stop`, it can end the run by SeenEnough."""

    def __init__(self, may_stop: bool = False) -> None:
        self._values_left = MOST_VALUES if may_stop else math.inf
        self.taken: dict[tuple[str, int], int] = {}
        self.possible: dict[tuple[str, int], int] = {}
        self._counts: Counter[str] = Counter()

    @property
    def has_idle(self) -> bool:
        return any(count < self.possible[key] for key, count in self.taken.items())

    def woken_in(self, other: "Branches") -> str | None:
        """The name of a function that takes more of its branches there than here."""
        return next((key[0] for key, count in self.taken.items() if other.taken.get(key, 0) > count), None)

    def call(self, name: str, function: Function, args: list[Any], keywords: dict[str, Any]) -> Any:
        kind, x = bare(name), args[0] if args else None
        is_branch = kind in AT_ZERO or kind in CLAMPS or kind in COMPARISONS
        if not (is_branch and isinstance(x, Tensor) and x.is_floating_point() and x.itemsize > 1 and x.numel() > 16):
            return function(*args, **keywords)
        if self._values_left <= 0:
            raise SeenEnough
        self._values_left -= x.numel()
        self._counts[kind] += 1
        bounds = [value for value in (*args[1:], *keywords.values()) if type(value) in (int, float)]
        if self._counts[kind] > MOST_CALLS or any(0 < abs(bound) < 1e-3 for bound in bounds):  # an epsilon is a guard
            return function(*args, **keywords)
        before = _sample(x).clone()
        result = function(*args, **keywords)
        if kind in COMPARISONS:
            sides = [_sample(result), _sample(result) == 0]
        elif kind in AT_ZERO:
            sides = [before < 0, before > 0]
        elif result.shape == x.shape:
            sides = [_sample(result) > before, _sample(result) < before, _sample(result) == before]
        else:
            return result
        key = kind, self._counts[kind]
        self.taken[key] = int(torch.stack([side.any() for side in sides]).sum())
        self.possible[key] = (
            3 if kind in ("hardtanh", "relu6") or (kind in ("clamp", "clip") and len(bounds) == 2) else 2
        )
        return result
