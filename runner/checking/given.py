"""Further sets of inputs, made from the tensors that a caller gave."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from runner.checking.inputs import is_float


def varied(inputs: Sequence[Any]) -> Callable[[], list[Any]]:
    """An input maker whose first draw is `inputs` itself."""
    # Scaling gives other values, yet keeps signs, order and zeros, and so keeps most inputs valid.
    factors = itertools.chain([1.0], itertools.cycle(0.75 - step / 128 for step in range(32)))

    def make_inputs() -> list[Any]:
        factor = next(factors)
        return [x.detach() * factor if is_float(x) and factor != 1 else x for x in inputs]

    return make_inputs
