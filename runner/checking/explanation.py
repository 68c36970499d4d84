"""Whether rounding explains a result that differs from the oracle's at ties and rounding boundaries.

The oracle runs again, with its decisions steered towards the result, but never further than rounding could move them.
The result must then match what the oracle gives, so a wrong guess about the function's choices can excuse nothing.
"""

import copy
import math

import torch
from torch import Tensor

from runner.checking.accuracy import Errors, Truth, rounding_unit
from runner.checking.decisions import Decision
from runner.checking.inputs import is_float
from runner.checking.reference import Reference
from runner.checking.steering import FIRST_TAG, Following, Key, Nudging, Recorder
from runner.measure.spec import Outputs, Values

Judged = dict[str, tuple[Truth, Errors]]
MOST_RUNS = 96
FEW = 64  # unexplained elements, for which the search goes on for longer


class Explainer:
    """The decisions that the reference takes on one set of values."""

    def __init__(self, reference: Reference, values: Values, truths: dict[str, Truth]) -> None:
        self.reference, self.values, self.own = reference, values, truths
        recorder, tolerance = Recorder(), reference.operator.tolerance
        plain = reference.plain(values, recorder).outputs
        self.decisions, self.first_tags = recorder.decisions, recorder.first_tags
        self.followed: dict[str, Truth] = {}  # around the plain reference's decisions, so that no jump widens a limit
        if not self.decisions:
            return
        self.links = {name: (tags, x) for name, x in plain.items() if (tags := recorder.tags(x)) is not None}
        floats = (x.dtype for x in values.values() if is_float(x))
        unit = max(map(rounding_unit, floats), default=0.0)
        for name, x in reference.oracle(values, Following(self.decisions, unit, tolerance)).items():
            self.followed[name] = truth = truths[name].with_value(truths[name].stored(x))
            truth.calibrate(plain[name], tolerance)
            truth.tight = {gate: min(limit, truth.limits[gate]) for gate, limit in truths[name].tight.items()}

    def explain(self, outputs: Outputs, has_failed: bool) -> Judged:
        """The outputs against the nearest answer that rounding allows. They may still be wrong.

        Most networks have kinks, and the search takes many runs of the oracle. For kinks, only a failure is worth that.
        """
        judged = self._against({name: self.followed[name].value for name in outputs}, outputs)
        if is_accepted(judged) or (not has_failed and all(d.is_kink for d in self.decisions.values())):
            return judged
        if self.reference.is_random:
            self.reference.plain(self.values)
        wanted = self._wanted(outputs)
        is_open = [d for key, d in self.decisions.items() if key not in wanted and (d.ranks or d.noise)]
        hull = _Hull({name: self.followed[name] for name in outputs}, _masks(is_open, outputs))
        counts: list[int] = []
        for run in range(MOST_RUNS if is_open else 1):
            answer = self.reference.oracle(self.values, Nudging(self.decisions, wanted, _Lean(run, outputs)))
            if any(answer[name].shape != x.shape for name, x in outputs.items()):
                continue
            answer = {name: self.followed[name].stored(answer[name]) for name in outputs}
            if is_accepted(judged := self._against(answer, outputs)) or not is_open:
                return judged
            hull.add(answer, outputs)
            if is_accepted(nearest := self._against(hull.nearest(outputs), outputs)):
                return nearest if all(self._is_modest(name, x) for name, x in outputs.items()) else judged
            judged = nearest
            counts.append(sum(_count_wrong(*judged[name], x) for name, x in outputs.items()))
            patience = (
                32
                if counts[-1] <= FEW * max(x.shape[-1] if x.ndim and is_float(x) else 1 for x in outputs.values())
                else 6
            )
            if len(counts) > patience and counts[-1] > 0.9 * counts[-1 - patience]:
                break
        return judged

    def _against(self, answer: Outputs, outputs: Outputs) -> Judged:
        truths = {name: self.followed[name].with_value(answer[name]) for name in outputs}
        return {name: (truth, truth.errors(outputs[name])) for name, truth in truths.items()}

    def _is_modest(self, name: str, output: Tensor) -> bool:
        """Many jumps that are summed make a wide hull. They excuse no more error than the plain reference's make."""
        own = self.own[name]
        if own.exact:
            return True
        errors = own.errors(output)
        if "bias" in errors.failed or errors.gates["whole"] <= 3 * own.plain.gates["whole"]:
            return "bias" not in errors.failed
        strict = self.followed[name].with_value(own.value)
        return _count_wrong(strict, strict.errors(output), output) <= output.numel() / 4

    def _wanted(self, outputs: Outputs) -> dict[Key, Tensor]:
        """The choices that the outputs show, as [..., count] for each selection."""
        selections = {key: self.decisions[key] for key in self.first_tags}
        if not selections:
            return {}
        made = torch.cat([decision.result.flatten() for decision in selections.values()])
        shown = torch.full_like(made, -1)
        for name, (tags, plain) in self.links.items():
            if name in outputs:
                places = tags[tags >= FIRST_TAG] - FIRST_TAG
                shown[places] = made[places] + (outputs[name].long() - plain.long())[tags >= FIRST_TAG]
        wanted = {}
        for key, decision in selections.items():
            assert decision.ranks
            first, shape = self.first_tags[key] - FIRST_TAG, decision.result.shape
            indices = shown[first : first + shape.numel()].view(shape)
            if (indices >= 0).any():
                wanted[key] = decision.ranks.choice(indices, decision.shapes[0])
            elif not decision.ranks.ordered and (order := self._order_shown(decision, outputs)) is not None:
                wanted[key] = order
        return wanted

    def _order_shown(self, decision: Decision, outputs: Outputs) -> Tensor | None:
        """For an unsorted top-k of which only the values are returned: the plain choice, in the function's order."""
        ranks = decision.ranks
        for name, x in outputs.items():
            if ranks and is_float(x) and x.shape == decision.result.shape:
                made, theirs, ours = (
                    ranks.choice(y, decision.shapes[0])
                    for y in (decision.result, x.detach(), self.followed[name].value)
                )
                return made.gather(-1, ours.argsort(-1)).gather(-1, theirs.argsort(-1).argsort(-1))
        return None


def _masks(decisions: list[Decision], outputs: Outputs) -> list[str]:
    """The outputs that have a place for each candidate of a top-k along rows, if nothing else is decided."""
    shapes = {
        d.shapes[0]
        for d in decisions
        if d.ranks and d.ranks.count < d.shapes[0][-1] and d.ranks.dim in (-1, len(d.shapes[0]) - 1)
    }
    only_selects = all(d.ranks or d.is_kink for d in decisions)  # a kink decides no value, only a gradient
    return [name for name, x in outputs.items() if x.shape in shapes] if only_selects else []


class _Lean:
    """Which way each operand moves in a run, from -1 to 1: not at all, then up and down, and from then on at random."""

    def __init__(self, run: int, outputs: Outputs) -> None:
        self.run, self.outputs = run, outputs
        self._generator: torch.Generator | None = None

    def __call__(self, decision: Decision, operand: Tensor) -> Tensor | None:
        if self.run == 0:
            return None
        if self.run > 4:  # most values move all the way, and the rest of the number breaks ties
            self._generator = self._generator or torch.Generator(operand.device).manual_seed(self.run)
            chance = 2 * torch.rand(operand.shape, generator=self._generator, device=operand.device) - 1
            return 0.99 * (2 * chance).clamp(-1, 1) + 0.01 * chance
        up = torch.ones(operand.shape, device=operand.device)
        same_size = [x for x in self.outputs.values() if x.numel() == operand.numel() and not x.is_complex()]
        if decision.ranks and same_size and self.run <= 2:  # that output may be a mask of what was chosen
            mask = same_size[0].detach().reshape(operand.shape).float()
            up = torch.where((mask != 0) & (mask > -1e4), up, -up)
        elif decision.ranks:  # ties go to the last index
            up = torch.linspace(-1, 1, operand.numel(), device=operand.device).view(operand.shape)
        return up if self.run % 2 else -up


class _Hull:
    """For each element, the range of the answers so far. A mask's rows are taken whole, to keep their count."""

    def __init__(self, truths: dict[str, Truth], masks: list[str]) -> None:
        self.truths, self.masks = truths, masks
        self.low = {name: _ordered(truth.value) for name, truth in truths.items()}
        self.high, self.closest = copy.copy(self.low), copy.copy(self.low)

    def add(self, answer: Outputs, outputs: Outputs) -> None:
        for name, x in answer.items():
            x, output = _ordered(x), _ordered(self.truths[name].stored(outputs[name]))
            self.low[name], self.high[name] = torch.fmin(self.low[name], x), torch.fmax(self.high[name], x)
            new, old = (torch.where(y == output, 0, (y - output).abs()) for y in (x, self.closest[name]))
            if name in self.masks:
                new, old = (y.double().nan_to_num(1e30, 1e30).sum(-1, keepdim=True) for y in (new, old))
            self.closest[name] = torch.where(new < old, x, self.closest[name])

    def nearest(self, outputs: Outputs) -> Outputs:
        """A range that a mask's infinity or a code's wrapping round has opened holds only the answers themselves."""
        found = {}
        for name, truth in self.truths.items():
            low, high, output = self.low[name], self.high[name], _ordered(truth.stored(outputs[name]))
            is_solid = high - low < (128 if truth.exact and truth.dtype.itemsize == 1 else math.inf)
            is_solid &= name not in self.masks
            inside = torch.fmin(torch.fmax(output, low), high)
            found[name] = torch.where(is_solid, inside, self.closest[name]).to(truth.value.dtype)
        return found


def _ordered(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.long()


def is_accepted(judged: Judged) -> bool:
    return all(errors.accepted for _, errors in judged.values())


def _count_wrong(truth: Truth, errors: Errors, output: Tensor) -> int:
    return 0 if errors.accepted else int((truth.ratios(output, errors) > 1).sum())
