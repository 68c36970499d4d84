"""A case's config as a trial. Its operator comes from a kernel's YAML, a problem file or a captured call."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from runner.measure import naming, targets
from runner.measure.cost import counted_cost
from runner.measure.problems import Problem
from runner.measure.replay import Replay
from runner.measure.spec import Conditions, Operator, Recipe, Sampling
from runner.measure.trial import Trial
from runner.plan.trees import Tree


def conditions_of(config: Tree, device: torch.device) -> Conditions:
    return Conditions(
        device=device,
        timer=config["timer"],
        backward=config["mode"] != "fwd",
        with_forward=config["mode"] == "fwdbwd",
        seed=config["seed"],
        recipe=Recipe(**{key: value for key, value in config["recipe"].items() if key not in ("name", "inputs")}),
        sampling=Sampling(**config["sampling"]),
    )


def operator_of(config: Tree, device: torch.device, dims: Tree | None = None) -> Operator:
    """The case's operator, at other sizes if `dims` gives any."""
    if config["kernel"].get("problem"):
        return Problem(config, device, dims).operator
    if "capture" in config["shape"] and not dims:
        return Replay(config, device).operator
    return targets.operator_of(config, device, dims)


def trial_of(config: Tree, device: torch.device, stem: str, announce: Callable[[str], None]) -> Trial:
    """Its files are named STEM.*"""
    conditions, backend = conditions_of(config, device), targets.backend_of(config["backend"])
    trial = partial(
        Trial,
        backend=backend,
        conditions=conditions,
        baselines=[backend if node == config["backend"] else targets.backend_of(node) for node in config["baselines"]],
        error_map=Path(f"{stem}.png"),
        trace=Path(f"{stem}.trace.json") if config["trace"] else None,
        announce=announce,
    )
    if config["kernel"].get("problem"):
        problem = Problem(config, device)
        return trial(problem.operator, cost=_counter(problem.operator, conditions), remarks=problem.remarks)

    small = targets.operator_of(config, device, config["kernel"]["first_shape"]) if conditions.backward else None
    if "capture" not in config["shape"]:
        made = trial(targets.operator_of(config, device), small_operator=small)
        made.fields["cost"] = targets.cost_of(config)
        return made

    replay = Replay(config, device)
    cost = partial(targets.cost_of, replay.config) if replay.sized else _counter(replay.operator, conditions)
    made = trial(replay.operator, small_operator=small, cost=cost, remarks=lambda status: replay.notes)
    dims = targets.dims_of(replay.config) if replay.sized else naming.dims_of(replay.values)
    made.fields |= {"dims": dims, "options": replay.config["kernel"]["options"]}
    return made


def _counter(operator: Operator, conditions: Conditions) -> Callable[[], dict[str, Any]]:
    assert operator.reference
    return partial(counted_cost, operator, conditions, operator.reference)
