"""A sweep on SLURM: submitting and waiting, and the commands `status`, `collect` and `cancel`."""

import contextlib
import shutil
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from runner.cluster import scheduler
from runner.cluster.request import Request
from runner.cluster.submission import Submission, take_over
from runner.cluster.watch import Stuck, Watch, census
from runner.commands.parser import Parser
from runner.errors import UsageError
from runner.execute.isolation import Forked
from runner.execute.resume import pending_cases
from runner.execute.vetting import vet
from runner.plan.expand import Plan
from runner.plan.trees import Tree
from runner.present.progress import Progress
from runner.present.summary import summarize
from runner.records import provenance
from runner.records.folder import Folder, read_manifest
from runner.records.schema import Record
from runner.tracking.account import choose_mode
from runner.tracking.publisher import Publisher


def submit_plan(plan: Plan, request: Request) -> int:
    settings = plan.settings
    if settings["in_process"] or settings["gpus"] != 1:
        raise UsageError("in_process and gpus are for this machine; on SLURM each task has one GPU")
    if not shutil.which("sbatch"):
        raise UsageError("hydra/launcher=slurm needs sbatch, and this machine has none")
    choose_mode(settings["wandb"]["mode"])
    Folder.check(settings["out"], settings["resume"])
    with contextlib.closing(Forked(gpu="")) as isolation:
        cases = vet(isolation, plan.cases, impls_are_here=False)
    with contextlib.closing(Folder.for_sweep(settings, plan.breakdown)) as folder:
        take_over(folder)
        origin: Tree = {"sweep": folder.sweep, "environment": request.environment()} | provenance.commit()
        pending = pending_cases(folder, cases, lambda case: origin["environment"])
        if not pending:
            return summarize(folder.path, (case.id for case in cases))
        tasks = request.pack(pending, scheduler.array_limit())
        submission = Submission.submit(folder.path, tasks, cases, origin, request)
        try:
            job = next(iter(submission.tasks)).partition("_")[0]
            print(f"Submitted job {job}: {len(pending)} cases in {len(tasks)} tasks. Folder: {folder.path}", flush=True)
            if request.wait:
                return _gather(folder, submission, wait=True)
        except KeyboardInterrupt:
            scheduler.cancel(list(submission.tasks))
            list(submission.collect(folder))
            summarize(folder.path, submission.sweep_cases)
            print(f"Cancelled the jobs. To go on, add resume=true out={folder.path}", file=sys.stderr)
            raise
    print(f"Next: python -m runner status|collect|cancel {folder.path}")
    return 0


def _gather(folder: Folder, submission: Submission, wait: bool) -> int:
    with (
        Progress(submission.size) as progress,
        Publisher(folder.path, read_manifest(folder.path)["wandb"]) as publisher,
    ):

        def announce(records: Iterable[Record]) -> None:
            for record in records:
                progress.finish(record)
                publisher.send(record)

        watch = Watch(submission)
        try:
            while True:
                states = watch.poll()
                if (watch.is_over or not wait) and len(submission.finished()) < submission.size:
                    time.sleep(3)  # a shared file system may lag, and a preempted task may come back
                    states = watch.poll()
                announce(submission.collect(folder))
                progress.show(census(states))
                if watch.is_over or not wait:
                    break
                watch.pause()
            announce(submission.write_off(folder, states))
        except (scheduler.Unreachable, Stuck) as error:
            announce(submission.collect(folder))
            print(f"{error}. The jobs are left as they are: python -m runner status {folder.path}", file=sys.stderr)
        farewell = publisher.finish()
    code = summarize(folder.path, submission.sweep_cases)
    if farewell:
        print(farewell)
    return code


def _parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.add_argument("folder", metavar="DIR", type=Path)
    return parser


def _submitted(folder: Path) -> Submission:
    if not (submission := Submission.latest(folder)):
        raise UsageError(f"{folder} holds no sweep that was submitted to SLURM")
    return submission


def status(arguments: list[str]) -> int:
    submission = _submitted(_parser("status", "How far a submitted sweep has come.").read(arguments).folder)
    print(f"cases: {len(submission.finished())} of {submission.size} finished")
    print(f"tasks: {census(submission.states())}")
    return 0


def collect(arguments: list[str]) -> int:
    parser = _parser("collect", "Gather a submitted sweep's finished cases, log them, and show the table.")
    parser.add_argument("--wait", action="store_true", help="until every task is over")
    options = parser.read(arguments)
    submission = _submitted(options.folder)
    with contextlib.closing(Folder(options.folder)) as folder:
        folder.mend()
        return _gather(folder, submission, options.wait)


def cancel(arguments: list[str]) -> int:
    path = _parser("cancel", "Cancel a submitted sweep's jobs. Finished cases are kept.").read(arguments).folder
    submission = _submitted(path)
    scheduler.cancel(list(submission.tasks))
    print(f"Cancelled. `python -m runner collect {path}` gathers the {len(submission.finished())} finished cases.")
    return 0
