"""What a search's processes do with a candidate: compile it, or check and time it against the one oracle."""

import math
import os
import time
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from runner.checking.subject import Subject
from runner.measure import targets
from runner.measure.assemble import trial_of
from runner.measure.device import cap_host_memory, choose_device, is_sound
from runner.measure.rivals import run_together
from runner.measure.spec import Backend, Wrong
from runner.measure.trial import Trial, measuring, verdict
from runner.measure.unchecked import unchecked_workload
from runner.plan.trees import Tree
from runner.records.provenance import loaded_sources
from runner.timing import statistics
from runner.timing.latency import Stopwatch
from runner.tuning.journal import Fields, Knobs

TIMING = "timing"  # the judge says this, and waits until the compilers have been paused
FIRST_SAMPLES, MOST_SAMPLES, SAMPLING_S = 3, 15, 0.25
CLEARLY_SLOW = 1.3  # times the best latency so far


def _with_knobs(backend: Backend, knobs: Knobs) -> Backend:
    return replace(backend, knobs={name: x for name, x in {**backend.knobs, **knobs}.items() if x is not None})


def _does_not_build(error: Exception, device: torch.device) -> Fields:
    """A first call that raises has not compiled or does not fit, unless it ran and faulted the device."""
    traceback.print_exception(error)
    reason = verdict(error, "setup")[1]
    return {"status": "unsupported" if is_sound(device) else "error", "reason": reason, "phase": "setup"}


def compile_candidates(config: Tree, pipe: Connection) -> None:
    """Call each candidate once, which leaves its kernels in the compiler's cache on disk. A pass has no fields."""
    started, device = time.time(), _open(config)
    os.nice(5)  # the judge comes first
    torch.set_num_threads(1)
    backend, workload = targets.backend_of(config["backend"]), None
    while True:
        knobs, fields = pipe.recv(), {}
        try:
            with measuring():
                workload = workload or unchecked_workload(config, backend, device)
                Subject(_with_knobs(backend, knobs), workload).set_up()
        except Exception as error:
            # The judge decides where the inputs failed, and where memory was short, as it is while many compile.
            if workload and verdict(error, "setup")[0] not in ("oom", "wrong"):
                fields = _does_not_build(error, device) | {"sources": loaded_sources(started)}
        if (sound := is_sound(device)) and device.type == "cuda":
            torch.cuda.empty_cache()
        pipe.send((fields, sound))


def judge_candidates(config: Tree, stem: str, pipe: Connection) -> None:
    """Solve the case, and then answer each request: a method of `_Judge`, and its arguments."""
    started, device = time.time(), _open(config)

    def announce(phase: str) -> None:
        if phase == TIMING:
            pipe.send(TIMING)
            pipe.recv()

    with measuring():
        try:
            judge = _Judge(trial_of(config, device, stem, announce))
        except Exception as error:
            traceback.print_exc()
            status, reason = verdict(error, "reference")
            pipe.send(({"status": status, "reason": f"reference: {reason}", "phase": "reference"}, False))
            return
        pipe.send(({}, True))
        while True:
            method, *arguments = pipe.recv()
            found = getattr(judge, method)(*arguments)
            sources = {"sources": loaded_sources(started)}
            found = [fields | sources for fields in found] if isinstance(found, list) else found | sources
            pipe.send((found, is_sound(device)))


def _open(config: Tree) -> torch.device:
    targets.extend_path(config["search_path"])
    if config["device"] == "cpu":
        cap_host_memory()
    return choose_device(config["device"])


class _Judge:
    def __init__(self, base: Trial) -> None:
        self.base, self.workload = base, base.solve()
        self.stopwatch = Stopwatch(base.conditions)

    def _trial(self, knobs: Knobs, **changes: Any) -> Trial:
        fields: Fields = self.base.fields | {"flags": [], "notes": [], "env": {}, "seconds": {}}
        backend = _with_knobs(self.base.backend, knobs)
        return replace(self.base, backend=backend, fields=fields, error_map=None, trace=None, **changes)

    def screen(self, knobs: Knobs, best_us: float) -> Fields:
        """Check a candidate, and time it briefly: a few samples, and more unless those are clearly slow."""
        trial = self._trial(knobs)
        try:
            trial.set_up(self.workload)
            with trial.in_phase("check"):
                trial.subject.check_thoroughly()
            with trial.in_phase(TIMING):
                times = self._samples(trial, FIRST_SAMPLES)
                if min(times) < CLEARLY_SLOW * best_us:
                    affordable = math.floor(SAMPLING_S * 1e6 / min(times))
                    times += self._samples(trial, min(affordable, MOST_SAMPLES - FIRST_SAMPLES))
        except Exception as error:
            if trial.phase == "setup" and not isinstance(error, Wrong):
                return _does_not_build(error, trial.conditions.device)
            traceback.print_exc()
            return trial.failed(error)
        latency = statistics.typical(times)
        figures = {"latency_us": latency.value, "latency_low": latency.low, "latency_high": latency.high}
        return trial.passed() | figures | {"samples": len(times)}

    def _samples(self, trial: Trial, count: int) -> list[float]:
        return self.stopwatch.timer([(trial.subject, turn % 2) for turn in range(count)]) if count else []

    def finals(self, finalists: list[Knobs]) -> list[Fields]:
        """Every check of a plain run, and then samples in turn. No knobs at all stand for the baseline."""
        trials = [self._trial(knobs, announce=lambda phase: None) for knobs in finalists]
        for trial in trials:
            trial.baselines = [other.backend for other, knobs in zip(trials, finalists, strict=True) if not knobs]
        self.workload.started = time.perf_counter()  # the checks may take a share of the time since then
        found = run_together(trials, Exception, self.workload)
        if self.base.conditions.timer == "cupti":  # which is attached by now, and slows every launch
            for fields in found:
                fields |= {"wall_us": None, "baseline_wall_us": None}
                fields["flags"] = [flag for flag in fields["flags"] if flag != "host_bound"]
        return found
