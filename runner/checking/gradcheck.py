"""The measured function's own gradients against finite differences, in float64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.checking.inputs import draw, is_float
from runner.checking.randomness import Generators
from runner.checking.results import leaves, name_outputs
from runner.errors import one_line
from runner.measure.spec import Backend, Conditions, Operator, Values, Wrong

STEP = 1e-6
LIMIT = 1e-4
DIRECTIONS = 3


def gradcheck(operator: Operator, backend: Backend, conditions: Conditions) -> str:
    """'pass', or why it was skipped. Raises Wrong.

    Each input is nudged along random directions, so the cost does not grow with the Jacobian's size.
    """
    if operator.reference is None or operator.check:
        return "skipped: the built-in pass rule is not in use"
    values = draw(operator, conditions, 0, {})
    # Values that fill float64, or else a function that works in fp32 could be exact on them.
    values = {
        name: x.double() * (1 + 1e-3 * torch.rand_like(x, dtype=torch.float64)) if is_float(x) else x
        for name, x in values.items()
    }
    generators = Generators(conditions.device, conditions.seed)
    directions = torch.Generator(conditions.device).manual_seed(conditions.seed)
    try:
        function = _first_output(operator, operator.wrap(backend.load()), backend.knobs, generators)
        out = function(values)
    except Exception as error:
        return f"skipped: no float64 ({one_line(error)})"
    reference = _first_output(operator, operator.oracle or operator.reference, {}, generators)
    exact = reference(values)
    finite = exact.isfinite()
    if out.dtype != torch.float64 or (out - exact)[finite].norm() > 1e-11 * exact[finite].norm():
        return "skipped: it computes below float64"

    weights = torch.randn(exact.shape, generator=directions, device=conditions.device).to(exact)[finite]

    def gradient_of(call: Callable[[Values], Tensor], name: str) -> Tensor | None:
        leaf = values[name].clone().requires_grad_()
        with torch.enable_grad():
            loss = (call(values | {name: leaf})[finite] * weights).sum()
            return torch.autograd.grad(loss, leaf)[0] if loss.requires_grad else None

    verdict = "pass"
    for name in (name for name, x in values.items() if is_float(x) and name not in operator.no_gradient):
        if (gradient := gradient_of(function, name)) is None:
            continue
        misses, size = [], float(gradient.norm()) / gradient.numel() ** 0.5
        for _ in range(DIRECTIONS):
            direction = torch.randn(gradient.shape, generator=directions, device=conditions.device).to(gradient)
            direction /= direction.norm()
            ahead, behind = (function(values | {name: values[name] + s * direction})[finite] for s in (STEP, -STEP))
            slope = float(((ahead - behind) * weights).sum()) / (2 * STEP)
            noise = 1e-14 * float(exact[finite].norm()) / STEP
            misses.append(
                max(abs(slope - float((gradient * direction).sum())) - noise, 0) / max(size, abs(slope), 1e-300)
            )
        if sorted(misses)[DIRECTIONS // 2] <= LIMIT:  # the median, since one step may straddle a kink
            continue
        # Finite differences also miss a gradient that is meant to differ from them, such as a straight-through one.
        wanted = gradient_of(reference, name)
        if wanted is None or not (gradient - wanted).norm() <= 1e-9 * wanted.norm():
            reason = f"d{name}: float64 gradcheck differs from finite differences by {max(misses):.2g}"
            raise Wrong(reason, {"gradcheck": "fail"})
        verdict = f"skipped: d{name} is the reference's, and both differ from finite differences"
    return verdict


def _first_output(
    operator: Operator, function: Callable[..., Any], knobs: Any, generators: Generators
) -> Callable[[Values], Tensor]:
    def call(values: Values) -> Tensor:
        own = {name: values[name].clone() for name in operator.inplace}
        args, keywords = operator.arguments(values | own)
        generators.reset(values)
        result = function(*args, **keywords, **knobs)
        if callable(result):
            generators.reset(values)
            result = result(*args, **keywords)
        return next(x for x in leaves(name_outputs(result)).values() if is_float(x))

    return call
