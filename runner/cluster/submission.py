"""One job array of a sweep, as its folder DIR/slurm/N describes it."""

import contextlib
import dataclasses
import io
import json
import os
import shlex
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

from hydra.core.utils import env_override

from runner.cluster import scheduler
from runner.cluster.request import Request
from runner.cluster.task import JOBS, run_task
from runner.errors import RunError, UsageError
from runner.execute.helper import ROOT
from runner.execute.records import lost_record
from runner.launch.collector import Inbox
from runner.launch.jobs import Jobs
from runner.plan.case import Case
from runner.plan.trees import Tree
from runner.records.folder import Folder, as_line, read_records, write_atomically
from runner.records.schema import SCHEMA, Record

INDEX = "submission.json"
USERS_VARIABLES = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS", "SBATCH_")


class Submission:
    def __init__(self, path: Path) -> None:
        self.path = path
        index = json.loads((path / INDEX).read_text())
        self.tasks: dict[str, list[str]] = index["tasks"]  # case ids by job id
        self.sweep_cases: list[str] = index["sweep_cases"]  # with those that a resumed sweep kept
        self.size = sum(map(len, self.tasks.values()))
        self.inbox = Inbox(path / "records")
        self._logs: dict[str, str] = index.get("logs", {})

    @classmethod
    def latest(cls, folder: Path) -> "Submission | None":
        found = [index.parent for index in folder.glob(f"slurm/*/{INDEX}")]
        return cls(max(found, key=lambda path: int(path.name))) if found else None

    @classmethod
    def submit(
        cls, folder: Path, tasks: list[list[Case]], sweep_cases: list[str], origin: Tree, request: Request, jobs: Jobs
    ) -> "Submission":
        """Each task gets its resolved configs in a file, so editing YAML afterwards changes nothing."""
        import cloudpickle

        path = folder.resolve() / "slurm" / str(len(list(folder.glob("slurm/*"))))
        (path / "records").mkdir(parents=True)
        # Between sbatch and the index, Ctrl-C would leave jobs that nothing knows of.
        interrupts: list[int] = []
        usual = {
            n: signal.signal(n, lambda number, _: interrupts.append(number)) for n in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            for number, cases in enumerate(tasks):
                frozen = {
                    "origin": origin,
                    "requeues": request.queue["max_num_timeout"],
                    "cases": [dataclasses.asdict(case) for case in cases],
                }
                write_atomically(path / f"task-{number}.json", [as_line(frozen)])
            (path / JOBS).write_bytes(cloudpickle.dumps(jobs))
            logs = _sbatch(path, len(tasks), request)
            index = {
                "schema": SCHEMA,
                "tasks": {job: [case.id for case in cases] for job, cases in zip(logs, tasks, strict=True)},
                "sweep_cases": sweep_cases,
                "logs": {job: os.path.relpath(log, folder.resolve()) for job, log in logs.items()},
            }
            write_atomically(path / INDEX, [as_line(index)])
        except Exception:
            shutil.rmtree(path if path.name != "0" else path.parent)
            raise
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)
        if interrupts:
            scheduler.cancel(list(logs))
            raise KeyboardInterrupt
        return cls(path)

    def states(self) -> dict[str, scheduler.State]:
        return scheduler.states(list(self.tasks))

    def new_records(self, folder: Folder) -> list[Record]:
        """Those that have appeared since the last call. They replace what `write_off` gave."""
        return self.inbox.take(folder, (name for names in self.tasks.values() for name in names))

    def short_tasks(self, folder: Folder, states: dict[str, scheduler.State]) -> dict[str, list[str]]:
        """The tasks that are over, each with its cases that have no record."""
        stored = {record["id"] for record in read_records(folder.path)}
        missing = {job: [name for name in names if name not in stored] for job, names in self.tasks.items()}
        return {job: names for job, names in missing.items() if names and states[job].is_over}

    def write_off(self, folder: Folder, states: dict[str, scheduler.State]) -> Iterator[Record]:
        """Failed records for the cases whose task is over without them."""
        for job, names in self.short_tasks(folder, states).items():
            file = self.path / f"task-{list(self.tasks).index(job)}.json"
            frozen, state, refusal = json.loads(file.read_text()), states[job].name, file.with_suffix(".refused")
            aside = f", and could not be requeued ({refusal.read_text()})" if refusal.exists() else ""
            for case in (Case(**case) for case in frozen["cases"] if case["id"] in names):
                when = "during" if (self.inbox.path / f"{case.id}.starts").exists() else "before"
                reason = f"job {job} is {state}; it stopped {when} this case{aside}"
                status = "timeout" if state == "TIMEOUT" else "crash"
                log = self._logs.get(job, f"slurm/{self.path.name}/jobs/{job}_0_log.out")
                yield lost_record(case, frozen["origin"], "slurm", status, reason) | {"log": log}


def take_over(folder: Folder) -> None:
    """Before a folder is resumed, its last jobs must be over and their records in."""
    if earlier := Submission.latest(folder.path):
        if shutil.which("squeue") and not all(state.is_over for state in earlier.states().values()):
            raise UsageError(f"{folder.path} still has jobs on SLURM; collect or cancel them first")
        for record in earlier.new_records(folder):
            folder.append(record)


def _sbatch(path: Path, count: int, request: Request) -> dict[str, Path]:
    """Each task's job id and log."""
    import submitit

    parameters = request.sbatch_parameters()
    find_runner = f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(str(ROOT))}'
    parameters["setup"] = [*parameters.get("setup", []), find_runner]
    # Inside an allocation, its variables would pass to the new jobs. A user's own settings must stay.
    own = {name: value for name, value in os.environ.items() if name.startswith(USERS_VARIABLES)}
    try:
        executor = submitit.SlurmExecutor(request.queue["submitit_folder"] or path / "jobs")
        executor.update_parameters(**parameters)
        # submitit would print a refusal too.
        with submitit.helpers.clean_env(), env_override(own), contextlib.redirect_stderr(io.StringIO()):
            jobs = executor.map_array(run_task, [str(path / f"task-{number}.json") for number in range(count)])
    except RuntimeError as error:
        refusal = " ".join(line.removeprefix("sbatch: error: ") for line in str(error).strip().splitlines())
        raise (RunError if "contact" in refusal else UsageError)(f"SLURM refused the sweep: {refusal}") from None
    return {job.job_id: job.paths.stdout for job in jobs}
