"""torch.compile as a backend."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch


def compiled(*inputs: Any, formula: str, **options: Any) -> Callable[..., Any]:
    """A set-up function. With `fullgraph`, no part of the formula can run eagerly unnoticed."""
    return torch.compile(pkgutil.resolve_name(formula), fullgraph=True, dynamic=False)
