"""What one array task does on its node: its frozen cases, less those that already have a record file."""

import contextlib
import json
import os
import pickle
import signal
import sys
import time
from functools import partial
from pathlib import Path

from runner.cluster import scheduler
from runner.errors import RunError, UsageError
from runner.execute.ahead import worker_count
from runner.execute.device import Device
from runner.execute.isolation import Forked
from runner.execute.records import lost_record
from runner.execute.worker import Site, Worker
from runner.launch.collector import Inbox
from runner.launch.jobs import Jobs
from runner.plan.case import Case
from runner.plan.trees import Tree
from runner.records.folder import write_atomically
from runner.records.schema import FINE, Record

GRACE_S = 2  # SLURM signals a job's processes one after another
MOST_STARTS = 4
CASE_FAILED = 3  # the exit code of a task that wrote every record, where one is a failure
JOBS = "jobs.pickle"


class _Stopped(BaseException):
    pass


def _count(path: Path) -> int:
    """One more than the last time, across requeues."""
    with path.open("a") as file:
        file.write(".")
        return file.tell()


def run_task(file: str) -> None:
    path = Path(file)
    frozen = json.loads(path.read_text())
    inbox = Inbox(path.parent / "records")
    cases = [Case(**case) for case in frozen["cases"]]

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Stopped

    def requeue(*_: object) -> None:
        """The warning of a time limit and that of a preemption look alike, and both deserve another go."""
        if _count(path.with_suffix(".requeues")) <= frozen["requeues"]:
            try:
                scheduler.requeue(_job_name())
            except RunError as error:
                write_atomically(path.with_suffix(".refused"), [str(error)])

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGUSR2, requeue)
    try:
        finished = inbox.ids()
        if pending := [case for case in cases if case.id not in finished]:
            _run(pending, inbox, frozen["origin"])
    except _Stopped:
        time.sleep(GRACE_S)  # a preemption's warning may follow
        raise SystemExit(1) from None
    if any(inbox.read(case.id)["status"] not in FINE for case in cases):
        raise SystemExit(CASE_FAILED)  # for afterok, and for mail on failure


def _run(cases: list[Case], inbox: Inbox, origin: Tree) -> None:
    sys.path += cases[0].config["search_path"]  # for callbacks
    file = inbox.path.with_name(JOBS)  # a task that an earlier release queued has none
    jobs: Jobs | None = pickle.loads(file.read_bytes()) if file.exists() else None
    site = Site(inbox.path.parents[2], origin, jobs.config if jobs else lambda case: None)

    def store(record: Record) -> Record:
        record["env"]["slurm_job"] = _job_name()
        inbox.put(record)
        return record

    def run(case: Case) -> Record:
        if _count(inbox.path / f"{case.id}.starts") > MOST_STARTS:
            return store(lost_record(case, origin, "slurm", "crash", f"its task ended under it {MOST_STARTS} times"))
        record = worker.run(case)
        if record["status"] in ("crash", "error"):  # perhaps only because the task is being stopped
            time.sleep(GRACE_S)
        return store(record)

    with contextlib.closing(Forked()) as isolation:
        worker = Worker(device := Device(isolation), site, worker_count(jobs.master.compile_workers if jobs else 0))
        try:
            device.examine(cases)
        except (UsageError, RunError) as error:
            for case in cases:
                store(lost_record(case, origin, "slurm", "error", str(error)))
            return
        for case in worker.in_ready_order(cases):
            if jobs:
                jobs.run(case, partial(run, case))
            else:
                run(case)


def _job_name() -> str:
    array, index = (os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
    return f"{array}_{index}" if array else os.environ["SLURM_JOB_ID"]
