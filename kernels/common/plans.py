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
from types import NoneType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.cuda import current_device

Run = Callable[..., Any]
Kept = Callable[[Sequence[Any], tuple[Any, ...]], Any]
MOST_PLANS = 1024  # of one kernel; a decoding loop meets a new length at every step
TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
_thread = threading.local()


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """`itemgetter`, which gives a sequence for one place too."""
    return operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1))


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() & 15, x.requires_grad


def _kept(plan: Callable[..., Run], tensor_types: Sequence[type]) -> Kept:
    """Reading every layout in Python is slow. So a call first tries the plan that the last call of its kind used, with
    the guards that torch.compile has for that purpose. They compare everything but alignment."""
    plans: dict[tuple[Any, ...], tuple[Any, Run]] = {}
    latest: dict[tuple[Any, ...], tuple[Any, Run]] = {}
    present_of = picker([place for place, kind in enumerate(tensor_types) if kind is not NoneType])

    def call(tensors: Sequence[Any], options: tuple[Any, ...]) -> Any:
        first = tensors[0]
        if (index := first.get_device()) < 0 or not first.is_cuda:
            return plan(*tensors, *options)(*tensors)  # no launch here is worth shortening
        if index != current_device():
            with torch.cuda.device(index):
                return call(tensors, options)
        if not hasattr(_thread, "has_context"):  # a new thread has no CUDA context, and the driver's calls need one
            torch.cuda.set_device(index)
            _thread.has_context = True
        present, misalignment = present_of(tensors), 0
        for x in present:
            misalignment |= x.data_ptr() & 15
        kind = is_grad_enabled(), misalignment, first.shape, options
        try:
            found = latest.get(kind)
        except TypeError:  # an option that cannot be hashed, which the plan will refuse in its own words
            return plan(*tensors, *options)(*tensors)
        if misalignment or not found or not found[0].check(*present):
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


def kept_by_types(plan: Callable[..., Run]) -> Callable[..., Kept]:
    """A function of the number of tensors and of every argument's type. It gives one of `(tensors, options)` for calls
    with those types, which keeps its plans and runs on the device of the first tensor."""
    return functools.cache(lambda count, *types: _kept(plan, types[:count]))


def planned(plan: Callable[..., Run], kept_for: Callable[..., Kept] | None = None) -> Run:
    """A function of `(tensors, *options)` that keeps its plans, in `kept_for` if another caller shares them."""
    kept_for = kept_for or kept_by_types(plan)

    def call(tensors: Sequence[Any], *options: Any) -> Any:
        if is_compiling():
            return plan(*tensors, *options)(*tensors)
        return kept_for(len(tensors), *map(type, (*tensors, *options)))(tensors, options)

    return call


def after(prepare: Callable[[Tensor], Tensor], run: Run) -> Run:
    """`run`, on tensors that have each been through `prepare`."""
    return lambda *tensors: run(*(x if x is None else prepare(x) for x in tensors))
