"""A case of `python -m runner profile`: a plain case, with its launches and their counters."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.measure.job import measure_case
from runner.measure.trial import Trial, measuring
from runner.plan.trees import Tree
from runner.profiling import ncu
from runner.profiling.launches import host_time, launches_of, operators_of
from runner.profiling.resources import add_resources

MOST_LAUNCHES = 2000  # that a record keeps


def profile_case(
    config: Tree, size: float | None, stem: str, announce: Callable[[str], None], isolated: bool
) -> dict[str, Any]:
    def run(trial: Trial) -> dict[str, Any]:
        with measuring():
            trial.check(trial.solve())
            if on_gpu := trial.conditions.device.type == "cuda":
                with trial.in_phase("profile"):  # before CUPTI is attached, which slows every launch
                    trial.fields["host_us"] = host_time(trial.subject)
            trial.measure()
            with trial.in_phase("profile"):
                found = launches_of(trial.subject) if on_gpu else operators_of(trial.subject)
                launches, notes = found[:MOST_LAUNCHES], trial.fields["notes"]
                notes += [f"only the first {MOST_LAUNCHES} of its {len(found)} launches are kept"] * (found != launches)
                notes += add_resources(launches, trial.subject) if on_gpu else []
            if on_gpu and config["counters"]:
                with trial.in_phase("counters"):
                    trial.fields |= _counters(launches, config, Path(f"{stem}.ncu-rep"), notes)
        return trial.passed() | {"launches": launches}

    return measure_case(config, size, stem, announce, isolated, run)


def _counters(launches: list[Tree], config: Tree, report: Path, notes: list[str]) -> dict[str, str]:
    try:
        ncu.collect(config, report)
        notes += ncu.add_counters(launches, ncu.read(report))
    except ncu.Unavailable as why:
        notes.append(f"no counters: {why}")
    return {"ncu_report": str(report)} if report.exists() else {}
