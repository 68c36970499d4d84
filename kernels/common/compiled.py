"""torch.compile as a backend."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch

# Inductor times a few launch configs of each kernel at its first call. Those choices are not kept on disk, since a call
# that compiles ahead makes them on a busy GPU. A few kernels compile sooner than a pool of workers starts.
OPTIONS: dict[str, Any] = {"autotune_local_cache": False, "compile_threads": 1}


def compile_afresh(
    function: Callable[..., Any], max_autotune: bool = False, native_matmul: bool = False
) -> Callable[..., Any]:
    """`function` compiled for fixed sizes, with no launch config left over from an earlier call in this process.

    With `fullgraph`, no part of it can run eagerly unnoticed. `native_matmul` lets Inductor fuse matrix products
    with what surrounds them.
    """
    from torch._dynamo import reset_code
    from torch._inductor.utils import clear_caches

    if hasattr(function, "__code__"):
        reset_code(function.__code__)
    clear_caches()
    if max_autotune:
        return torch.compile(function, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs")
    options = OPTIONS | ({"triton.native_matmul": True} if native_matmul else {})
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def compiled(*inputs: Any, formula: str, max_autotune: bool = False, **options: Any) -> Callable[..., Any]:
    """A set-up function, for the function whose import path is `formula`."""
    return compile_afresh(pkgutil.resolve_name(formula), max_autotune)
