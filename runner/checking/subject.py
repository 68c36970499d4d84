"""A backend bound to a workload. Every call gets values other than the last, and every result is checked."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.checking import poison
from runner.checking.accuracy import Errors
from runner.checking.diagnosis import diagnose
from runner.checking.inputs import Buffers
from runner.checking.precision import full_precision
from runner.checking.results import as_tensor, is_numeric, leaves, name_outputs, split
from runner.checking.rule import Rule
from runner.checking.workload import DRAWS, UPSTREAM, Workload
from runner.measure.spec import Backend, Outputs, Values, Wrong, synchronize
from runner.measure.targets import parameters


@dataclass(frozen=True)
class Call:
    """`run` is what gets timed. `check` takes its result once the device is idle, and raises Wrong."""

    run: Callable[[], Any]
    check: Callable[[Any], None]


class Subject:
    def __init__(self, backend: Backend, workload: Workload) -> None:
        self.backend, self.workload = backend, workload
        self.operator, self.device = workload.operator, workload.conditions.device
        self.errors: dict[str, Errors] = {}  # of the first draw, or of the call that failed
        self.has_set_up = False
        self.reuses_output = False
        self.setup_s = 0.0
        self.calls = 0
        self.flags: list[str] = []
        self.notes: list[str] = []
        self._rule = Rule(self.operator.check) if self.operator.check else None
        self._result: Any = None
        self._upstream: Outputs = {}
        self._accepted: list[Outputs] = [{} for _ in range(DRAWS)]
        self._function: Callable[..., Any]
        self._first: tuple[Any, Callable[[Any], Outputs]]  # the first call's result, until it is judged

    def set_up(self) -> None:
        """Import the function and call it once, which compiles and tunes it."""
        started = time.perf_counter()
        function = self.operator.wrap(self.backend.load())
        inputs = self._inputs(self.workload.buffers.load(0))
        args, keywords = self.operator.arguments(inputs)
        _refuse_unknown_options(function, self.operator.options)
        self._function = partial(function, **self.backend.knobs) if self.backend.knobs else function
        with (
            torch.set_grad_enabled(self.workload.conditions.backward),
            poison.poisoned_allocations(self.device),
        ):
            result = self._function(*args, **keywords)
        if callable(result):
            self._function, self.has_set_up = result, True
        self._first = result, partial(self._outputs, inputs=inputs)
        if self.has_set_up or self.workload.conditions.backward:
            self._check_inputs(self.workload.buffers, 0)
            run, collect = self._prepare(0, self.workload.buffers)
            self._first = run(), collect
        synchronize(self.device)
        self.setup_s = time.perf_counter() - started

    def check_thoroughly(self) -> None:
        """The checks that are too slow to repeat while timing."""
        result, collect = self._first
        del self._first
        if not (self.operator.reference or self._rule):
            self.flags.append("unchecked")
            self.notes.append("not checked: there is no reference, so this is a timing alone")
            return
        self._check_inputs(self.workload.buffers, 0)
        self._judge(collect(result), 0, "")
        del result, collect
        first = self._checked(0, self.workload.buffers, "in its second call, ")
        second = self._checked(1, self.workload.buffers, "with new values in the same buffers, ", stale=first)
        fresh = [name for name in first if name in second and not self._is_input(first[name])]
        self.reuses_output = any(first[n].numel() and first[n].data_ptr() == second[n].data_ptr() for n in fresh)
        poison.spoil([*first.values(), *second.values()])
        del first, second
        # The usual buffers now hold the other draw, so a function that ignores its arguments is found out.
        self.workload.buffers.load(1)
        poison.spoil(self._checked(0, self.workload.other_buffers(), "with its inputs at new addresses, ").values())

    def probe(self) -> None:
        """Look for inputs whose values could hide a fault."""

    def _checked(self, index: int, buffers: Buffers, circumstance: str, stale: Outputs | None = None) -> Outputs:
        with poison.poisoned_allocations(self.device), poison.poisoned_empties():
            run, collect = self._prepare(index, buffers)
            result = run()
        synchronize(self.device)
        self._check_inputs(buffers, index)
        outputs = collect(result)
        try:
            self._judge(outputs, index, circumstance)
        except Wrong as wrong:
            if stale and wrong.ratios is not None and all(_same(outputs[n], self._accepted[0][n]) for n in stale):
                reason = f"stale: {circumstance}it repeats its previous result (is it cached?)"
                raise Wrong(reason, wrong.details, wrong.ratios) from None
            raise
        return outputs

    def metrics(self) -> dict[str, float]:
        """The operator's and the backend's own figures about the accepted result of the first draw."""
        found: dict[str, float] = {}
        outputs, values = self._accepted[0], self.workload.first_values
        with full_precision():
            if self.operator.metrics:
                found |= self.operator.metrics(outputs, values)
            if self.backend.metrics:
                found |= self.backend.metrics(outputs, {**values, **self.operator.options, **self.backend.knobs})
        return {name: float(value) for name, value in found.items()}

    def stage(self, index: int) -> Call:
        """Load a draw, outside the timing."""
        buffers = self.workload.buffers
        run, collect = self._prepare(index, buffers)

        def check(result: Any) -> None:
            if "unchecked" in self.flags:
                return
            try:
                self._check_inputs(buffers, index)
                outputs = collect(result)
                self._judge(outputs, index, f"right at first, but in call {self.calls} ")
            except Wrong as wrong:
                wrong.culprit = self.backend
                raise
            poison.spoil(outputs.values())

        return Call(run, check)

    def stage_unseen(self, number: int) -> Call:
        """A forward call that can be timed but not checked."""
        args, keywords = self.operator.arguments(self.workload.load_unseen(number))
        return Call(self.operator.bind(self._function, *args, **keywords), lambda result: None)

    def _inputs(self, values: Values) -> Values:
        inputs = {name: value for name, value in values.items() if not name.startswith(UPSTREAM)}
        return inputs | {name: inputs[name].detach().requires_grad_() for name in self.workload.leaves}

    def _prepare(self, index: int, buffers: Buffers) -> tuple[Callable[[], Any], Callable[[Any], Outputs]]:
        self.calls += 1
        values = buffers.load(index)
        inputs = self._inputs(values)
        args, keywords = self.operator.arguments(inputs)
        forward = self.operator.bind(self._function, *args, **keywords)
        if not self.workload.conditions.backward:
            return forward, lambda result: self._outputs(result, inputs)

        upstream = {name.removeprefix(UPSTREAM): x for name, x in values.items() if name.startswith(UPSTREAM)}
        leaves = {f"d{name}": inputs[name] for name in self.workload.leaves}

        def recorded() -> Outputs:
            with torch.enable_grad():
                return self._outputs(forward(), inputs)

        def backward(outputs: Outputs) -> Outputs:
            seeds = upstream or self._own_upstream(outputs)
            if not seeds or not all(outputs[name].requires_grad for name in seeds):
                raise NotImplementedError("has no backward: its output does not require a gradient")
            roots = [outputs[name] for name in seeds]
            found = torch.autograd.grad(roots, list(leaves.values()), list(seeds.values()), allow_unused=True)
            return outputs | dict(zip(leaves, found, strict=True))

        if self.workload.conditions.with_forward and self._accepted[0]:  # by now its forms are known to be right
            return lambda: backward(recorded()), lambda outputs: outputs
        outputs = recorded()
        self._check_forms(outputs, index)
        if self.workload.conditions.with_forward:
            self._own_upstream(outputs)
            return lambda: backward(recorded()), lambda outputs: outputs
        return partial(backward, outputs), lambda outputs: outputs

    def _own_upstream(self, outputs: Outputs) -> Outputs:
        """With no reference, the upstream gradients take their shapes from the function's own first result."""
        if not self._upstream and not self.operator.reference:
            self._upstream = {name: torch.randn_like(x) for name, x in outputs.items() if x.requires_grad}
        return self._upstream

    def _outputs(self, result: Any, inputs: Values) -> Outputs:
        """A result's tensors under the reference's names. Optional outputs may be left off."""
        if self.backend.adapt_outputs:
            with torch.set_grad_enabled(self.workload.conditions.backward):
                result = self.backend.adapt_outputs(result)
        workload, inplace = self.workload, self.operator.inplace
        self._result = result if self._rule else None
        if not self.operator.reference:
            return split(leaves(name_outputs(result)), workload.real)[0]
        names = workload.returned
        if result is None or not names:  # an in-place kernel need not return what it changed
            result = [inputs[name] for name in inplace or self.backend.inplace][: len(names)]
        named = name_outputs(result)
        if isinstance(result, tuple | list) or (list(named) == ["out"] and not isinstance(result, Mapping)):
            if len(named) > len(names):
                raise Wrong(f"returns {len(named)} outputs, expected {len(names)}: {', '.join(names)}")
            named = dict(zip(names, named.values(), strict=False))
        found, literals = leaves(named), workload.literals[0]
        wanted = [name for name in workload.truths[0] if name.partition(".")[0] in names or name in names]
        if strays := [name for name, x in found.items() if name not in (*wanted, *literals) and x is not None]:
            raise Wrong(f"returns an output '{strays[0]}', expected {', '.join([*wanted, *literals])}")
        for name, literal in literals.items():
            if type(found.get(name)) is not type(literal) or found.get(name) != literal:
                raise Wrong(f"{name} is {type(found.get(name)).__name__}, expected {literal!r}")
        outputs = {name: found[name] for name in wanted if found.get(name) is not None}
        for name in wanted:
            if name not in outputs and name not in self.operator.optional_outputs:
                raise Wrong(f"does not return {name}")
        outputs |= {
            n: as_tensor(x, workload.real) for n, x in outputs.items() if n in workload.numbers and is_numeric(x)
        }
        return outputs | {f"input {name}": inputs[name] for name in inplace}

    def _is_input(self, output: Tensor) -> bool:
        addresses = (memory.data_ptr() for memory in self.workload.buffers.memory.values())
        return output.untyped_storage().data_ptr() in addresses

    def _check_inputs(self, buffers: Buffers, index: int) -> None:
        if not (self.operator.reference or self._rule):
            return
        if damage := buffers.damage(index, {*self.operator.inplace, *self.backend.inplace}):
            raise Wrong(damage)

    def _check_forms(self, outputs: Outputs, index: int) -> None:
        for name, output in outputs.items() if self.operator.reference else ():
            truth = self.workload.truths[index][name]
            # A subclass could put off its work until it is looked at.
            if type(output) not in (Tensor, torch.nn.Parameter) or output.layout != torch.strided:
                raise Wrong(
                    f"{name} is {'missing' if output is None else type(output).__name__}, expected a plain tensor"
                )
            for aspect in ("shape", "dtype", "device"):
                got, expected = getattr(output, aspect), getattr(truth, aspect)
                if got != expected:
                    got, expected = (list(x) if aspect == "shape" else x for x in (got, expected))
                    raise Wrong(f"{name} has {aspect} {got}, expected {expected}")

    def _judge(self, outputs: Outputs, index: int, circumstance: str) -> None:
        self._check_forms(outputs, index)
        accepted, truths = self._accepted[index], self.workload.truths[index]
        # Bits that have passed before need no arithmetic.
        novel = {name: x for name, x in outputs.items() if name not in accepted or not _same(x, accepted[name])}
        errors = {name: truths[name].errors(output) for name, output in novel.items() if name in truths}
        if self._rule and novel:
            self.errors = self.errors or errors
            self._rule.enforce(self._result, self.workload.expected[index], self.workload.inputs[index], circumstance)
        for name, output in novel.items():
            if (
                name in truths
                and (truths[name].is_gradient or not self._rule)
                and not truths[name].accepts(errors[name])
            ):
                self.errors |= errors
                sentence, facts, ratios = diagnose(name, output, truths[name], errors[name], self.operator.axes)
                raise Wrong(circumstance + sentence, {"wrong": facts}, ratios)
            if name not in accepted:
                accepted[name] = output.detach().clone()
        self.errors = self.errors or errors


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(poison.bits(a), poison.bits(b))


def _refuse_unknown_options(function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    named = parameters(function)
    if named and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values()):
        for name in options:
            if name not in named:
                raise NotImplementedError(f"has no option '{name}'")
