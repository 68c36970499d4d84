"""A backend bound to a workload. Every call gets values other than the last, and every result is checked."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from runner.checking import poison
from runner.checking.answer import Answer
from runner.checking.blindness import Probe
from runner.checking.inputs import UPSTREAM, Buffers
from runner.checking.judge import Judge, Result
from runner.checking.precision import full_precision
from runner.checking.workload import Workload
from runner.measure.spec import Backend, Outputs, Values, Wrong, synchronize
from runner.measure.targets import parameters

Prepared = tuple[Callable[[], Any], Callable[[Any], Result]]  # a call, and what makes sense of its result


@dataclass(frozen=True)
class Call:
    """`run` is what gets timed. `check` takes its result once the device is idle, and raises Wrong."""

    run: Callable[[], Any]
    check: Callable[[Any], None]


class Subject:
    def __init__(self, backend: Backend, workload: Workload) -> None:
        self.backend, self.workload = backend, workload
        self.operator, self.device = workload.operator, workload.conditions.device
        self.judge = Judge(backend, workload)
        self.is_judged = bool(self.operator.reference or self.operator.check)
        self.sensitivity: dict[str, float] = {}
        self.has_set_up = False
        self.reuses_output = False
        self.setup_s = 0.0
        self.calls = 0
        self._upstream: Outputs = {}
        self._function: Callable[..., Any]
        self._first: tuple[Any, Callable[[Any], Result]]  # the first call's result, until it is judged

    @property
    def flags(self) -> list[str]:
        return ["weak"] * bool(self.judge.doubts) if self.is_judged else ["unchecked"]

    @property
    def inplace(self) -> set[str]:
        """The inputs that a call may overwrite."""
        return {*self.operator.inplace, *self.backend.inplace}

    def set_up(self) -> None:
        """Import the function and call it once, which compiles and tunes it."""
        started, workload = time.perf_counter(), self.workload
        function = self.operator.wrap(self.backend.load())
        inputs = self._inputs(workload.buffers.load(0))
        args, keywords = self.operator.arguments(inputs)
        _refuse_unknown_options(function, keywords)
        self._function = partial(function, **self.backend.knobs) if self.backend.knobs else function
        workload.reference.generators.reset(inputs)
        with torch.set_grad_enabled(workload.conditions.backward), poison.poisoned_allocations(self.device):
            result = self._function(*args, **keywords)
        if callable(result):
            self._function, self.has_set_up = result, True
        self._first = result, partial(self.judge.read, inputs=inputs, index=0)
        if self.has_set_up or workload.conditions.backward:
            self._check_inputs(workload.buffers, 0)
            if workload.conditions.backward:  # a result of the wrong form could not be differentiated
                self.judge.check_forms(self._forward(0, workload.buffers)[1]().outputs, 0)
            run, collect = self._prepare(0, workload.buffers)
            self._first = run(), collect
        synchronize(self.device)
        self.setup_s = time.perf_counter() - started

    def check_first_call(self) -> None:
        result, collect = self._first
        del self._first
        if self.is_judged:
            self._check_inputs(self.workload.buffers, 0)
            self._judge(collect(result), 0, "")

    def check_second_call(self) -> Outputs:
        """On the same values, with all free memory poisoned."""
        return self._checked(0, self.workload.buffers, "in its second call, ")

    def check_thoroughly(self) -> None:
        """The checks that are too slow to repeat while timing."""
        self.check_first_call()
        if not self.is_judged:
            return
        first = self.check_second_call()
        second = self._checked(1, self.workload.buffers, "with new values in the same buffers, ")
        fresh = [name for name in first if name in second and not self._is_input(first[name])]
        self.reuses_output = any(first[n].numel() and first[n].data_ptr() == second[n].data_ptr() for n in fresh)
        poison.spoil([*first.values(), *second.values()])
        del first, second
        # The usual buffers now hold the other draw, so a function that ignores its arguments is found out.
        self.workload.buffers.load(1)
        poison.spoil(self._checked(0, self.workload.other_buffers(), "with its inputs at new addresses, ").values())

    def probe(self) -> None:
        """Look for inputs whose values could hide a fault, and try values that would reveal it."""
        if self.operator.reference and not self.operator.check:
            probe = Probe(self.workload, list(self.judge.accepted[0]), self._attempt)
            self.sensitivity = probe.sensitivity
            probe.run(self.has_set_up)
            self.judge.doubts += probe.notes

    def _attempt(self, answer: Answer, circumstance: str) -> None:
        before = dict(self.judge.judged), list(self.judge.doubts)
        with self.workload.extra(answer) as index:
            try:
                poison.spoil(self._checked(index, self.workload.buffers, circumstance).values())
            finally:
                self.judge.accepted.pop(index, None)
                self.judge.judged, self.judge.doubts = before

    def _checked(self, index: int, buffers: Buffers, circumstance: str) -> Outputs:
        result = self._poisoned_call(index, buffers, poison.POISON)
        try:
            self._judge(result, index, circumstance)
        except Wrong as wrong:
            if index and self.judge.repeats_itself(result.outputs, wrong):
                reason = f"stale: {circumstance}it repeats its previous result (is it cached, or an input ignored?)"
                raise Wrong(reason, wrong.details, wrong.ratios) from None
            raise
        return result.outputs

    def _poisoned_call(self, index: int, buffers: Buffers, byte: int) -> Result:
        with poison.poisoned_allocations(self.device, byte), poison.poisoned_empties(byte):
            run, collect = self._prepare(index, buffers)
            result = run()
        synchronize(self.device)
        self._check_inputs(buffers, index)
        return collect(result)

    def _judge(self, result: Result, index: int, circumstance: str) -> None:
        def is_unwritten(name: str, places: Tensor) -> bool:
            """Those elements have the poison's bits. They were not computed if they follow a change of poison."""
            with contextlib.suppress(Exception):
                poison.spoil(result.outputs.values(), poison.OTHER_POISON)
                again = poison.bits(
                    self._poisoned_call(index, self.workload.buffers, poison.OTHER_POISON).outputs[name]
                )
                return bool((again[places] == poison.pattern(poison.OTHER_POISON, again.itemsize)).any())
            return False

        self.judge.judge(result, index, circumstance, is_unwritten)

    def metrics(self) -> dict[str, float]:
        """The operator's and the backend's own figures about the accepted result of the first draw."""
        found: dict[str, float] = {}
        outputs, values = self.judge.accepted[0], self.workload.first_values
        with full_precision():
            if self.operator.metrics and outputs:
                found |= self.operator.metrics(outputs, values)
            if self.backend.metrics and outputs:
                found |= self.backend.metrics(outputs, {**values, **self.operator.options, **self.backend.knobs})
        return {name: float(value) for name, value in found.items()}

    def stage(self, index: int) -> Call:
        """Load a draw, outside the timing."""
        buffers = self.workload.buffers
        run, collect = self._prepare(index, buffers)

        def check(returned: Any) -> None:
            try:
                self._check_inputs(buffers, index)
                result = collect(returned)
                self._judge(result, index, f"right at first, but in call {self.calls} ")
            except Wrong as wrong:
                wrong.culprit = self.backend
                raise
            poison.spoil(result.outputs.values())

        return Call(run, check if self.is_judged else lambda returned: None)

    def stage_unseen(self, number: int) -> Call:
        """A forward call that can be timed but not checked."""
        args, keywords = self.operator.arguments(self.workload.load_unseen(number))
        return Call(self.operator.bind(self._function, *args, **keywords), lambda result: None)

    def _inputs(self, values: Values) -> Values:
        inputs = {name: value for name, value in values.items() if not name.startswith(UPSTREAM)}
        return inputs | {
            name: inputs[name].detach().requires_grad_() for name in self.workload.reference.differentiated
        }

    def _bound(self, index: int, buffers: Buffers) -> tuple[Values, Callable[[], Any]]:
        """Load a draw, and put the random generators back. Gives the values and the call."""
        values = buffers.load(index)
        inputs = self._inputs(values)
        args, keywords = self.operator.arguments(inputs)
        self.workload.reference.generators.reset(inputs)
        return values | inputs, self.operator.bind(self._function, *args, **keywords)

    def _forward(self, index: int, buffers: Buffers) -> tuple[Values, Callable[[], Result]]:
        """The values, and a call that autograd records."""
        values, forward = self._bound(index, buffers)

        def recorded() -> Result:
            with torch.enable_grad():
                return self.judge.read(forward(), values, index)

        return values, recorded

    @cached_property
    def _spare_buffers(self) -> Buffers:
        return self.workload.other_buffers()

    def _prepare(self, index: int, buffers: Buffers) -> Prepared:
        self.calls += 1
        conditions = self.workload.conditions
        if not conditions.backward:
            values, call = self._bound(index, buffers)
            return call, partial(self.judge.read, inputs=values, index=index)
        later = [self._forward(int(not index), self._spare_buffers)[1]] if conditions.recipe.forwards > 1 else []
        values, forward = self._forward(index, buffers)
        upstream = {name.removeprefix(UPSTREAM): x for name, x in values.items() if name.startswith(UPSTREAM)}
        leaves = {f"d{name}": values[name] for name in self.workload.reference.differentiated}

        def forwards() -> list[Result]:
            return [forward(), *(other() for other in later)]

        def backward(results: list[Result]) -> Result:
            result = results[0]
            seeds = upstream or self._own_upstream(result.outputs)
            if not seeds or not all(result.outputs[name].requires_grad for name in seeds):
                raise NotImplementedError("has no backward: its output does not require a gradient")
            roots = [result.outputs[name] for name in seeds]
            found = torch.autograd.grad(roots, list(leaves.values()), list(seeds.values()), allow_unused=True)
            return Result(result.returned, result.outputs | dict(zip(leaves, found, strict=True)))

        if conditions.with_forward:
            return lambda: backward(forwards()), self._adapt_gradients
        return partial(backward, forwards()), self._adapt_gradients

    def _adapt_gradients(self, result: Result) -> Result:
        if not self.backend.adapt_gradients:
            return result
        found = {name: result.outputs[f"d{name}"] for name in self.workload.reference.differentiated}
        adapted = {f"d{name}": x for name, x in self.backend.adapt_gradients(found).items()}
        return Result(result.returned, result.outputs | adapted)

    def _own_upstream(self, outputs: Outputs) -> Outputs:
        """With no reference, the upstream gradients take their shapes from the function's own first result.

        They are contiguous, as a checked case's are. PyTorch keeps cuDNN's backward for the strides that it saw first.
        """
        draw = partial(torch.randn_like, memory_format=torch.contiguous_format)
        self._upstream = self._upstream or {name: draw(x) for name, x in outputs.items() if x.requires_grad}
        return self._upstream

    def _is_input(self, output: Tensor) -> bool:
        addresses = (memory.data_ptr() for memory in self.workload.buffers.memory.values())
        return output.untyped_storage().data_ptr() in addresses

    def _check_inputs(self, buffers: Buffers, index: int) -> None:
        if self.is_judged and (damage := buffers.damage(index, self.inplace)):
            raise Wrong(damage)


def _refuse_unknown_options(function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    named = parameters(function)
    if named and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values()):
        for name in options:
            if name not in named:
                raise NotImplementedError(f"has no option '{name}'")
