"""Doing a call's host work once for each layout of its inputs.

Checking arguments, choosing tiles and finding the compiled kernel take longer than a small kernel runs. So a kernel's
host code is a `plan(*tensors, *options)`, which does all that and returns a `run(*tensors)` that only allocates and
launches. A plan may look at shapes, strides, dtypes, devices and 16-byte alignment, and never at values. `run` must not
hold on to the tensors that were planned with.
"""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Run = Callable[..., Any]
MOST_PLANS = 1024  # of one kernel; a decoding loop meets a new length at every step
TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
_thread = threading.local()


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() & 15, x.requires_grad


def planned(plan: Callable[..., Run]) -> Run:
    """A function of `(tensors, *options)` that keeps its plans, and runs on the device of the first tensor.

    Reading every layout in Python is slow. So a call first tries the plan that the last call of its kind used, with
    the guards that torch.compile has for that purpose. They compare everything but alignment.
    """
    plans: dict[tuple[Any, ...], tuple[Any, Run]] = {}
    latest: dict[tuple[Any, ...], tuple[Any, Run]] = {}

    def call(tensors: Sequence[Any], *options: Any) -> Any:
        first = tensors[0]
        if torch.compiler.is_compiling() or (index := first.get_device()) < 0 or not first.is_cuda:
            return plan(*tensors, *options)(*tensors)  # no launch here is worth shortening
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return call(tensors, *options)
        if not hasattr(_thread, "has_context"):  # a new thread has no CUDA context, and the driver's calls need one
            torch.cuda.set_device(index)
            _thread.has_context = True
        present = [x for x in tensors if x is not None]
        is_aligned = not functools.reduce(operator.or_, [x.data_ptr() for x in present]) & 15
        kind = torch.is_grad_enabled(), is_aligned, first.shape, options, *map(type, options), *map(type, tensors)
        try:
            found = latest.get(kind)
        except TypeError:  # an option that cannot be hashed, which the plan will refuse in its own words
            return plan(*tensors, *options)(*tensors)
        if not (found and is_aligned and found[0].check(*present)):
            key = kind, *map(_layout, present)
            if (found := plans.get(key)) is None:
                if len(plans) >= MOST_PLANS:
                    plans.clear()
                    latest.clear()
                guards = TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                found = plans[key] = guards, plan(*tensors, *options)
            latest[kind] = found
        return found[1](*tensors)

    return call


def after(prepare: Callable[[Tensor], Tensor], run: Run) -> Run:
    """`run`, on tensors that have each been through `prepare`."""
    return lambda *tensors: run(*(x if x is None else prepare(x) for x in tensors))
