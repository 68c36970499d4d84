"""Check and time GPU kernels. `python -m runner --help` shows the command; `benchmark` is the Python call."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.api import benchmark

__all__ = ["benchmark"]


def __getattr__(name: str) -> Any:
    if name == "benchmark":  # imported late, because the command's parent process does without torch
        from runner.api import benchmark

        return benchmark
    raise AttributeError(f"module 'runner' has no attribute {name!r}")
