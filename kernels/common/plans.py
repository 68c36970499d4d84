"""Doing a call's host work once for each layout of its inputs.

Checking arguments, choosing tiles and finding the compiled kernel take longer than a small kernel runs. So a kernel's
host code is a `plan(*tensors, *options)`, which does all that and returns a `run(*tensors)` that only allocates and
launches. A plan may look at shapes, strides, dtypes, devices and 16-byte alignment, and never at values. `run` must not
hold on to the tensors that were planned with.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Run = Callable[..., Any]
MOST_PLANS = 1024  # of one kernel; a decoding loop meets a new length at every step
_thread = threading.local()


def planned(plan: Callable[..., Run]) -> Run:
    """A function of `(tensors, *options)` that keeps its plans, and runs on the device of the first tensor."""
    runs: dict[tuple[Any, ...], Run] = {}

    def call(tensors: Sequence[Any], *options: Any) -> Any:
        if torch.compiler.is_compiling() or (index := tensors[0].get_device()) < 0 or not tensors[0].is_cuda:
            return plan(*tensors, *options)(*tensors)  # no launch here is worth shortening
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return call(tensors, *options)
        if not hasattr(_thread, "has_context"):  # a new thread has no CUDA context, and TMA descriptors need one
            torch.cuda.set_device(index)
            _thread.has_context = True
        layouts = [
            x if x is None else (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() & 15, x.requires_grad)
            for x in tensors
        ]
        key = torch.is_grad_enabled(), options, *map(type, options), *layouts
        try:
            run = runs.get(key)
        except TypeError:  # an option that cannot be hashed, which the plan will refuse in its own words
            return plan(*tensors, *options)(*tensors)
        if run is None:
            if len(runs) >= MOST_PLANS:
                runs.clear()
            run = runs[key] = plan(*tensors, *options)
        return run(*tensors)

    return call


def after(prepare: Callable[[Tensor], Tensor], run: Run) -> Run:
    """`run`, on tensors that have each been through `prepare`."""
    return lambda *tensors: run(*(x if x is None else prepare(x) for x in tensors))
