"""Check and time GPU kernels. `python -m runner --help` shows the commands, and docs/api.md the Python calls."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner import ops
    from runner.api import benchmark
    from runner.capturing import capture

__all__ = ["benchmark", "capture", "ops"]

_HOMES = {"benchmark": "runner.api", "capture": "runner.capturing"}


def __getattr__(name: str) -> Any:
    """Each is imported on first use, because the command's parent process does without torch."""
    if name == "ops":
        return importlib.import_module("runner.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'runner' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
