"""What checking a subject found, as fields of its record."""

import math
from collections.abc import Callable
from typing import Any

from runner.checking.accuracy import Errors, Truth
from runner.checking.subject import Subject

WORST: dict[str, Callable[[list[float]], float]] = {"max_abs": max, "max_rel": max, "rel_l2": max, "cosine": min}


def _output(truth: Truth, errors: Errors) -> dict[str, Any]:
    """An output with a stray NaN has no meaningful error, however close the rest of it is."""
    meaningless = errors.mismatches and not truth.exact
    figures: dict[str, Any] = {key: math.nan if meaningless else getattr(errors, key) for key in WORST}
    gates = {gate: {"error": errors.gates[gate], "limit": limit} for gate, limit in errors.limits.items()}
    return figures | {"mismatches": errors.mismatches, "gates": gates}


def _cancels(truth: Truth, errors: Errors) -> bool:
    """A right output that is all rounding noise, as the gradient of a bias before a batch norm is."""
    return errors.accepted and not truth.exact and truth.rms <= truth.noise


def remarks(subject: Subject) -> tuple[list[str], list[str]]:
    """The flags and the notes that checking adds to the record's own."""
    if not subject.is_judged:
        return subject.flags, ["not checked: there is no reference, so this is a timing alone"]
    return subject.flags, [f"weak: {doubt}" for doubt in subject.judge.doubts]


def findings(subject: Subject) -> dict[str, Any]:
    backend = subject.backend
    steps = {
        "set-up function": subject.has_set_up,
        "dtype contract": backend.cast,
        "input adapter": backend.adapt_inputs,
        "output adapter": backend.adapt_outputs,
        "in-place inputs restored": subject.inplace,
    }
    outputs = {name: _output(*judged) for name, judged in subject.judge.judged.items()}
    fields: dict[str, Any] = {"outputs": outputs, "setup_s": subject.setup_s or None}
    if subject.sensitivity:  # an integer output that changes at all has moved infinitely far
        fields["sensitivity"] = {name: min(x, 1e6) for name, x in subject.sensitivity.items() if not math.isnan(x)}
    sizable = [name for name, judged in subject.judge.judged.items() if not _cancels(*judged)] or outputs
    for key, worst in WORST.items():
        figures = [outputs[name][key] for name in (outputs if key == "max_abs" else sizable)]
        fields[key] = worst(figures) if figures and all(map(math.isfinite, figures)) else None
    return fields | {"untimed": [step for step in steps if steps[step]]}
