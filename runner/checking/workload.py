"""Two draws of a case's inputs, with the oracle's answers and the limits for each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.checking.accuracy import Truth
from runner.checking.inputs import Buffers, Slot, draw, is_float, write
from runner.checking.precision import full_precision
from runner.checking.results import is_numeric, leaves, name_outputs, split
from runner.measure.spec import Backend, Conditions, MeasurementError, Operator, Outputs, Values, is_private

DRAWS = 2
FEW_ELEMENTS = 256  # in a smaller output, the plain reference's error is a matter of luck
EXTRA_DRAWS = 8
UPSTREAM = "upstream gradient of "


class Workload:
    """What a backend is called with and judged by. Backends with one dtype contract and layout share it."""

    def __init__(
        self, operator: Operator, conditions: Conditions, backend: Backend, like: "Workload | None" = None
    ) -> None:
        """`like` lends its oracle's answers, if it has the same dtype contract."""
        self.operator, self.conditions = operator, conditions
        self._adapt = backend.adapt_inputs
        self.cast = {**operator.cast, **backend.cast}
        self.truths: list[dict[str, Truth]] = []
        self.returned: list[str] = []  # the reference's outputs, in order
        self.leaves: list[str] = []  # the inputs that have a gradient
        self.first_values: Values = {}  # kept only for `metrics`
        self.expected: list[Any] = []  # the reference's results as it gave them, kept only for the user's rule
        self.inputs: list[Values] = []  # likewise
        self.literals: list[Values] = []  # for each draw, the leaves that are no numbers
        self.numbers: set[str] = set()  # the leaves that are numbers, and not tensors
        self.real = torch.float64 if operator.dtype == torch.float64 else torch.float32
        self._constants: Values = {}
        slots: dict[str, Slot] = {}
        others: list[Values] = []
        for index in range(DRAWS):
            values = self._draw(index)
            upstream: Values = {}
            self._result, self._literals = None, {}
            if operator.reference is None:
                truths, self.leaves = {}, self._differentiable(values) * conditions.backward
            elif like and like.cast == self.cast and not conditions.backward and not operator.check:
                truths, self.returned, self.numbers = like.truths[index], like.returned, like.numbers
                self._literals = like.literals[index]
            else:
                truths, upstream = self._solve(values)
            self.literals.append(self._literals)
            if operator.check:
                self.expected.append(self._result)
                self.inputs.append(values)
            self.truths.append(truths)
            if (operator.metrics or backend.metrics) and index == 0:
                self.first_values = values
            values = self._adapted(values) | upstream
            for name, value in values.items():
                if isinstance(value, Tensor):
                    slots.setdefault(name, Slot(value, conditions.recipe.layout)).add(value)
            others.append({name: None if name in slots else value for name, value in values.items()})
        self.buffers = Buffers(slots, others)

    def other_buffers(self) -> Buffers:
        return Buffers(self.buffers.slots, self.buffers.others)

    def load_unseen(self, number: int) -> Values:
        """Put values that no call has had into the usual buffers. The oracle has no answer for them."""
        values = self._adapted(self._draw(DRAWS + EXTRA_DRAWS + number))
        for name, tensor in self.buffers.tensors.items():
            if name in values:
                write(tensor, values[name])
        return {name: self.buffers.tensors.get(name, value) for name, value in values.items()}

    def _differentiable(self, values: Values) -> list[str]:
        frozen = self.operator.no_gradient
        return [name for name, x in values.items() if is_float(x) and name not in frozen and not is_private(name)]

    def _adapted(self, values: Values) -> Values:
        values = {name: value for name, value in values.items() if not is_private(name)}
        return self._adapt(values) if self._adapt else values

    def _draw(self, index: int) -> Values:
        values = draw(self.operator, self.conditions, index, self.cast) | self._constants
        for name in (*self.operator.constants, *self.operator.inplace, *(self.operator.positional or ())):
            if name not in values:
                raise MeasurementError(f"the kernel's config names an input '{name}'; there are {', '.join(values)}")
        self._constants = {name: values[name] for name in self.operator.constants}
        return values

    def _solve(self, values: Values) -> tuple[dict[str, Truth], Values]:
        plain, oracle, upstream = self._both(values)
        result, literals, truths = self._result, self._literals, {}
        for name in list(plain):
            if oracle[name].shape != plain[name].shape:
                raise MeasurementError(f"the oracle and the reference disagree on the shape of {name}")
            is_gradient = self.conditions.backward and name in (f"d{leaf}" for leaf in self.leaves)
            truths[name] = truth = Truth(oracle.pop(name), plain[name].dtype, is_gradient)
            if truth.nans and not any(is_float(x) and x.isnan().any() for x in values.values()):
                raise MeasurementError(f"the oracle's {name} holds NaN, so these inputs cannot judge a kernel")
            truth.calibrate(truth.errors(plain[name]), self.operator.tolerance)
        self._learn_noise({name: t for name, t in truths.items() if not t.exact and 0 < t.shape.numel() < FEW_ELEMENTS})
        self._result, self._literals = result, literals
        return truths, upstream

    def _learn_noise(self, small: dict[str, Truth]) -> None:
        """A sum can cancel to nearly nothing. Further draws show how large its rounding error usually is."""
        for index in range(DRAWS, DRAWS + EXTRA_DRAWS if small else 0):
            plain, oracle, _ = self._both(self._draw(index))
            for name, truth in small.items():
                other = Truth(oracle[name], truth.dtype)
                usual = max(other.errors(plain[name]).max_abs, torch.finfo(truth.dtype).eps / 2 * other.rms)
                truth.noise = max(truth.noise, min(4 * usual, other.rms / 8))

    def _both(self, values: Values) -> tuple[Outputs, Outputs, Values]:
        """The plain reference at the case's dtype, and the oracle on the same, already rounded, values."""
        operator = self.operator
        assert operator.reference
        upstream: Values = {}
        with full_precision():
            plain = self._evaluate(operator.reference, values, None, upstream)
            oracle = self._evaluate(operator.oracle or operator.reference, values, operator.precision, upstream)
        if len(plain) != len(oracle):
            raise MeasurementError("the oracle and the reference return different numbers of outputs")
        return plain, dict(zip(plain, oracle.values(), strict=True)), upstream

    def _evaluate(
        self, function: Callable[..., Any], values: Values, precision: torch.dtype | None, upstream: Values
    ) -> Outputs:
        backward = self.conditions.backward
        own = {
            name: x.to(precision or x.dtype, copy=True).requires_grad_(
                backward and name not in self.operator.no_gradient
            )
            if is_float(x)
            else x.clone()
            if isinstance(x, Tensor)
            else x
            for name, x in values.items()
            if not is_private(name)
        }
        args, keywords = self.operator.arguments(own)
        with torch.set_grad_enabled(backward):
            result = function(*args, **keywords)
        named = name_outputs(result)
        if precision is None:
            self.returned = list(named)
        elif len(named) == len(self.returned):
            named = dict(zip(self.returned, named.values(), strict=True))
        outputs, literals = split(leaves(named), precision or self.real)
        if precision is None:
            self._result, self._literals = result if self.operator.check else None, literals
            self.numbers = {name for name, leaf in leaves(named).items() if is_numeric(leaf)}
        outputs |= {f"input {name}": own[name] for name in self.operator.inplace}
        if not outputs:
            raise MeasurementError("the reference must return a tensor or a number, alone or in a tuple, list or dict")
        if backward:
            outputs |= self._gradients(outputs, own, upstream)
        return {name: output.detach() for name, output in outputs.items()}

    def _gradients(self, outputs: Outputs, own: Values, upstream: Values) -> Outputs:
        """The first call draws the upstream gradients; the oracle then gets the same ones."""
        roots = {n: x for n, x in outputs.items() if x.requires_grad and n not in self.operator.optional_outputs}
        if not roots:
            raise NotImplementedError("the reference has no differentiable output")
        for name, root in roots.items():
            upstream.setdefault(UPSTREAM + name, torch.randn(root.shape, dtype=root.dtype, device=root.device))
        leaves = {name: own[name] for name in self._differentiable(own)}
        seeds = [upstream[UPSTREAM + name].to(root.dtype, copy=True) for name, root in roots.items()]
        gradients = torch.autograd.grad(list(roots.values()), list(leaves.values()), seeds, allow_unused=True)
        found = {name: gradient for name, gradient in zip(leaves, gradients, strict=True) if gradient is not None}
        self.leaves = list(found)
        return {f"d{name}": gradient for name, gradient in found.items()}
