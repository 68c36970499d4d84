"""Further sets of inputs, made from the tensors that a caller gave."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from runner.checking.inputs import is_float


def varied(inputs: Sequence[Any] | Mapping[str, Any]) -> Callable[[], Any]:
    """An input maker whose first draw is `inputs` itself."""
    # Scaling gives other values, yet keeps signs, order and zeros, and so keeps most inputs valid.
    factors = itertools.chain([1.0], itertools.cycle(0.75 - step / 128 for step in range(32)))

    def make_inputs() -> Any:
        factor = next(factors)
        given = inputs.values() if isinstance(inputs, Mapping) else inputs
        values = [x.detach() * factor if is_float(x) and factor != 1 else x for x in given]
        return dict(zip(inputs, values, strict=True)) if isinstance(inputs, Mapping) else values

    return make_inputs
