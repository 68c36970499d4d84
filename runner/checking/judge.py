"""The verdict on each result of one backend: by the built-in limits, or by the user's rule."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.checking.accuracy import Errors, Truth
from runner.checking.answer import POINT_TO_CHECK
from runner.checking.diagnosis import diagnose
from runner.checking.explanation import Judged
from runner.checking.inputs import UPSTREAM
from runner.checking.poison import bits, same_bits
from runner.checking.results import as_tensor, is_numeric, leaves, matched, name_outputs, split
from runner.checking.rule import Rule
from runner.checking.workload import DRAWS, Workload
from runner.measure.spec import Backend, Outputs, Values, Wrong


@dataclass(frozen=True)
class Result:
    returned: Any  # as the function gave it
    outputs: Outputs  # its tensors and numbers under the reference's names, overwritten inputs, and gradients


class Judge:
    def __init__(self, backend: Backend, workload: Workload) -> None:
        self.backend, self.workload = backend, workload
        self.operator, self.reference = workload.operator, workload.reference
        self.rule = Rule(self.operator.check) if self.operator.check else None
        self.accepted: dict[int, Outputs] = defaultdict(dict)  # for each draw, the first outputs that passed
        self.judged: Judged = {}  # of the first draw, or of the call that failed
        self.doubts: list[str] = []  # why a pass is weak
        # A user's rule may allow another form of result, as long as no gradient has to go through it.
        self._has_form = bool(self.operator.reference) and (not self.rule or workload.conditions.backward)

    def read(self, returned: Any, inputs: Values, index: int) -> Result:
        """Find the outputs in what a call returned. Optional ones may be left off."""
        if self.backend.adapt_outputs:
            with torch.set_grad_enabled(self.workload.conditions.backward):
                returned = self.backend.adapt_outputs(returned)
        reference, inplace = self.reference, self.operator.inplace
        names, result = reference.returned, returned
        written = {f"input {name}": inputs[name] for name in inplace}
        if result is None or (self.operator.reference and not names):  # it need not return what it changed
            result = [inputs[name] for name in inplace or self.backend.inplace if name in inputs][: len(names)]
        if not self._has_form:
            return Result(returned, split(leaves(name_outputs(result)), reference.real)[0] | written)
        literals = self.workload.answers[index].literals
        outputs = matched(result, names, reference.wanted, literals, self.operator.optional_outputs)
        numbers = {
            n: as_tensor(x, reference.real) for n, x in outputs.items() if n in reference.numbers and is_numeric(x)
        }
        return Result(returned, outputs | numbers | written)

    def check_forms(self, outputs: Outputs, index: int) -> None:
        for name, output in outputs.items() if self._has_form else ():
            truth = self.workload.answers[index].truths[name]
            # A subclass could put off its work until it is looked at.
            if type(output) not in (Tensor, torch.nn.Parameter) or output.layout != torch.strided:
                kind = "missing" if output is None else type(output).__name__
                raise Wrong(f"{name} is {kind}, expected a plain tensor")
            for aspect in ("shape", "dtype", "device"):
                got, expected = getattr(output, aspect), getattr(truth, aspect)
                if got != expected:
                    got, expected = (list(x) if aspect == "shape" else x for x in (got, expected))
                    raise Wrong(f"{name} has {aspect} {got}, expected {expected}")

    def judge(self, result: Result, index: int, circumstance: str, is_unwritten: Callable[[str, Tensor], bool]) -> None:
        """Raises Wrong, with `circumstance` before the reason."""
        outputs, accepted = result.outputs, self.accepted[index]
        self.check_forms(outputs, index)
        # Bits that have passed before need no arithmetic.
        known = {name: x for name, x in outputs.items() if name in accepted and same_bits(x, accepted[name])}
        if outputs and len(known) == len(outputs):
            return
        if self.rule:
            judged = self._by_rule(self.rule, result, index, circumstance)
        else:
            judged, loose = self._by_limits(outputs, known, index)
            if loose and not self.doubts:
                self.doubts.append(
                    f"on these inputs the reference's own rounding error in {', '.join(loose)} is so large, "
                    "and the function's so like it, that a wrong row could pass"
                )
        for name, (truth, errors) in judged.items():
            if not errors.accepted:
                self.judged |= judged
                raise self._wrong(name, outputs[name], truth, errors, circumstance, is_unwritten)
        self.judged = self.judged or judged
        accepted |= {name: x.detach().clone() for name, x in outputs.items() if name not in accepted}

    def _by_limits(self, outputs: Outputs, known: Outputs, index: int) -> tuple[Judged, list[str]]:
        answer = self.workload.answers[index]
        judged, loose = answer.judge(outputs, known)
        failed = [name for name, (_, errors) in judged.items() if not errors.accepted]
        # Further draws say nothing of the special values that come after the usual ones.
        if failed and index < DRAWS and all(judged[name][1].is_near_miss for name in failed):
            self.workload.learn_extremes(answer, failed)
            return answer.judge(outputs, known)
        return judged, loose

    def _by_rule(self, rule: Rule, result: Result, index: int, circumstance: str) -> Judged:
        """Errors are still recorded, with no limits. A gradient may satisfy either the built-in rule or the user's."""
        answer, judged = self.workload.answers[index], {}
        inputs = {n: x for n, x in answer.values.items() if not n.startswith(UPSTREAM)}
        output, expected = result.returned, answer.expected
        if self.operator.inplace and expected is None and answer.truths:  # the result is what it overwrote
            names = [f"input {name}" for name in self.operator.inplace]
            both = [result.outputs[name] for name in names], [answer.truths[name].rounded() for name in names]
            output, expected = (x[0] if len(names) == 1 else tuple(x) for x in both)
        for name, x in result.outputs.items():
            truth = answer.truths.get(name)
            if truth and (x.shape, x.device, x.is_complex()) == (truth.shape, truth.device, truth.dtype.is_complex):
                errors = truth.errors(x)
                if truth.is_gradient and not errors.accepted and isinstance(output, Tensor) and not rule.wants(inputs):
                    rule.enforce(x, truth.rounded(), {}, f"{circumstance}{name}: ")
                elif truth.is_gradient:
                    judged[name] = truth, errors
                    continue
                judged[name] = truth, errors.without_limits()
        self.judged = self.judged or judged
        rule.enforce(output, expected, inputs, circumstance)
        return judged

    def _wrong(
        self,
        name: str,
        output: Tensor,
        truth: Truth,
        errors: Errors,
        circumstance: str,
        is_unwritten: Callable[[str, Tensor], bool],
    ) -> Wrong:
        sentence, facts, ratios = diagnose(name, output, truth, errors, self.operator.axes)
        # A CPU rounds every NaN to the poison's bits in bf16. fp8 has few other NaNs, and -1 is a common integer.
        could_be_computed = truth.exact or output.itemsize == 1 or (output.dtype == torch.bfloat16 and output.is_cpu)
        if "never written" in sentence and could_be_computed and not is_unwritten(name, bits(output) == -1):
            word = "all bits set" if truth.exact else "NaN"
            sentence, facts["pattern"] = (x.replace("never written", word) for x in (sentence, facts["pattern"]))
        if self.reference.is_random:
            sentence += (
                ". The reference is random, and every call starts from the same generator state. "
                f"If your function draws its own numbers, {POINT_TO_CHECK}"
            )
        return Wrong(circumstance + sentence, {"wrong": facts}, ratios)

    def repeats_itself(self, outputs: Outputs, wrong: Wrong) -> bool:
        """Whether the output that is wrong is the first draw's, bit for bit."""
        name = wrong.details.get("wrong", {}).get("output")
        return name in self.accepted[0] and same_bits(outputs[name], self.accepted[0][name])
