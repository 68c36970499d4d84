"""The commands for a sweep that was submitted to SLURM: `status`, `collect` and `cancel`."""

import contextlib
import shlex
import sys
from pathlib import Path

from runner.cluster import scheduler
from runner.cluster.submission import Submission
from runner.cluster.watch import census, follow
from runner.commands.parser import Parser
from runner.errors import UsageError
from runner.launch.collector import Collector
from runner.present.progress import Progress
from runner.records.folder import Folder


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
    print(f"cases: {len(submission.inbox.ids())} of {submission.size} finished")
    print(f"tasks: {census(submission.states())}")
    return 0


def collect(arguments: list[str]) -> int:
    parser = _parser("collect", "Gather a submitted sweep's finished cases, log them, and show the table.")
    parser.add_argument("--wait", action="store_true", help="until every task is over")
    options = parser.read(arguments)
    submission = _submitted(options.folder)
    with contextlib.closing(Folder(options.folder)) as folder:
        folder.mend()
        with Progress(submission.size) as progress, Collector(folder, progress) as collector:
            if trouble := follow(submission, collector, options.wait):
                print(trouble, file=sys.stderr)
            return collector.finish(submission.sweep_cases)


def cancel(arguments: list[str]) -> int:
    path = _parser("cancel", "Cancel a submitted sweep's jobs. Finished cases are kept.").read(arguments).folder
    submission = _submitted(path)
    scheduler.cancel(list(submission.tasks))
    command = f"python -m runner collect {shlex.quote(str(path))}"
    print(f"Cancelled. `{command}` gathers the {len(submission.inbox.ids())} finished cases.")
    return 0
