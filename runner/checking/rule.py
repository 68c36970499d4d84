"""A user's own pass rule: `check(output, expected)`, optionally followed by inputs."""

from collections.abc import Callable
from typing import Any

import torch

from runner.errors import one_line
from runner.measure.spec import MeasurementError, Values, Wrong
from runner.measure.targets import parameters


class Rule:
    """The function passes a result by returning True or None. It fails one by False, a reason, or an assertion."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = getattr(getattr(function, "func", function), "__name__", "check")
        named = [p for p in parameters(function).values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._further = named[2:]

    def wants(self, inputs: Values) -> Values:
        """What the parameters after the second ask for: an input by its name or place, or all of them as `inputs`."""
        asked: Values = {}
        for place, parameter in enumerate(self._further):
            if parameter.name in inputs:
                asked[parameter.name] = inputs[parameter.name]
            elif parameter.name == "inputs":
                asked["inputs"] = list(inputs.values())
            elif parameter.default is parameter.empty:
                if place >= len(inputs):
                    raise MeasurementError(f"{self.name} asks for '{parameter.name}'; there are {', '.join(inputs)}")
                asked[parameter.name] = list(inputs.values())[place]
        return asked

    def enforce(self, output: Any, expected: Any, inputs: Values, prefix: str) -> None:
        """Raises Wrong, with `prefix` before the reason."""
        asked = self.wants(inputs)
        try:
            answer = self.function(output, expected, **asked)
        except AssertionError as failure:
            answer = " ".join(str(failure).split())[:400] or False
        except Exception as error:
            raise MeasurementError(f"the pass rule {self.name} itself failed: {one_line(error)}") from error
        passed, reason = self._read(answer)
        if not passed:
            raise Wrong(f"{prefix}rejected by {self.name}" + (f": {reason}" if reason else ""))

    def _read(self, answer: Any) -> tuple[bool, str]:
        if answer is None or isinstance(answer, str):
            return not answer, answer or ""
        if isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], str | None):
            return self._read(answer[0])[0], answer[1] or ""
        try:
            verdicts = torch.as_tensor(answer)
        except (TypeError, ValueError, RuntimeError):
            verdicts = None
        if verdicts is None or verdicts.dtype != torch.bool:  # an error of 0.3 would otherwise count as true
            raise MeasurementError(
                f"the pass rule {self.name} must return True, False, None or a reason, not {type(answer).__name__}"
            )
        return bool(verdicts.all()), ""
