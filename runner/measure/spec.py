"""What is measured, as plain callables and numbers. A config or a Python caller can supply them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

Values = dict[str, Any]  # a call's inputs by name: tensors, and anything else that is passed along
Outputs = dict[str, torch.Tensor]


def is_private(name: str) -> bool:
    """Such an input is for the operator's `metrics` alone."""
    return name.startswith("_")


class Wrong(Exception):
    """The function under test broke its contract. `details` go into the record."""

    def __init__(
        self, reason: str, details: Mapping[str, Any] | None = None, ratios: torch.Tensor | None = None
    ) -> None:
        super().__init__(reason)
        self.details = dict(details or {})
        self.ratios = ratios  # each element's error over its limit, for the error map
        self.culprit: Backend | None = None  # set where it could be the baseline


class MeasurementError(Exception):
    """No number that deserves trust can be had. The message says why."""


@dataclass(frozen=True)
class Operator:
    make_inputs: Callable[[], Any]  # draws from torch's global generator
    reference: Callable[..., Any] | None  # with none, and no `check`, nothing is judged
    dtype: torch.dtype
    oracle: Callable[..., Any] | None = None  # the reference, when there is none
    metrics: Callable[[Outputs, Values], Mapping[str, float]] | None = None  # further figures about a result
    precision: torch.dtype = torch.float64
    tolerance: float = 1.0
    options: Mapping[str, Any] = field(default_factory=dict)
    positional: Sequence[str] | None = None  # all inputs, when there is no list
    constants: Sequence[str] = ()
    inplace: Sequence[str] = ()
    cast: Mapping[str, str] = field(default_factory=dict)
    optional_outputs: Sequence[str] = ()
    axes: Sequence[str] = ()
    stages: Sequence[str] = ()  # names of record_function ranges, each to be timed
    check: Callable[..., Any] | None = None  # the user's pass rule, in place of the built-in one
    no_gradient: Sequence[str] = ()  # floating-point inputs that are not differentiated, such as a module's buffers
    only_drawn: bool = False  # the inputs have preconditions, so the function gets no values but the maker's
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function  # for what a backend loads
    bind: Callable[..., Callable[[], Any]] = partial  # makes the call that is timed, from a function and its arguments

    def arguments(self, values: Values) -> tuple[list[Any], dict[str, Any]]:
        values = {name: value for name, value in values.items() if not is_private(name)}
        names = list(values) if self.positional is None else self.positional
        keywords = {name: value for name, value in values.items() if name not in names}
        return [values[name] for name in names], keywords | dict(self.options)


@dataclass(frozen=True)
class Backend:
    name: str
    load: Callable[[], Callable[..., Any]]  # called late, because an import can change torch's settings
    knobs: Mapping[str, Any] = field(default_factory=dict)
    inplace: Sequence[str] = ()
    cast: Mapping[str, str] = field(default_factory=dict)
    adapt_inputs: Callable[[Values], Values] | None = None
    adapt_outputs: Callable[[Any], Any] | None = None
    metrics: Callable[[Outputs, Values], Mapping[str, float]] | None = None  # also given the options and knobs
    adapt_gradients: Callable[[Values], Values] | None = None  # undoes adapt_inputs; by the inputs' names


@dataclass(frozen=True)
class Recipe:
    scale: float = 1.0
    random_signs: bool = False
    layout: str | None = None
    negative: bool = False  # inputs that have both signs lose their positive one
    offset: int = 0  # elements by which every input's address is moved
    upstream: str | None = None  # the layout of upstream gradients: expanded, padded or interleaved
    forwards: int = 1  # with 2, a second forward runs between a forward and its backward


@dataclass(frozen=True)
class Sampling:
    warmup_s: float = 0.25
    budget_s: float = 1.5
    precision: float = 0.003
    min_samples: int = 6
    max_samples: int = 2000


@dataclass(frozen=True)
class Conditions:
    device: torch.device
    timer: str
    backward: bool = False
    seed: int = 0
    recipe: Recipe = Recipe()
    sampling: Sampling = Sampling()
    with_forward: bool = False  # with `backward`: the timed call is the forward and then the backward

    @property
    def mode(self) -> str:
        return ("fwdbwd" if self.with_forward else "bwd") if self.backward else "fwd"


def synchronize(device: torch.device) -> None:
    """Wait for every stream."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
