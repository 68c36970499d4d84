"""A sweep's cases as a SLURM job array: submit it, and unless asked not to, wait for it."""

import contextlib
import shlex
import shutil

from runner.cluster import scheduler
from runner.cluster.request import Request
from runner.cluster.submission import Submission
from runner.cluster.watch import follow
from runner.errors import UsageError
from runner.execute.isolation import Forked
from runner.execute.vetting import vet
from runner.launch.jobs import as_hydra_config
from runner.launch.sweep import Sweep, Unfinished
from runner.plan.case import Case


class SlurmExecutor:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, hydra = sweep, sweep.master.hydra
        name = hydra.runtime.choices["hydra/launcher"]
        with as_hydra_config(sweep.master):
            self.request = Request.of(name, hydra.launcher)
        self._environment = self.request.environment()
        if sweep.settings["in_process"] or sweep.settings["gpus"] != 1:
            raise UsageError("in_process and gpus are for this machine; on SLURM each task has one GPU")
        if not self.request.wait and (sweep.plan_trial or hydra.sweeper.get("max_batch_size")):
            raise UsageError("hydra.launcher.wait=false submits once, and this sweeper launches its jobs in batches")
        if not shutil.which("sbatch"):
            raise UsageError(f"hydra/launcher={name} needs sbatch, and this machine has none")

    def prepare(self, cases: list[Case]) -> list[Case]:
        with contextlib.closing(Forked(gpu="")) as isolation:
            return vet(isolation, cases, impls_are_here=False)

    def environment(self, case: Case) -> str:
        return self._environment

    def run(self, cases: list[Case]) -> None:
        sweep, collector = self.sweep, self.sweep.collector
        path, tasks = collector.folder.path, self.request.pack(cases, scheduler.array_limit())
        origin = sweep.origin | {"environment": self._environment}
        submission = Submission.submit(path, tasks, list(sweep.cases), origin, self.request, sweep.jobs)
        try:
            job = next(iter(submission.tasks)).partition("_")[0]
            print(f"Submitted job {job}: {len(cases)} cases in {len(tasks)} tasks. Folder: {path}", flush=True)
            if not self.request.wait:
                raise Unfinished(f"Next: python -m runner collect {shlex.quote(str(path))} (or status, cancel)", True)
            if trouble := follow(submission, collector, wait=True):
                raise Unfinished(trouble)
        except KeyboardInterrupt:
            scheduler.cancel(list(submission.tasks))
            print(f"Cancelled job {job}.")
            for record in submission.new_records(collector.folder):
                collector.store(record)
            raise
