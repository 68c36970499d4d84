"""`runner.ops.H3Layer` as a backend."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from runner import ops


def prepare(*inputs: Any, language: str, sparsity: float = 0.8, **weights_and_options: Any) -> Callable[..., Tensor]:
    """A set-up function, which quantises the weights."""
    layer = ops.H3Layer(**weights_and_options, language=language)
    return lambda *inputs, **_: layer(*inputs, sparsity)
