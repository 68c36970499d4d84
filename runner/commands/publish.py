"""`publish DIR`: stored records to W&B, from any machine."""

import contextlib
from pathlib import Path

from runner.commands.parser import Parser
from runner.errors import RunError
from runner.present.progress import Progress
from runner.records.folder import read_records, results_file
from runner.tracking.account import add_project_options, project_of, require_key
from runner.tracking.client import Client, NotSent
from runner.tracking.runs import case_run, summary_run


def main(arguments: list[str]) -> int:
    parser = Parser("publish", "Send stored records to W&B. Sending them again makes no duplicates.")
    parser.add_argument("folders", nargs="+", metavar="DIR")
    add_project_options(parser)
    parser.add_argument("--again", action="store_true", help="also offer the runs that DIR remembers sending")
    parser.add_argument("--timeout", type=float, default=30, metavar="SECONDS", help="for one run (%(default)g)")
    options = parser.read(arguments)
    files = [results_file(folder) for folder in options.folders]
    require_key("publish")
    for file in files:
        settings = project_of(file.parent, options.project, options.entity) | {"mode": "online"}
        with contextlib.closing(Client(file.parent, settings, options.timeout)) as client:
            _publish(file, client, options.again)
            client.close(2)
    return 0


def _publish(file: Path, client: Client, again: bool) -> None:
    records = list(read_records(file))
    runs = [*map(case_run, records), summary_run(records)] if records else []
    due = runs if again else client.unsent(runs)
    with Progress(len(due)) as progress:
        for sent, run in enumerate(due):
            progress.show(run.name)
            try:
                client.send(run)
            except NotSent as error:
                raise RunError(
                    f"W&B took {sent} of {len(due)} runs, then: {error}. Run publish again to go on"
                ) from None
            progress.skip(1)
    print(f"{file.parent}: {len(due)} runs sent, {len(runs) - len(due)} sent before. {client.link or ''}".rstrip())
