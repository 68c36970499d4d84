"""Running an operator's reference: plainly, in fp32, or as the oracle."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.checking.inputs import UPSTREAM, is_float
from runner.checking.precision import full_precision
from runner.checking.randomness import Generators, Replay, Tape, host_state
from runner.checking.results import is_numeric, leaves, name_outputs, split
from runner.checking.watching import Watcher, watched
from runner.measure.spec import Conditions, MeasurementError, Operator, Outputs, Values, is_private, synchronize


@dataclass
class Evaluation:
    result: Any  # as the reference returned it
    outputs: Outputs  # its tensors and numbers, the inputs that it overwrites, and the gradients
    literals: Values  # the leaves that are no numbers


class Reference:
    """The first plain run also shows the form of a result, and whether the reference draws random numbers."""

    def __init__(self, operator: Operator, conditions: Conditions) -> None:
        self.operator, self.conditions = operator, conditions
        self.generators = Generators(conditions.device, conditions.seed)
        self.real = torch.float64 if operator.dtype == torch.float64 else torch.float32  # for a Python float
        self.returned: list[str] = []  # the top level of the result, in order
        self.wanted: list[str] = []  # its tensors and numbers
        self.numbers: set[str] = set()
        self.differentiated: list[str] = []  # the inputs that have a gradient
        self.is_random = self.is_repeatable = False
        self.plain_s = self.oracle_s = 0.0  # of the latest runs
        self._tape: Tape | None = None
        self._upstreams = 0

    def differentiable(self, values: Values) -> list[str]:
        floats = (name for name, x in values.items() if is_float(x) and name not in self.operator.no_gradient)
        return [name for name in floats if not is_private(name) and not name.startswith(UPSTREAM)]

    def plain(self, values: Values, watcher: Watcher | None = None) -> Evaluation:
        """At the case's dtype. For gradients, it adds to `values` the upstream gradients that they lack."""
        started, first = time.perf_counter(), not self.plain_s and not self.is_random
        self._tape = Tape(self.generators) if self.is_random else None
        host = host_state() if first else None
        evaluation, drew = self._run(self.operator.reference, values, None, self._tape, watcher)
        if first:
            self.generators.uses_host = host_state() != host
            self.is_random = drew or self.generators.uses_host
            if self.is_random:
                return self.plain(values)
        synchronize(self.conditions.device)
        self.plain_s = time.perf_counter() - started
        return evaluation

    def oracle(self, values: Values, watcher: Watcher | None = None) -> Outputs:
        """In higher precision, on the same rounded values, and with the random numbers of the latest plain run."""
        started = time.perf_counter()
        outputs = self.widened(values, self.operator.precision, watcher)
        synchronize(self.conditions.device)
        self.oracle_s = time.perf_counter() - started
        return outputs

    def widened(self, values: Values, precision: torch.dtype, watcher: Watcher | None = None) -> Outputs:
        replay = Replay(self._tape, precision) if self._tape else None
        return self._run(self.operator.oracle or self.operator.reference, values, precision, replay, watcher)[0].outputs

    def slopes(self, values: Values) -> Outputs:
        """For each floating-point input, the gradient of the sum of the oracle's outputs."""
        own = self._own(values, self.operator.precision, True)
        args, keywords = self.operator.arguments(own)
        assert self.operator.reference
        with torch.enable_grad():
            result = leaves(name_outputs((self.operator.oracle or self.operator.reference)(*args, **keywords)))
            total = torch.stack([x.sum().double() for x in result.values() if is_float(x) and x.requires_grad]).sum()
            return self._grad([total], own, [torch.ones_like(total)])

    def _own(self, values: Values, precision: torch.dtype | None, tracked: bool) -> Values:
        """Copies of the inputs, which the reference may do with as it likes."""
        names = self.differentiable(values) if tracked else []
        return {
            name: x.to((is_float(x) and precision) or x.dtype, copy=True).requires_grad_(name in names)
            if isinstance(x, Tensor)
            else x
            for name, x in values.items()
            if not is_private(name) and not name.startswith(UPSTREAM)
        }

    def _run(
        self,
        function: Callable[..., Any] | None,
        values: Values,
        precision: torch.dtype | None,
        *watchers: Watcher | None,
    ) -> tuple[Evaluation, bool]:
        """The evaluation, and whether it drew from torch's generators."""
        assert function
        backward = self.conditions.backward
        own = self._own(values, precision, backward)
        args, keywords = self.operator.arguments(own)
        self.generators.reset(values)
        state = self.generators.state()
        with full_precision():
            with torch.set_grad_enabled(backward), watched(*watchers):
                result = function(*args, **keywords)
            drew = self.generators.state() != state
            outputs, literals = self._named(result, precision)
            outputs |= {f"input {name}": own[name] for name in self.operator.inplace}
            if not outputs:
                raise MeasurementError("the reference must return a tensor or a number, alone or in a container")
            if backward:
                outputs |= self._gradients(outputs, own, values)
        return Evaluation(
            result, {name: x.detach() if x.requires_grad else x for name, x in outputs.items()}, literals
        ), drew

    def _named(self, result: Any, precision: torch.dtype | None) -> tuple[Outputs, Values]:
        named = name_outputs(result)
        if precision is None:
            self.returned = list(named)
        elif len(named) != len(self.returned):
            raise MeasurementError("the oracle and the reference return different numbers of outputs")
        found = leaves(dict(zip(self.returned, named.values(), strict=True)))
        outputs, literals = split(found, precision or self.real)
        if precision is None:
            self.wanted, self.numbers = list(outputs), {name for name, leaf in found.items() if is_numeric(leaf)}
        return outputs, literals

    def _gradients(self, outputs: Outputs, own: Values, values: Values) -> Outputs:
        roots = {n: x for n, x in outputs.items() if x.requires_grad and n not in self.operator.optional_outputs}
        if not roots:
            raise NotImplementedError("the reference has no differentiable output")
        for name, root in roots.items():
            if UPSTREAM + name not in values:
                values[UPSTREAM + name] = self._upstream(root)
        seeds = [values[UPSTREAM + name].to(root.dtype, copy=True) for name, root in roots.items()]
        found = self._grad(list(roots.values()), own, seeds)
        self.differentiated = list(found)
        return {f"d{name}": gradient for name, gradient in found.items()}

    def _upstream(self, root: Tensor) -> Tensor:
        """Random, and different for each draw of the inputs."""
        self._upstreams += 1
        generator = torch.Generator(root.device).manual_seed(self.generators.seed + self._upstreams)
        shape = root.shape[max(root.ndim - 1, 1) :] if self.conditions.recipe.upstream == "expanded" else root.shape
        return torch.randn(shape, dtype=root.dtype, device=root.device, generator=generator).expand(root.shape)

    def _grad(self, roots: list[Tensor], own: Values, seeds: list[Tensor]) -> Outputs:
        names = self.differentiable(own)
        gradients = torch.autograd.grad(roots, [own[name] for name in names], seeds, allow_unused=True)
        found = {name: gradient for name, gradient in zip(names, gradients, strict=True) if gradient is not None}
        if sparse := [name for name, gradient in found.items() if gradient.is_sparse]:
            raise NotImplementedError(f"the gradient of {sparse[0]} is a sparse tensor, which cannot be checked")
        return found
