"""A sweep while it runs: which cases it has met, and its folder and collector. The plugins find it in CURRENT."""

import contextlib
import dataclasses
import math
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Protocol

from omegaconf import DictConfig, OmegaConf

from runner.cluster.submission import take_over
from runner.errors import RunError
from runner.execute.resume import pending_cases
from runner.launch.collector import Collector
from runner.launch.jobs import Jobs, latency
from runner.plan.case import Case
from runner.plan.expand import Plan
from runner.plan.trees import Tree, plain
from runner.present.progress import Progress
from runner.present.summary import summarize
from runner.present.tuning import print_unfinished
from runner.records import provenance
from runner.records.folder import Folder, read_records, write_atomically
from runner.records.schema import blank, title
from runner.records.winners import save_winners
from runner.tracking.account import check_settings
from runner.tuning.journal import best_so_far

CURRENT: ContextVar["Sweep"] = ContextVar("sweep")
CASE_ID = "hydra.job.id="  # the last override of a planned job


class Executor(Protocol):
    """What a launcher does with cases."""

    def prepare(self, cases: list[Case]) -> list[Case]:
        """Refuse what cannot work, before anything is written."""

    def environment(self, case: Case) -> str:
        """A digest of where the case would run, for resuming."""

    def run(self, cases: list[Case]) -> None:
        """Hand each case's record to the sweep's collector."""


class Unfinished(Exception):
    """The sweep ends here, with cases still to run. The message says how to go on."""

    def __init__(self, message: str, as_asked: bool = False) -> None:
        super().__init__(message)
        self.as_asked = as_asked


class Sweep(contextlib.ExitStack):
    def __init__(self, plan: Plan, master: DictConfig, plan_trial: Callable[[Sequence[str]], Case] | None) -> None:
        """`plan_trial` is given where a search, such as Optuna's, chooses the cases."""
        super().__init__()
        self.plan, self.master, self.plan_trial = plan, master, plan_trial
        self.settings: Tree = {key: plain(master)[key] for key in (*plan.settings, "stamp")}
        self.jobs = Jobs(master)
        self.cases = {} if plan_trial else {case.id: case for case in plan.cases}
        self._launched: set[str] = set()
        self._kept = 0
        provenance.harness_digest()  # as it is now, before any child has loaded it
        check_settings(self.settings["wandb"])
        Folder.check(self.settings["out"], self.settings["resume"])
        self.jobs.config(plan.cases[0])
        self.progress = self.enter_context(Progress(len(self.cases), animated=not self.settings["in_process"]))
        self.callback(CURRENT.reset, CURRENT.set(self))

    @cached_property
    def collector(self) -> Collector:
        """The first use makes the folder."""
        folder = Folder.for_sweep(self.settings, self.plan.breakdown)
        self.callback(folder.close)
        take_over(folder)
        if not self.jobs.is_one_job:
            self._save_master()
        return self.enter_context(Collector(folder, self.progress))

    def _save_master(self) -> None:
        path = Path(self.master.hydra.sweep.dir, "multirun.yaml")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, [OmegaConf.to_yaml(self.master)])
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror}") from None

    @cached_property
    def origin(self) -> Tree:
        return {"sweep": self.collector.folder.sweep} | provenance.commit()

    def case_of(self, overrides: Sequence[str]) -> Case:
        """The case that a sweeper means by a job's overrides."""
        if not self.plan_trial:
            return self.cases[overrides[-1].removeprefix(CASE_ID)]
        case = self.plan_trial(overrides)
        return self.cases.setdefault(case.id, case)

    def admit(self, executor: Executor, cases: Sequence[Case]) -> list[Case]:
        """Those of the cases that have to run. A search may ask for a case twice, and it still runs once."""
        numbers = {name: number for number, name in enumerate(self.cases)}
        new = {case.id: dataclasses.replace(case, number=numbers[case.id]) for case in cases}
        if not (ready := [case for case in new.values() if case.id not in self._launched]):
            return []
        ready = executor.prepare(ready)
        pending = pending_cases(self.collector.folder, ready, executor.environment)
        self._launched |= new.keys()
        self._kept += len(ready) - len(pending)
        self.progress.expect(len(self.cases))
        self.progress.skip(len(ready) - len(pending))
        return pending

    def latencies(self, cases: Sequence[Case]) -> list[float]:
        found = {record["id"]: latency(record) for record in read_records(self.collector.folder.path)}
        return [found.get(case.id, math.inf) for case in cases]

    def show(self, cases: list[Case], phase: str) -> None:
        names = list(dict.fromkeys(f"{case.head['kernel']} {case.head['backend']}" for case in cases))
        subject = title(blank() | cases[0].head) if len(cases) == 1 else ", ".join(names[:4]) + ", …" * (len(names) > 4)
        is_long = phase == "compiling" or cases[0].head.get("task") == "tune"
        self.progress.show(f"{subject}: {'compiling' if phase == 'setup' else phase}", is_long)

    def run(self, launch: Callable[[], None]) -> int:
        """Gives the exit code."""
        try:
            launch()
        except Unfinished as stop:
            print(stop, file=sys.stdout if stop.as_asked else sys.stderr)
            if stop.as_asked:
                return 0
        except KeyboardInterrupt:
            if "collector" in vars(self):
                folder = self.collector.folder.path
                self.close()
                summarize(folder, self.cases)
                _keep_best_so_far(folder, self.cases.values())
                print(f"Interrupted. To go on, add resume=true {out_word(folder)}", file=sys.stderr)
            raise
        remarks = [f"{self._kept} kept from before, {len(self._launched) - self._kept} run now"] * bool(self._kept)
        unchecked = (case for case in self.cases.values() if not case.head.keys() & {"task", "problem"})
        if impl := next((case for case in unchecked if case.head["impl"]), None):
            remarks.append(f"One shape shows little. For the operator's edges: {_check_command(impl)}")
        return self.collector.finish(self.cases, remarks)


def _keep_best_so_far(folder: Path, cases: Iterable[Case]) -> None:
    """Of the searches that were under way."""
    finished = {record["id"] for record in read_records(folder)}
    searches = (case for case in cases if case.head.get("task") == "tune" and case.id not in finished)
    if entries := [entry for case in searches if (entry := best_so_far(folder / "cases" / case.id))]:
        save_winners(folder, entries)
        print_unfinished(folder, entries)


def out_word(folder: Path) -> str:
    return shlex.quote(f"out={folder}")


def _check_command(case: Case) -> str:
    """Without the case's sizes and dtype, which `check` varies by itself."""
    fixed = {
        word for word in case.overrides if not word.lstrip("+").startswith(("kernel=", "impl=", "backend.", "mode="))
    }
    words = [word for word in shlex.split(case.head["command"])[3:] if word not in fixed]
    return shlex.join(["python", "-m", "runner", "check", *words])
