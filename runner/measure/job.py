"""A case's config in, its measured fields out. This is what a child process runs."""

import os
import pkgutil
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log, setup_globals
from omegaconf import DictConfig

from runner.execute.tasks import Announce
from runner.measure import targets
from runner.measure.assemble import trial_of
from runner.measure.device import cap_host_memory, choose_device, free_bytes
from runner.measure.trial import Trial, verdict
from runner.plan.trees import Tree
from runner.records.provenance import loaded_sources
from runner.timing.telemetry import Telemetry

COPIES = 3  # of every input: one for each draw, and the buffer that the function sees
JOBS = {  # by the case's task
    "check": "runner.edges.job:check_case",
    "tune": "runner.tuning.job:tune_case",
    "profile": "runner.profiling.job:profile_case",
}


def enter(job: DictConfig | None) -> float:
    """Give this process what Hydra gives a job: its config, variables, folder and logging. Gives the time."""
    if job is not None:
        setup_globals()
        HydraConfig.instance().set_config(job)
        os.environ.update(job.hydra.job.env_set)
        os.makedirs(job.hydra.runtime.output_dir, exist_ok=True)
        if job.hydra.job.chdir:
            os.chdir(job.hydra.runtime.output_dir)
        configure_log(job.hydra.job_logging, job.hydra.verbose)
    return time.time()


def run_case(
    config: Tree,
    size: float | None,
    stem: str,
    announce: Announce,
    isolated: bool = True,
    job: DictConfig | None = None,
    started: float | None = None,
) -> dict[str, Any]:
    """`started` is when this process entered its job, if it already has."""
    started = started or enter(job if isolated else None)

    def begin(phase: str) -> None:
        Telemetry.paused_processes = announce(phase) or 0

    run = pkgutil.resolve_name(JOBS[config["task"]]) if "task" in config else measure_case
    fields = run(config, size, stem, begin, isolated)
    return fields | {"sources": loaded_sources(started) | fields.get("sources", {})}


def measure_case(
    config: Tree,
    size: float | None,
    stem: str,
    announce: Callable[[str], None],
    isolated: bool = True,
    run: Callable[[Trial], dict[str, Any]] = Trial.run,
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
        trial = trial_of(config, device, stem, announce)
        trial.fields["seconds"]["start"] = time.perf_counter() - started
        trial.log = partial(_log_baseline, trial)
        return run(trial)
    except Exception as error:
        if not isolated and verdict(error, trial.phase if trial else "")[0] == "error":
            raise  # for pdb
        traceback.print_exc()
        if trial:
            fields = trial.failed(error)
            return fields | {"failure": (trial.phase, *verdict(error, trial.phase))}
        status, reason = verdict(error, "reference")
        return {"status": status, "reason": "reference: " * (status != "unsupported") + reason, "phase": "reference"}


def _log_baseline(trial: Trial, error: Exception) -> None:
    """A baseline that ran out of memory may fit once the cases that compile ahead have let go of theirs."""
    traceback.print_exception(error)
    if verdict(error, "")[0] == "oom":
        trial.fields["short_of_memory"] = True
