"""Saying where an output is wrong, and what the fault looks like."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.checking.accuracy import Errors, Truth
from runner.checking.poison import bits


def diagnose(
    name: str, output: Tensor, truth: Truth, errors: Errors, axes: Sequence[str]
) -> tuple[str, dict[str, Any], Tensor]:
    """A sentence, the same facts as data, and each element's error over its limit."""
    output = output.detach()
    ratios = truth.ratios(output, errors)
    bad = ratios > min(1.0, float(ratios.max()) / 2)
    count = int(bad.sum())
    worst = [int(i) for i in np.unravel_index(int(ratios.argmax()), ratios.shape)] if ratios.ndim else []
    looks = _look(output, truth, bad, count)
    if not looks and truth.dtype == torch.float32 and 5e-5 < errors.rel_l2 < 4e-3 and count > bad.numel() / 2:
        looks = ["as if multiplied in TF32 or fp16"]
    pattern = ", ".join([*looks, *_place(bad, axes)]) or "scattered"
    got, expected = output[tuple(worst)].item(), truth.value[tuple(worst)].flatten()[0].item()
    sentence = (
        f"{name}: {count} of {bad.numel()} elements wrong ({pattern}); "
        f"worst at {worst} is {got:.6g}, expected {expected:.6g}"
    )
    if not errors.mismatches:
        sentence += f"; {_excess(errors)}"
    return sentence, {"output": name, "index": worst, "count": count, "pattern": pattern}, ratios


def _excess(errors: Errors) -> str:
    """The first limit that is broken."""
    gate = errors.failed[0]
    error, limit = errors.gates[gate], errors.limits[gate]
    if gate == "lost_row":
        return f"rows that are all zero and should not be: {error:.0f}"
    if gate == "bias":
        return f"bias {error:.2g} > {limit:.2g}, with magnitudes too {'large' if errors.slope > 0 else 'small'}"
    label = "rel_l2" if gate == "whole" else f"worst {gate.replace('_', ' ')} error"
    return f"{label} {error:.2g} > {limit:.2g}"


def _look(output: Tensor, truth: Truth, bad: Tensor, count: int) -> list[str]:
    """What the wrong values have in common."""
    if output.is_complex():
        return []
    if int(((bits(output) == -1) & bad).sum()) > 0.9 * count:
        return ["never written"]
    got, expected = (
        x[bad][: 2**22].double() for x in (output.double() if output.itemsize == 1 else output, truth.value)
    )
    if not got.isfinite().any():
        return ["NaN" if got.isnan().any() else "infinite"]
    if not got.any():
        return ["zeros"]
    factor = float((got * expected).sum() / (expected * expected).sum())
    if count > 3 and math.isfinite(factor) and (got - factor * expected).norm() < 0.35 * (got - expected).norm():
        tight = (got - factor * expected).norm() <= 4 * truth.limits.get("whole", 0) * got.norm()
        return [f"a constant factor of {factor:.3g}"] if tight else []
    return []


def _place(bad: Tensor, axes: Sequence[str]) -> list[str]:
    """The axes along which the wrong elements keep to one part."""
    names = list(axes[: bad.ndim])
    if len(names) < bad.ndim:
        names = [*(f"axis-{axis} slice" for axis in range(bad.ndim - 2)), "row", "column"][-bad.ndim :]
        names = ["element"] if bad.ndim == 1 else names
    places = []
    for axis, (noun, size) in enumerate(zip(names, bad.shape, strict=True)):
        hit = bad.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten()
        first, last, count = int(hit[0]), int(hit[-1]), len(hit)
        if last - first + 1 > 0.9 * size and count > 0.6 * size and not (count == last - first + 1 < size):
            continue
        if count == 1:
            places.append(f"the last {noun} ({first})" if first == size - 1 else f"only {noun} {first}")
        elif count >= 0.8 * (last - first + 1):
            plural = f"{noun}es" if noun.endswith(("ch", "s", "x")) else f"{noun}s"
            span = f"{plural} {first} to {last}"
            places.append(f"the last {size - first} {plural}, from {first}" if last == size - 1 else span)
        elif count > 2 and bool((hit.diff() == hit[1] - hit[0]).all()):
            places.append(f"one {noun} in {int(hit[1] - hit[0])}, from {first}")
    return places
