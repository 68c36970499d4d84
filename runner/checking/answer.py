"""What a function must give for one set of values, and the judging of what it gave."""

import contextlib
import logging
import math
from typing import Any

import torch
from torch import Tensor

from runner.checking.accuracy import Errors, Truth
from runner.checking.explanation import Explainer, Judged, is_accepted
from runner.checking.inputs import is_float
from runner.checking.reference import Evaluation, Reference
from runner.checking.watching import Watcher
from runner.measure.spec import MeasurementError, Outputs, Values

CANCELS = 1000  # an output whose rounding error is this many times its size is zero but for that error
POINT_TO_CHECK = "give a pass rule of your own, as `check` in the kernel's YAML or check= in benchmark()"


class Answer:
    """The oracle's outputs with their limits. `noise` gives a small output's floor, and its size where that held."""

    def __init__(
        self,
        reference: Reference,
        values: Values,
        noise: dict[str, tuple[float, float]] | None = None,
        watcher: Watcher | None = None,
    ) -> None:
        self.reference, self.values, self.operator = reference, values, reference.operator
        self.truths: dict[str, Truth] = {}
        self.literals: Values = {}
        self.expected: Any = None  # the reference's result as it gave it, kept only for the user's rule
        self.unusable: list[str] = []  # outputs for which no run of the reference meets its own limits
        self._plain_outputs: Outputs = {}  # kept only where they miss the limits
        self._explainer: Explainer | None = None
        self._has_decisions = self.operator.tolerance > 0
        if self.operator.reference:
            self._solve(self._plain(watcher), noise or {})

    def _plain(self, watcher: Watcher | None) -> Evaluation:
        if watcher:
            with contextlib.suppress(Exception):  # not all code can be watched, and a real fault comes again below
                return self.reference.plain(self.values, watcher)
        return self.reference.plain(self.values)

    def _solve(self, evaluation: Evaluation, noise: dict[str, tuple[float, float]]) -> None:
        operator, reference, plain = self.operator, self.reference, evaluation.outputs
        self.literals, self.expected = evaluation.literals, evaluation.result if operator.check else None
        needs_oracle = not operator.check or reference.conditions.backward
        oracle = reference.oracle(self.values) if needs_oracle else dict(plain)
        gradients = [f"d{name}" for name in reference.differentiated]
        for name, output in plain.items():
            if name not in oracle or oracle[name].shape != output.shape:
                raise MeasurementError(f"the oracle and the reference disagree on the shape of {name}")
            self.truths[name] = truth = Truth(oracle.pop(name), output.dtype, name in gradients)
            if (
                truth.nans
                and not operator.check
                and not any(is_float(x) and x.isnan().any() for x in self.values.values())
            ):
                raise MeasurementError(f"the oracle's {name} holds NaN, so these inputs cannot judge a kernel")
        largest = max((self.truths[name].rms for name in gradients), default=0.0)
        for name, truth in self.truths.items():
            if truth.is_gradient and truth.rms < 1e-9 * largest:  # it cancels exactly, and a kernel's leaves noise
                truth.noise = max(truth.noise, truth.unit * largest)
            truth.calibrate(plain[name], operator.tolerance)
            if truth.plain.rel_l2 > CANCELS:
                truth.noise = max(truth.noise, 8 * truth.plain.max_abs)
                truth.calibrate(plain[name], operator.tolerance)
            if name in noise:
                floor, size = noise[name]
                truth.noise = max(truth.noise, floor * max(1.0, truth.rms / size if size else 1.0))
        if not operator.check:
            self._refuse_unrepeatable(plain)
            self._tighten(plain)

    def _refuse_unrepeatable(self, plain: Outputs) -> None:
        """Numbers from a generator that cannot be reset would be taken for rounding error, and widen the limits."""
        suspects = [
            name
            for name, truth in self.truths.items()
            if truth.plain.mismatches or truth.plain.gates.get("whole", 0) > 8 * truth.unit
        ]
        if not suspects or self.reference.is_repeatable:
            return
        again = self.reference.plain(self.values).outputs
        if any(
            not torch.equal(again[name].double(), plain[name].double())
            for name in suspects
            if not plain[name].is_complex()
        ):
            again = self.reference.oracle(self.values)  # sums in no fixed order differ too, but hardly in the oracle
            for name in suspects:
                errors = self.truths[name].errors(again[name])
                if errors.mismatches or errors.rel_l2 > self.truths[name].plain.rel_l2 / 4:
                    raise MeasurementError(
                        f"the reference is random in a way that no seed repeats ({name} changes from call to call); "
                        + POINT_TO_CHECK
                    )
        self.reference.is_repeatable = True

    def _tighten(self, plain: Outputs) -> None:
        """Where rounding at the case's dtype earns meaningless limits, ask what rounding only once would earn."""
        floats = {name: truth for name, truth in self.truths.items() if truth.limits}
        failing = [
            name for name, t in floats.items() if t.plain.mismatches or t.plain.gates["whole"] > t.limits["whole"]
        ]
        failing = [name for name in failing if not floats[name].errors(plain[name]).accepted]
        loose = [name for name, truth in floats.items() if truth.is_loose(truth.limits) or name in failing]
        better: Outputs = {}
        if loose and not self.operator.oracle and any(is_float(x) and x.itemsize < 4 for x in self.values.values()):
            with contextlib.suppress(RuntimeError):  # a reference need not take fp32
                better = self.reference.widened(self.values, torch.float32)
        for name in loose if better else ():
            floats[name].tighten(better[name], self.operator.tolerance)
        for name in failing:
            truth = floats[name]
            if name not in better or not truth.errors(better[name].to(truth.dtype)).accepted:
                self.unusable.append(name)
        tied = [name for name, truth in self.truths.items() if truth.exact and truth.plain.mismatches]
        self._plain_outputs = {name: plain[name] for name in (*failing, *tied) if self.operator.tolerance}

    def judge(self, outputs: Outputs, known: Outputs) -> tuple[Judged, list[str]]:
        """Each output that is not `known` to pass, against its nearest truth; and those whose pass means little."""
        judged = {n: (self.truths[n], self.truths[n].errors(x)) for n, x in outputs.items() if n not in known}
        failed = [name for name, (_, errors) in judged.items() if not errors.accepted]
        is_in_doubt = failed or (_loose(judged) and not self.operator.oracle)
        explained = self._explained(outputs, bool(failed)) if is_in_doubt else None
        if explained and is_accepted(explained):
            return explained, _loose(explained)
        # A function that makes the plain reference's own errors is not called wrong for them.
        alike = [name for name in failed if name in self._plain_outputs]
        judged |= {name: self._as_plain(name, outputs[name], judged[name], explained is None) for name in alike}
        if is_accepted(judged):
            return judged, list(dict.fromkeys([*_loose(judged), *(n for n in alike if not self.truths[n].exact)]))
        return explained or judged, []

    def _as_plain(self, name: str, output: Tensor, usual: tuple[Truth, Errors], may_mix: bool) -> tuple[Truth, Errors]:
        """The output against the plain reference's. With `may_mix`, each integer may be either that or the oracle's."""
        truth, plain = self.truths[name], self._plain_outputs[name]
        if truth.exact and may_mix:
            plain = torch.where(output == plain, plain, truth.value)
        twin = Truth(plain, truth.dtype, truth.is_gradient)
        twin.calibrate(plain, self.operator.tolerance)
        errors = twin.errors(output)
        return (twin, errors) if errors.accepted else usual

    def _explained(self, outputs: Outputs, has_failed: bool) -> Judged | None:
        if not self._has_decisions:
            return None
        try:
            self._explainer = self._explainer or Explainer(self.reference, self.values, self.truths)
            if self._explainer.decisions:
                return self._explainer.explain(outputs, has_failed)
        except Exception:  # a reference that cannot be steered explains nothing
            logging.getLogger(__name__).debug("no explanation", exc_info=True)
        self._has_decisions, self._explainer = False, None
        return None

    def movement(self, outputs: Outputs, names: list[str]) -> float:
        """How far the named outputs are from this answer, in limits. Above 1, the difference would show."""
        moved = 0.0
        for name in names:
            truth = self.truths[name]
            moved = max(moved, truth.movement(outputs[name]) if outputs[name].shape == truth.shape else math.inf)
            if moved > 1:
                break
        return moved


def _loose(judged: Judged) -> list[str]:
    return [name for name, (truth, errors) in judged.items() if truth.is_loose(errors.limits, 2)]
