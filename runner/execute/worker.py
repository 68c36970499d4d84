"""One device, turning cases into records one at a time."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.execute.ahead import CompileAhead, compiles_ahead
from runner.execute.baselines import Baselines
from runner.execute.device import Device
from runner.execute.isolation import Forked, Outcome, Task
from runner.execute.records import measured_record
from runner.execute.tasks import AHEAD, OPENING
from runner.plan.case import Case
from runner.plan.trees import Tree, merge
from runner.records.schema import Record
from runner.records.winners import device_name, key_of

SHARED_PHASES = (OPENING, "reference")  # nothing is timed or tuned in these, so others may go on compiling


@dataclass(frozen=True)
class Site:
    """Where a worker's cases belong."""

    folder: Path  # the sweep's, as an absolute path. Logs go in its `cases`
    origin: Tree  # the sweep's name and commit
    job: Callable[[Case], Any] = lambda case: None  # the config of the case's Hydra job, for its child to enter
    show: Callable[[list[Case], str], None] = lambda cases, phase: None


class Worker:
    def __init__(self, device: Device, site: Site, compile_workers: int = 0) -> None:
        self.isolation, self.device, self.site = device.isolation, device, site
        self._compile_workers = compile_workers if isinstance(self.isolation, Forked) else 0
        self._baselines = Baselines(device)
        self._ahead = CompileAhead(0, 0, self._early, self._start_early)

    def in_ready_order(self, cases: Sequence[Case]) -> Iterator[Case]:
        """The order in which to `run` them, with the later ones compiling meanwhile."""
        facts = [self.device.facts(case) for case in cases]
        workers = 0 if any(seen.get("exclusive") for seen in facts) else self._compile_workers
        memory = min((seen.get("gpu_bytes", math.inf) for seen in facts), default=0)
        self._ahead = CompileAhead(workers, memory, self._early, self._start_early)
        return self._ahead.in_ready_order(cases, lambda waited: self.site.show(waited, "compiling"))

    def run(self, case: Case) -> Record:
        if reason := self.device.obstacle(case.config["backend"], case):
            fields: Record = {"status": "unsupported", "reason": reason, "seconds": {"total": 0.0}}
        else:
            with self.device.turn(case):
                started = time.perf_counter()
                fields = self._measure(case)
                fields["seconds"] = fields.get("seconds", {}) | {"total": time.perf_counter() - started}
        return measured_record(case, fields, self.device, self.site.origin)

    def _early(self, case: Case) -> list[Tree]:
        if self.device.obstacle(case.config["backend"], case) or "space" in case.config:  # a space has its own workers
            return []
        own, baselines = self._backend(case), self._baselines.usable(case)[0][: self.device.timer(case) != "none"]
        nodes = [own, *(node for node in baselines if node != own)]
        on_gpu = self.device.facts(case)["device"] == "cuda"
        return [node for node in nodes if compiles_ahead(node) or (on_gpu and node["requires"])]

    def _start_early(self, case: Case) -> Task:
        assert isinstance(self.isolation, Forked)
        backends = [node | {"compile_ahead": compiles_ahead(node)} for node in self._early(case)]
        arguments = {"config": self._settled(case), "backends": backends, "job": self.site.job(case)}
        return self.isolation.start("ahead", arguments, case.config["timeout"], self._new_log(case))

    def _backend(self, case: Case) -> Tree:
        return merge(case.config["backend"], {"knobs": self.device.winner(case) or {}})

    def _settled(self, case: Case) -> Tree:
        """The config, with all that depends on the device."""
        facts, baselines = self.device.facts(case), self._baselines.usable(case)[0]
        config: Tree = case.config | {
            "device": facts["device"],
            "timer": self.device.timer(case),
            "baselines": baselines,
        }
        if config.get("task") == "tune":
            key = {"device": device_name(facts)} | key_of(case.head)
            config["space"] = config["space"] | {
                "facts": facts,
                "environment": self.device.environment(case),
                "key": key,
            }
        return config | {"backend": self._backend(case)}

    def _stem(self, case: Case) -> Path:
        return self.site.folder / "cases" / case.id

    def _new_log(self, case: Case) -> str:
        log = Path(f"{self._stem(case)}.log")
        with contextlib.suppress(OSError):  # a full disk is reported when the record is stored
            Path(f"{self._stem(case)}.png").unlink(missing_ok=True)
            log.write_text(f"$ {case.head['command']}\n")
        return str(log)

    def _measure(self, case: Case) -> Record:
        early = self._ahead.take(case)
        log = f"{self._stem(case)}.log" if early else self._new_log(case)
        while True:
            notes = self._baselines.usable(case)[1]
            fields = _fields(outcome := self._attempt(case, early, log))
            # It runs again if those that wait took the memory, or if the baseline took the process down.
            is_short = fields.pop("short_of_memory", False) or fields["status"] == "oom"
            if not ((is_short and self._ahead.abandon()) or self._baselines.take_blame(case, outcome)):
                break
            early = None
        for key in ("error_map", "trace", "ncu_report"):
            if fields.get(key):
                fields[key] = str(Path(fields[key]).relative_to(self.site.folder))
        if early:
            _add_compile_times(fields, early)
        return fields | {"notes": notes + fields.get("notes", []), "log": f"cases/{case.id}.log"}

    def _attempt(self, case: Case, early: Task | None, log: str) -> Outcome:
        def announce(phase: str) -> int | None:
            self.site.show([case], phase)
            return None if phase in SHARED_PHASES or self.device.timer(case) == "none" else self._ahead.pause()

        if early and early.outcome:
            return early.outcome
        arguments = {"config": self._settled(case), "size": case.size, "stem": str(self._stem(case))}
        try:
            if early:
                early.order("answer", arguments)
                return early.finish(announce)
            arguments["job"] = self.site.job(case)
            return self.isolation.run("case", arguments, case.config["timeout"], log, announce)
        finally:
            self._ahead.resume()


def _fields(outcome: Outcome) -> Record:
    if outcome.kind == "result":
        return {key: value for key, value in outcome.value.items() if key != "failure"}
    return {"status": outcome.kind, "reason": f"{outcome.phase}: {outcome.value}", "phase": outcome.phase}


def _add_compile_times(fields: Record, task: Task) -> None:
    """Set-up time includes what was done ahead of the turn."""
    lasted = {phase: end - start for (phase, start), (_, end) in itertools.pairwise(task.began.items())}
    for key, phase in (("setup_s", "setup"), ("baseline_setup_s", f"baseline {fields.get('baseline')}")):
        if fields.get(key) and phase + AHEAD in lasted:
            fields[key] += lasted[phase + AHEAD]
