"""Cases through a launcher that is not ours, such as submitit_local or joblib.

Such a launcher asks its config loader for each job's config, and calls the task function wherever it likes. The
loader here answers with cases that were frozen into files, and the task function leaves its record in an inbox.
"""

import contextlib
import os
import pickle
import shutil
import socket
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.types import HydraContext
from omegaconf import DictConfig

from runner.errors import RunError, UsageError, one_line
from runner.execute.device import Device, locked
from runner.execute.helper import ROOT
from runner.execute.isolation import Forked
from runner.execute.records import lost_record
from runner.execute.vetting import vet
from runner.execute.worker import Site, Worker
from runner.launch.collector import Inbox
from runner.launch.jobs import Jobs, job_result
from runner.launch.local import choose_gpus, visible_gpus
from runner.launch.sweep import CASE_ID, Sweep
from runner.plan.case import Case
from runner.plan.trees import Tree
from runner.records.provenance import digest

BATCH = 32  # submitit_local starts all the jobs of a batch at once


@dataclass(frozen=True)
class Frozen:
    case: Case
    jobs: Jobs
    folder: Path
    origin: Tree
    host: str
    gpu: str | None  # on that host. submitit_local would hide every GPU


@dataclass(frozen=True)
class FrozenLoader:
    """As much of Hydra's ConfigLoader as a launcher uses."""

    path: Path

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        file = self.path / f"{sweep_overrides[-1].removeprefix(CASE_ID)}.pickle"
        frozen: Frozen = pickle.loads(file.read_bytes())
        config = frozen.jobs.config(frozen.case)
        config.frozen = str(file)
        return config


class OtherExecutor:
    def __init__(self, sweep: Sweep) -> None:
        if sweep.settings["in_process"]:
            raise UsageError("in_process=true runs in this process, so it cannot have a launcher")
        self.sweep, self.gpus = sweep, choose_gpus(sweep.settings["gpus"], sweep.plan.cases)
        self.gpus = [gpu or next(iter(visible_gpus()), None) for gpu in self.gpus]
        self.device = Device(sweep.enter_context(contextlib.closing(Forked(self.gpus[0]))))

    def prepare(self, cases: list[Case]) -> list[Case]:
        cases = vet(self.device.isolation, cases)
        self.device.examine(cases, ceilings=False)
        return cases

    def environment(self, case: Case) -> str:
        return self.device.environment(case)

    def run(self, cases: list[Case]) -> None:
        size = self.sweep.master.hydra.sweeper.get("max_batch_size") or BATCH
        for start in range(0, len(cases), size):
            inbox = Inbox(Path(tempfile.mkdtemp(prefix=".jobs-", dir=self.sweep.collector.folder.path.resolve())))
            self._run(cases[start : start + size], inbox)
            shutil.rmtree(inbox.path, ignore_errors=True)

    def _run(self, cases: list[Case], inbox: Inbox) -> None:
        sweep, collector = self.sweep, self.sweep.collector
        for case in cases:
            gpu = self.gpus[case.group % len(self.gpus)]
            frozen = Frozen(case, Jobs(sweep.master), inbox.path.parent, sweep.origin, socket.gethostname(), gpu)
            (inbox.path / f"{case.id}.pickle").write_bytes(pickle.dumps(frozen))

        def gather() -> None:
            for record in inbox.take(collector.folder, [case.id for case in cases]):
                collector.add(record)

        def watch() -> None:
            with contextlib.suppress(RunError):  # the last `gather` will meet it again
                while not is_over.wait(0.2):
                    gather()

        is_over, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            trouble = self._launch(cases, inbox)
        finally:
            is_over.set()
            watcher.join()
            inbox.refresh()
            gather()
        for case in (case for case in cases if case.id not in inbox.ids()):
            collector.add(lost_record(case, sweep.origin, "launcher", "crash", trouble))

    def _launch(self, cases: list[Case], inbox: Inbox) -> str:
        """Gives what to say of a job that left no record. When one job dies, a launcher gives up on the others."""
        jobs = self.sweep.jobs
        assert jobs.task_function is not None
        loader: Any = FrozenLoader(inbox.path)
        launcher = Plugins.instance().instantiate_launcher(
            HydraContext(loader, jobs.callbacks), jobs.task_function, self.sweep.master
        )
        ours = set(psutil.Process().children(recursive=True))
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        try:
            with env_override({"PYTHONPATH": path}):
                launcher.launch([[*case.overrides, CASE_ID + case.id] for case in cases], cases[0].number)
        except BaseException as error:
            for process in set(psutil.Process().children(recursive=True)) - ours:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            if not isinstance(error, Exception):
                raise
            return f"a job of its batch ended in {one_line(error)}"
        return "its job ended without a record"


def run_frozen(config: DictConfig) -> float:
    """The task function, in a process of such a launcher's."""
    file = Path(config.frozen)
    frozen: Frozen = pickle.loads(file.read_bytes())
    case, host = frozen.case, socket.gethostname()
    gpu = (
        frozen.gpu
        if host == frozen.host and "CUDA_VISIBLE_DEVICES" not in frozen.jobs.master.hydra.job.env_set
        else None
    )
    # Jobs on one device take turns, from before they import torch.
    turn = file.with_name(f".{digest([host, gpu or visible_gpus()[:1]])}.lock")
    with locked(turn), contextlib.closing(Forked(gpu)) as isolation:
        device = Device(isolation)
        try:
            device.examine([case])
            record = Worker(device, Site(frozen.folder, frozen.origin, frozen.jobs.config)).run(case)
        except (UsageError, RunError) as error:
            record = lost_record(case, frozen.origin, "launcher", "error", str(error))
    Inbox(file.parent).put(record)
    return job_result(record)
