"""Finding inputs whose values could hide a fault, and trying values that would reveal it."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from runner.checking import changes
from runner.checking.answer import Answer
from runner.checking.branches import ACTIVATIONS, Branches
from runner.checking.changes import Change, changed
from runner.checking.inputs import UPSTREAM, distinct, is_float
from runner.checking.poison import same_bits
from runner.checking.workload import FEW_ELEMENTS, Workload
from runner.errors import one_line
from runner.measure.spec import Values, Wrong, synchronize

SHARE = 0.08  # of the time that the case has taken so far, for looking where nothing yet suggests a blind spot
LEAST_S = 0.08
Revealing = Iterator[tuple[str, Values, bool]]  # what was done, the values, and whether they are surely valid


class Probe:
    """`attempt` calls the function on an answer's values, and raises Wrong with the given words before the reason."""

    def __init__(self, workload: Workload, outputs: list[str], attempt: Callable[[Answer, str], None]) -> None:
        self.workload, self.outputs, self.attempt = workload, outputs, attempt
        self.reference, self.operator = workload.reference, workload.operator
        self.first, self.second = workload.answers
        self.values = self.first.values
        self.notes: list[str] = []
        self.sensitivity: dict[str, float] = {}  # how many limits the true output moves by when that input changes
        left_alone = (*self.operator.constants, *self.operator.no_gradient)
        self.inputs = [
            name
            for name, x in self.values.items()
            if isinstance(x, Tensor) and x.numel() and not x.is_complex()
            if name not in left_alone and not name.startswith(UPSTREAM)
        ]
        self.floats = [name for name in self.inputs if is_float(self.values[name])]
        self.ranges = {name: changes.value_range(self.values[name]) for name in self.inputs}
        self.fixed = [name for name in self.inputs if same_bits(self.values[name], self.second.values[name])]
        self._tried: list[Answer] = []  # the revealing values that the function has had
        now = time.perf_counter()
        self._deadline = now + LEAST_S + SHARE * (now - workload.started)

    def run(self, has_set_up: bool) -> None:
        """Raises Wrong, or leaves a note for each blind spot that remains."""
        torch.manual_seed(self.reference.generators.seed + 1)
        self._one_sided()
        uniform = [n for n, (low, high) in self.ranges.items() if low == high and distinct(self.values[n]).numel() > 1]
        for name in uniform:
            self._uniform(name)
        if not self._unmoved_outputs():
            for name in sorted(set(self.inputs) - set(uniform), key=lambda name: (name in self.floats, name)):
                self._unseen_input(name)
            if not has_set_up:  # a set-up function may plan from the integers
                self._fixed_integers([name for name in self.fixed if name not in (*uniform, *self.floats)])
        self._unreached_bounds()

    def _affords(self, seconds: float) -> bool:
        return time.perf_counter() + seconds < self._deadline

    def _one_sided(self) -> None:
        """Inputs of one sign, such as positive ones before a ReLU."""
        names = [name for name in self.floats if self._has_one_sign(name)]
        if not names or not self.workload.branches.has_idle:
            return
        for some in [names, *([name] for name in names[:4] if len(names) > 1)]:
            values = changed(self.values, some, changes.with_random_signs)
            if woken := self._woken_by(values):
                problem = f"{_listed(some)} has values of one sign only, so the reference's {woken} is half untested"
                self._reveal(problem, f"random signs in {_listed(some)}", values, is_valid=woken in ACTIVATIONS)
            if woken is not None:
                return

    def _has_one_sign(self, name: str) -> bool:
        low, high = self.ranges[name]
        return (low >= 0 or high <= 0) and low != high

    def _unreached_bounds(self) -> None:
        """Values too small to reach a clamp."""
        if self.operator.only_drawn or self.notes or not self.workload.branches.has_idle:
            return
        if self._affords(self.reference.plain_s):
            values = changed(self.values, self.floats, lambda x: x * 16)
            if woken := self._woken_by(values):
                problem = f"{_listed(self.floats)} is too small to reach both sides of the reference's {woken}"
                self._reveal(problem, "values 16 times as large", values, may_skip=True)

    def _woken_by(self, values: Values) -> str | None:
        """The function that these values take further branches of, or ''. None if the reference refuses them."""
        branches = Branches()
        with contextlib.suppress(Exception):
            outputs = self.reference.plain(values, branches).outputs
            if not any(is_float(x) and x.isnan().any() for x in outputs.values()):
                return self.workload.branches.woken_in(branches) or ""
        return None

    def _uniform(self, name: str) -> None:
        """A bias of zeros, a weight of ones, a mask that hides nothing."""
        values = changed(self.values, [name], changes.uneven)
        if same_bits(values[name], self.values[name]) or not self._movement(self.first, values) > 1:
            return
        problem = f"all the elements of {name} are equal, so reading the wrong ones would not show"
        try:
            self._reveal(problem, f"unequal values in {name}", values, is_valid=name in self.floats)
        except Wrong as wrong:
            # Zeros do not say which sign is allowed: a logarithm of a decay, for one, is never positive.
            negative = changed(values, [name], torch.neg)
            may_be_negative = self.ranges[name] == (0, 0) and self._movement(self.first, negative) > 1
            if not may_be_negative or not (answer := self._solved(negative)):
                raise
            self._try(problem, answer, f"unequal negative values in {name}", is_valid=True)
            self.notes.append(f"{name} is all zeros, and negative values in it pass; but {wrong}")

    def _unmoved_outputs(self) -> bool:
        """Both draws have the same answer, so a remembered one would pass. True if that holds for every output."""
        later = {name: truth.output() for name, truth in self.second.truths.items()}
        still = [name for name in self.outputs if later[name].numel() and self.first.movement(later, [name]) <= 1]
        if not still or not self.inputs:
            return False
        is_all, tried = len(still) == len(self.outputs), {}
        if is_all or self._affords(2 * self.reference.plain_s + self.reference.oracle_s):
            tried = {
                "its rows in another order": lambda x: changes.rolled(x, int(torch.randint(1, 2**20, ()))),
                "other values": lambda x: (
                    x * (0.5 + float(torch.rand(())) / 4) if is_float(x) else changes.resampled(x)
                ),
            }
        problem = f"no draw of {_listed(self.inputs)} moves {_listed(still)} beyond its limits"
        for words, change in tried.items():
            torch.manual_seed(self.reference.generators.seed + 2)
            values = changed(self.values, self.inputs, change)
            if self._movement(self.first, values, still) > 1:
                self._reveal(problem, words, values, may_skip=not is_all)
                if not self.notes and not self.operator.only_drawn:
                    self.workload.vary = partial(changed, names=self.inputs, change=change)
                return is_all and len(self.inputs) == 1
        if is_all and not self.floats:
            self.notes.append(f"{problem}, so a remembered answer would pass")
        return is_all and not self.floats

    def _fixed_integers(self, names: list[str]) -> None:
        """Indices and masks that are the same in every draw."""
        cost = self.reference.plain_s + 2 * self.reference.oracle_s
        if names and not self.operator.only_drawn and not self.notes and self._affords(cost):
            values = changed(self.values, names, changes.rolled)
            if names := [name for name in names if not same_bits(values[name], self.values[name])]:
                problem = f"{_listed(names)} is the same in every draw"
                self._reveal(problem, "its rows in another order", values, may_skip=True)

    def _unseen_input(self, name: str) -> None:
        """An input that moves the true output by less than the limits."""
        is_small = all(self.first.truths[output].shape.numel() < FEW_ELEMENTS for output in self.outputs)
        if not is_small and not self._affords(self.reference.plain_s):
            return
        self.sensitivity[name] = moved = self._sensitivity(self.first, name)
        if moved > 1 or math.isnan(moved):
            return
        if any(self._sensitivity(answer, name) > 1 for answer in self._tried):
            return
        for words, values, is_valid in () if self.operator.only_drawn else self._louder(name, is_small):
            answer = self._solved(values)
            if answer and self._sensitivity(answer, name) > 1:
                self._try(f"the limits cannot see {name}", answer, words, is_valid)
                return
        if self._matters(name):
            self.notes.append(
                f"changing {name} moves the true output by only {moved:.0%} of its limits, "
                f"so a function that misreads {name} would pass"
            )

    def _louder(self, name: str, is_loss: bool) -> Revealing:
        slopes = {}
        with contextlib.suppress(Exception):
            slopes = self.reference.slopes(self.values) if is_loss else {}
        if slopes := {key: slope for key, slope in slopes.items() if key in self.floats}:
            moved = {key: changes.downhill(distinct(self.values[key]), slope) for key, slope in slopes.items()}
            values = self.values | {key: x.expand(self.values[key].shape) for key, x in moved.items()}
            yield f"{_listed(list(moved))} moved down the gradient of the output", values, True
        others = [name] if name in self.floats else self.floats
        for factor in (32, 1024) if others else ():
            larger: Change = partial(torch.mul, other=factor)
            yield f"{_listed(others)} {factor} times as large", changed(self.values, others, larger), False

    def _variants(self, answer: Answer, name: str) -> Iterator[Values]:
        """The answer's values, with that one input changed."""
        if name not in self.fixed and answer is self.first:
            yield answer.values | {name: self.second.values[name]}
        for change in (changes.rolled, *[lambda x: x * 0.75] * (name in self.floats)):
            values = changed(answer.values, [name], change)
            if not same_bits(values[name], answer.values[name]):
                yield values

    def _sensitivity(self, answer: Answer, name: str) -> float:
        """NaN if the input has no other values that the reference takes."""
        most = math.nan
        for values in self._variants(answer, name):
            moved = self._movement(answer, values)
            most = moved if math.isnan(most) or moved > most else most
            if most > 1:
                break
        return most

    def _movement(self, answer: Answer, values: Values, outputs: list[str] | None = None) -> float:
        try:
            moved = self.reference.plain(values).outputs
        except Exception:
            return math.nan
        # The plain reference's own ties must not count as movement.
        names = [name for name in outputs or self.outputs if not answer.truths[name].plain.mismatches]
        most = answer.movement(moved, names)
        for name in set(outputs or self.outputs) - set(names) if most <= 1 else ():
            truth = answer.truths[name]
            if moved[name].shape != truth.shape or truth.errors(moved[name]).mismatches > 1.5 * truth.plain.mismatches:
                return math.inf
        return most

    def _matters(self, name: str) -> bool:
        """Whether the oracle depends on the input at all. It does not on a workspace, or on a buffer to fill."""
        for values in self._variants(self.first, name):
            with contextlib.suppress(Exception):
                outputs = self.reference.oracle(values)
                if any(self.first.truths[key].errors(outputs[key]).rel_l2 > 1e-6 for key in self.outputs):
                    return True
        return False

    def _solved(self, values: Values) -> Answer | None:
        """None if the reference does not allow these values."""
        with contextlib.suppress(Exception):
            answer = Answer(self.reference, values, self.workload.noise)
            return None if answer.unusable else answer
        return None

    def _reveal(self, problem: str, words: str, values: Values, is_valid: bool = False, may_skip: bool = False) -> None:
        """Try the function on the values, if it may get them and the reference allows them."""
        if not self.operator.only_drawn and (answer := self._solved(values)):
            self._try(problem, answer, words, is_valid)
        elif not may_skip:
            self.notes.append(problem)

    def _try(self, problem: str, answer: Answer, words: str, is_valid: bool) -> None:
        """Values that may break a precondition cannot convict a function, unless it plainly never looked at them."""
        self._tried.append(answer)
        try:
            self.attempt(answer, f"with {words}, ")
        except Wrong as wrong:
            if is_valid or str(wrong).startswith("stale"):
                raise
            self.notes.append(f"{problem}; and {wrong}")
        except Exception as error:
            synchronize(self.workload.conditions.device)  # after a fault on the device, this raises again
            self.notes.append(f"{problem}; and with {words}, it raises {one_line(error)}")


def _listed(names: list[str]) -> str:
    return ", ".join(names)
