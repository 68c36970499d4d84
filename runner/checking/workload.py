"""Two draws of a case's inputs, in guarded buffers, with the answer for each."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from runner.checking.accuracy import Errors, Truth
from runner.checking.answer import CANCELS, Answer
from runner.checking.branches import Branches
from runner.checking.inputs import UPSTREAM, Buffers, Slot, draw, write
from runner.checking.reference import Reference
from runner.measure.spec import Backend, Conditions, MeasurementError, Operator, Values, is_private

DRAWS = 2
FEW_ELEMENTS = 256  # in a smaller output, the plain reference's error is a matter of luck
EXTRA_DRAWS = 8


class Workload:
    """What a backend is called with and judged by. Backends with one dtype contract and layout share it."""

    def __init__(
        self,
        operator: Operator,
        conditions: Conditions,
        backend: Backend,
        like: "Workload | None" = None,
        draws: int = DRAWS,
    ) -> None:
        """`like` lends its answers, if it has the same dtype contract."""
        self.operator, self.conditions, self.started = operator, conditions, time.perf_counter()
        self.cast = {**operator.cast, **backend.cast}
        self.reference = Reference(operator, conditions)
        self.answers: list[Answer] = []
        self.branches = Branches(may_stop=True)  # those that the reference took on the second draw
        self.noise: dict[str, tuple[float, float]] = {}
        self.first_values: Values = {}  # kept only for `metrics`
        self.vary: Callable[[Values], Values] = lambda values: values  # makes values new where a draw does not
        self._adapt = backend.adapt_inputs
        self._constants: Values = {}
        self._slots: dict[str, Slot] = {}
        self._others: list[Values] = []
        if like and like.cast == self.cast and not conditions.backward:
            self.reference, self.answers, self.vary = like.reference, like.answers[:draws], like.vary
            self._constants, self.first_values = like._constants, like.first_values or like.answers[0].values
            for answer in self.answers:
                self._store(answer.values)
        else:
            self._solve(draws, keeps_first=bool(operator.metrics or backend.metrics))
        self.buffers = Buffers(self._slots, self._others)

    def _solve(self, draws: int, keeps_first: bool) -> None:
        for index in range(draws):
            values = self._draw(index)
            answer = Answer(self.reference, values, watcher=self.branches if index else None)
            self.answers.append(answer)
            answer.values = self._store(values)
            if keeps_first and index == 0:
                self.first_values = values | {name: x for name, x in answer.values.items() if name in values}
        if not self.operator.reference:
            self.reference.differentiated = self.reference.differentiable(values) * self.conditions.backward
        elif not self.operator.check:
            self._learn_noise()

    def other_buffers(self) -> Buffers:
        return Buffers(self._slots, self._others)

    def load_unseen(self, number: int) -> Values:
        """Put values that no call has had into the usual buffers. The oracle has no answer for them."""
        values = self._adapted(self.vary(self._draw(DRAWS + EXTRA_DRAWS + number)))
        for name, tensor in self.buffers.tensors.items():
            if name in values:
                write(tensor, values[name])
        return {name: self.buffers.tensors.get(name, value) for name, value in values.items()}

    @contextlib.contextmanager
    def extra(self, answer: Answer) -> Iterator[int]:
        """Inside, the answer's values are one more draw, with the index that is given."""
        count = len(self.answers)
        try:
            self.answers.append(answer)
            self._store(answer.values)
            yield count
        finally:
            del self.answers[count:], self._others[count:]
            for slot in self._slots.values():
                del slot.images[count:]

    def _store(self, values: Values) -> Values:
        """Make images of a draw. Gives the values again, as views of those images where they have the same layout."""
        recipe, adapted = self.conditions.recipe, self._adapted(values)
        for name, value in adapted.items():
            if isinstance(value, Tensor):
                layout = (recipe.upstream or recipe.layout) if name.startswith(UPSTREAM) else recipe.layout
                self._slots.setdefault(name, Slot(value, layout, recipe.offset)).add(value)
        self._others.append({name: None if name in self._slots else value for name, value in adapted.items()})
        public = {name: value for name, value in values.items() if not is_private(name)}
        for name, slot in self._slots.items():
            if adapted[name] is values.get(name) and slot.strides == values[name].stride():
                public[name] = slot.view(slot.images[-1])
        return public

    def _adapted(self, values: Values) -> Values:
        upstream = {name: value for name, value in values.items() if name.startswith(UPSTREAM)}
        values = {name: value for name, value in values.items() if not is_private(name) and name not in upstream}
        return (self._adapt(values) if self._adapt else values) | upstream

    def _draw(self, index: int) -> Values:
        values = draw(self.operator, self.conditions, index, self.cast) | self._constants
        for name in (*self.operator.constants, *self.operator.inplace, *(self.operator.positional or ())):
            if name not in values:
                raise MeasurementError(f"the kernel's config names an input '{name}'; there are {', '.join(values)}")
        self._constants = {name: values[name] for name in self.operator.constants}
        return values

    def _further_errors(self, names: list[str]) -> Iterator[tuple[str, Truth, Errors]]:
        """The plain reference's errors in these outputs, on draws that no backend is given."""
        for index in range(DRAWS, DRAWS + EXTRA_DRAWS if names else 0):
            values = self._draw(index)
            plain, oracle = self.reference.plain(values).outputs, self.reference.oracle(values)
            for name in (name for name in names if plain[name].shape == oracle[name].shape):
                truth = Truth(oracle[name], plain[name].dtype)
                yield name, truth, truth.errors(plain[name])

    def learn_extremes(self, answer: Answer, names: list[str]) -> None:
        """Where sums cancel, the reference's worst element varies threefold by luck. Further draws show how far."""
        for name, _, errors in self._further_errors(names):
            answer.truths[name].allow(errors, self.operator.tolerance)

    def _learn_noise(self) -> None:
        """A sum can cancel to nearly nothing. Further draws show how large its rounding error usually is."""
        small = [n for n, t in self.answers[0].truths.items() if not t.exact and 0 < t.shape.numel() < FEW_ELEMENTS]
        for name, other, errors in self._further_errors(small):
            usual = max(errors.max_abs, torch.finfo(other.dtype).eps / 2 * other.rms)
            cancels = usual > CANCELS * other.rms
            found = (8 * usual, 0.0) if cancels else (min(4 * usual, other.rms / 8), other.rms)
            self.noise[name] = max(self.noise.get(name, found), found)
        for answer in self.answers:
            for name, (floor, _) in self.noise.items():
                answer.truths[name].noise = max(answer.truths[name].noise, floor)
