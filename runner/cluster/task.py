"""What one array task does on its node: its frozen cases, less those that already have a record file."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

from runner.cluster import scheduler
from runner.errors import RunError, UsageError
from runner.execute.isolation import Forked
from runner.execute.station import Station
from runner.plan.case import Case
from runner.plan.trees import Tree
from runner.records.folder import as_line, write_atomically
from runner.records.schema import Record, new_record

GRACE_S = 2  # SLURM signals a job's processes one after another
MOST_STARTS = 4


class _Stopped(BaseException):
    pass


def failure(head: Tree, name: str, origin: Tree, status: str, reason: str) -> Record:
    """The record of a case that its task could not finish."""
    env = {key: origin[key] for key in ("commit", "dirty")}
    fields = {"id": name, "sweep": origin["sweep"], "env": env, "status": status, "reason": f"slurm: {reason}"}
    return new_record(head, fields, {"phase": "slurm"})


def _count(path: Path) -> int:
    """One more than the last time, across requeues."""
    with path.open("a") as file:
        file.write(".")
        return file.tell()


def run_task(file: str) -> None:
    path = Path(file)
    frozen = json.loads(path.read_text())
    records = path.parent / "records"
    cases = [Case(**case) for case in frozen["cases"] if not (records / f"{case['id']}.json").exists()]

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Stopped

    def requeue(*_: object) -> None:
        """The warning of a time limit and that of a preemption look alike, and both deserve another go."""
        if _count(path.with_suffix(".requeues")) <= frozen["requeues"]:
            with contextlib.suppress(RunError):
                scheduler.requeue(_job_name())

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGUSR2, requeue)
    try:
        if cases:
            _run(cases, records, frozen["origin"])
    except _Stopped:
        time.sleep(GRACE_S)  # a preemption's warning may follow
        raise SystemExit(1) from None


def _run(cases: list[Case], records: Path, origin: Tree) -> None:
    folder = records.parents[2]
    with contextlib.closing(Forked()) as isolation:
        station: Station | None = None
        try:
            station, trouble = Station(isolation, cases), ""
        except (UsageError, RunError) as error:
            trouble = str(error)
        for case in cases:
            if station is None:
                record = failure(case.head, case.id, origin, "error", trouble)
            elif _count(records / f"{case.id}.starts") > MOST_STARTS:
                record = failure(case.head, case.id, origin, "crash", f"its task ended under it {MOST_STARTS} times")
            else:
                record = station.run(case, folder, origin)
            if record["status"] in ("crash", "error"):  # perhaps only because the task is being stopped
                time.sleep(GRACE_S if station else 0)
            record["env"]["slurm_job"] = _job_name()
            write_atomically(records / f"{case.id}.json", [as_line(record)])


def _job_name() -> str:
    array, index = (os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
    return f"{array}_{index}" if array else os.environ["SLURM_JOB_ID"]
