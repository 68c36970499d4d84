"""One job array of a sweep, as its folder DIR/slurm/N describes it."""

import contextlib
import dataclasses
import io
import json
import shlex
import shutil
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.cluster import scheduler
from runner.cluster.request import Request
from runner.cluster.task import failure, run_task
from runner.errors import RunError, UsageError
from runner.execute.helper import ROOT
from runner.plan.case import Case
from runner.plan.trees import Tree
from runner.records.folder import Folder, as_line, read_records, write_atomically
from runner.records.schema import SCHEMA, Record

INDEX = "submission.json"


class Submission:
    def __init__(self, path: Path) -> None:
        self.path = path
        index = json.loads((path / INDEX).read_text())
        self.tasks: dict[str, list[str]] = index["tasks"]  # case ids by job id
        self.sweep_cases: list[str] = index["sweep_cases"]  # with those that a resumed sweep kept
        self.size = sum(map(len, self.tasks.values()))
        self._collected: set[str] = set()

    @classmethod
    def latest(cls, folder: Path) -> "Submission | None":
        found = [index.parent for index in folder.glob(f"slurm/*/{INDEX}")]
        return cls(max(found, key=lambda path: int(path.name))) if found else None

    @classmethod
    def submit(
        cls, folder: Path, tasks: list[list[Case]], sweep_cases: Sequence[Case], origin: Tree, request: Request
    ) -> "Submission":
        """Each task gets its resolved configs in a file, so editing YAML afterwards changes nothing."""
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
            jobs = _sbatch(path, len(tasks), request)
            index = {
                "schema": SCHEMA,
                "tasks": {job: [case.id for case in cases] for job, cases in zip(jobs, tasks, strict=True)},
                "sweep_cases": [case.id for case in sweep_cases],
            }
            write_atomically(path / INDEX, [as_line(index)])
        except Exception:
            shutil.rmtree(path if path.name != "0" else path.parent)
            raise
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)
        if interrupts:
            scheduler.cancel(jobs)
            raise KeyboardInterrupt
        return cls(path)

    def states(self) -> dict[str, scheduler.State]:
        return scheduler.states(list(self.tasks))

    def finished(self) -> set[str]:
        return {file.stem for file in (self.path / "records").glob("[!.]*.json")}

    def collect(self, folder: Folder) -> Iterator[Record]:
        """Move new record files into results.jsonl, each once. They replace what `write_off` stored."""
        if fresh := self.finished() - self._collected:
            stored = {r["id"]: (r["phase"], r["finished"]) for r in read_records(folder.path) if r["id"] in fresh}

            def is_due(record: Record) -> bool:
                if record["id"] not in stored:
                    return True
                phase, finished = stored[record["id"]]
                return phase == "slurm" and finished != record["finished"]

            names = (name for names in self.tasks.values() for name in names if name in fresh)
            files = (self.path / "records" / f"{name}.json" for name in names)
            records = [record for file in files if is_due(record := json.loads(file.read_text()))]
            if replaced := {record["id"] for record in records} & stored.keys():
                folder.supersede(replaced)
            for record in records:
                folder.append(record)
                yield record
            self._collected |= fresh

    def write_off(self, folder: Folder, states: dict[str, scheduler.State]) -> Iterator[Record]:
        """Failed records for the cases whose task is over without them."""
        stored = {record["id"] for record in read_records(folder.path)}
        for number, (job, names) in enumerate(self.tasks.items()):
            if not states[job].is_over or stored.issuperset(names):
                continue
            frozen = json.loads((self.path / f"task-{number}.json").read_text())
            status = "timeout" if states[job].name == "TIMEOUT" else "crash"
            for case in (case for case in frozen["cases"] if case["id"] not in stored):
                when = "during" if (self.path / "records" / f"{case['id']}.starts").exists() else "before"
                reason = f"job {job} is {states[job].name}; it stopped {when} this case"
                record = failure(case["head"], case["id"], frozen["origin"], status, reason)
                record["log"] = f"slurm/{self.path.name}/jobs/{job}_0_log.out"
                folder.append(record)
                yield record


def take_over(folder: Folder) -> None:
    """Before a folder is resumed, its last jobs must be over and their records in."""
    if earlier := Submission.latest(folder.path):
        if shutil.which("squeue") and not all(state.is_over for state in earlier.states().values()):
            raise UsageError(f"{folder.path} still has jobs on SLURM; collect or cancel them first")
        list(earlier.collect(folder))


def _sbatch(path: Path, count: int, request: Request) -> list[str]:
    import submitit

    parameters = request.sbatch_parameters()
    find_runner = f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(str(ROOT))}'
    parameters["setup"] = [*parameters.get("setup", []), find_runner]
    try:
        executor = submitit.SlurmExecutor(path / "jobs")
        executor.update_parameters(**parameters)
        with contextlib.redirect_stderr(io.StringIO()):  # submitit would print the refusal too
            jobs = executor.map_array(run_task, [str(path / f"task-{number}.json") for number in range(count)])
    except RuntimeError as error:
        refusal = " ".join(line.removeprefix("sbatch: error: ") for line in str(error).strip().splitlines())
        raise (RunError if "contact" in refusal else UsageError)(f"SLURM refused the sweep: {refusal}") from None
    return [job.job_id for job in jobs]
