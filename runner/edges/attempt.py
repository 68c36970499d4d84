"""Checking the backend at one edge, with no timing."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from runner.checking.workload import DRAWS, Workload
from runner.edges.changes import Changes, applied, within
from runner.measure import targets
from runner.measure.assemble import conditions_of, operator_of
from runner.measure.device import choose_device
from runner.measure.spec import MeasurementError, Wrong
from runner.measure.trial import Trial, measuring, verdict
from runner.plan.trees import Tree

SKIPPED = "skipped"  # the operator does not allow the edge, or its reference cannot judge there
TOO_LARGE = "too large for a quick check"
MOST_FLOPS = {"cpu": 4e8, "cuda": 1e11}


@dataclass(frozen=True)
class Request:
    alternatives: list[Changes]
    is_thorough: bool = False  # every check of a plain run, and not only the first calls
    may_be_large: bool = False
    error_map: str | None = None


@dataclass(frozen=True)
class Finding:
    status: str
    reason: str | None = None
    changes: Changes = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)  # as a record has them

    @property
    def is_failure(self) -> bool:
        return self.status not in ("pass", "unsupported", SKIPPED)


def attempt(config: Tree, request: Request, announce: Callable[[Changes, str], None]) -> Finding:
    """What the first alternative that the operator allows gives. `announce` gets each one with each of its phases."""
    device = choose_device(config["device"])
    targets.extend_path(config["search_path"])
    findings: list[Finding] = []
    for changes in request.alternatives:
        if any(x.reason == TOO_LARGE and _is_as_large(config, changes, x.changes) for x in findings):
            continue
        findings.append(_attempt(config, changes, request, device, partial(announce, changes)))
        if findings[-1].status != SKIPPED:
            return findings[-1]
    return findings[0]


def _is_as_large(config: Tree, changes: Changes, other: Changes) -> bool:
    sizes = config["shape"] | within(changes, "shape")
    grown = {name: size for name, size in within(other, "shape").items() if size > config["shape"][name]}
    return all(sizes[name] >= 0.9 * size for name, size in grown.items())


def _attempt(
    config: Tree, changes: Changes, request: Request, device: torch.device, announce: Callable[[str], None]
) -> Finding:
    edited = applied(config, changes)
    announce("reference")
    with measuring():
        try:
            if within(changes, "shape"):
                flops, before = (targets.cost_of(x).get("flops", 0) for x in (edited, config))
                if flops > max(before, MOST_FLOPS[device.type]) and not request.may_be_large:
                    return Finding(SKIPPED, TOO_LARGE, changes)
            trial = _trial(config, edited, changes, device, announce)
            trial.error_map = Path(request.error_map) if request.error_map else None
            workload = _solved(trial, request.is_thorough)
        except Exception as error:
            if changes:
                return Finding(SKIPPED, verdict(error, "reference")[1], changes)
            traceback.print_exc()
            status, reason = verdict(error, "reference")
            return Finding(status, f"reference: {reason}", changes, {"phase": "reference"})
        try:
            if request.is_thorough:
                trial.check(workload)
            else:
                _check_briefly(trial, workload)
        except Exception as error:
            if not isinstance(error, Wrong | NotImplementedError):
                traceback.print_exc()
            fields = trial.failed(error)
            return Finding(fields["status"], fields["reason"].removeprefix("check: "), changes, fields)
    return Finding("pass", None, changes, trial.passed())


def _trial(
    config: Tree, edited: Tree, changes: Changes, device: torch.device, announce: Callable[[str], None]
) -> Trial:
    is_resized = bool(within(changes, "shape"))
    operator = operator_of(edited | {"shape": config["shape"]}, device, targets.dims_of(edited) if is_resized else None)
    return Trial(operator, targets.backend_of(config["backend"]), conditions_of(edited, device), announce=announce)


def _solved(trial: Trial, is_thorough: bool) -> Workload:
    draws = DRAWS if is_thorough or trial.conditions.recipe.forwards > 1 else 1
    workload = Workload(trial.operator, trial.conditions, trial.backend, draws=draws)
    if not is_thorough and (names := workload.answers[0].unusable):
        raise MeasurementError(f"the reference itself is far from the oracle's {names[0]}")
    return workload


def _check_briefly(trial: Trial, workload: Workload) -> None:
    subject = trial.set_up(workload)
    with trial.in_phase("check"):
        subject.check_first_call()
        if trial.conditions.device.type == "cuda" or subject.has_set_up:  # that call's new memory was not poisoned
            subject.check_second_call()
