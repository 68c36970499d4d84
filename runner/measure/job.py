"""A case's config in, its measured fields out. This is what a child process runs."""

import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from runner.measure import targets
from runner.measure.device import cap_host_memory, choose_device, free_bytes
from runner.measure.spec import Conditions, Recipe, Sampling
from runner.measure.trial import Trial, verdict
from runner.plan.trees import Tree
from runner.records.provenance import loaded_sources

COPIES = 3  # of every input: one for each draw, and the buffer that the function sees


def measure_case(
    config: Tree, size: float | None, stem: str, announce: Callable[[str], None], isolated: bool = True
) -> dict[str, Any]:
    """`config` has its device and timer settled and only baselines that can run here. Files are named STEM.*"""
    trial = None
    try:
        started = time.perf_counter()
        announce("start")
        device = choose_device(config["device"])
        if size and size * COPIES > (free := free_bytes(device)):
            need = f"its tensors take {size / 2**30:,.1f} GiB, and checking takes {COPIES} times that"
            reason = f"start: too large for this device: {need}; {free / 2**30:.1f} GiB is free"
            return {"status": "oom", "reason": reason, "phase": "start"}
        if isolated and device.type == "cpu":
            cap_host_memory()
        targets.extend_path(config["search_path"])
        announce("reference")
        trial = _trial(config, device, stem, announce)
        trial.fields["seconds"]["start"] = time.perf_counter() - started
        cost = targets.cost_of(config)
        return trial.run() | {"cost": cost, "sources": loaded_sources()}
    except Exception as error:
        if not isolated and verdict(error, trial.phase if trial else "")[0] == "error":
            raise  # for pdb
        traceback.print_exc()
        if trial:
            return trial.failed(error) | {"sources": loaded_sources()}
        status, reason = verdict(error, "start")
        return {"status": status, "reason": f"reference: {reason}", "phase": "reference"}


def _trial(config: Tree, device: torch.device, stem: str, announce: Callable[[str], None]) -> Trial:
    backend, recipe = targets.backend_of(config["backend"]), config["recipe"]
    backward = config["mode"] == "bwd"
    return Trial(
        operator=targets.operator_of(config, device),
        backend=backend,
        conditions=Conditions(
            device=device,
            timer=config["timer"],
            backward=backward,
            seed=config["seed"],
            recipe=Recipe(recipe["scale"], recipe["random_signs"], recipe["layout"]),
            sampling=Sampling(**config["sampling"]),
        ),
        baselines=[backend if node == config["backend"] else targets.backend_of(node) for node in config["baselines"]],
        small_operator=targets.operator_of(config, device, config["kernel"]["first_shape"]) if backward else None,
        error_map=Path(f"{stem}.png"),
        trace=Path(f"{stem}.trace.json") if config["trace"] else None,
        announce=announce,
    )
