"""What the adapters of other people's kernels share."""

import importlib
import importlib.util
import sys
from types import ModuleType


def import_past_init(name: str) -> ModuleType:
    """Import a module without running its top package's __init__, which may need far more than the kernels do."""
    package = name.partition(".")[0]
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if spec:
        sys.modules[package] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module(name)
    finally:
        if spec:
            del sys.modules[package]


def forget_tuning(*modules: ModuleType) -> None:
    """Make the Triton autotuners of these modules time their configs again, at their next call.

    A call that was made to compile ahead shared the GPU with other cases, so what it chose may not be the fastest.
    """
    from triton.runtime.autotuner import Autotuner

    for module in modules:
        for value in vars(module).values():
            if isinstance(value, Autotuner):
                value.cache.clear()
