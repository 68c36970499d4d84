"""`publish DIR`: stored records to W&B, from any machine."""

import contextlib
from pathlib import Path

from runner.commands.parser import Parser
from runner.errors import RunError, UsageError
from runner.present.progress import Progress
from runner.present.table import console
from runner.records.folder import read_records, results_file
from runner.tracking.account import add_project_options, check_settings
from runner.tracking.client import Client, Ledger
from runner.tracking.runs import NotSent, case_run, summary_run


def main(arguments: list[str]) -> int:
    parser = Parser("publish", "Send stored records to W&B. Sending them again makes no duplicates.")
    parser.add_argument("folders", nargs="+", metavar="DIR")
    add_project_options(parser)
    parser.add_argument("--again", action="store_true", help="also offer the runs that DIR remembers sending")
    parser.add_argument("--timeout", type=float, default=30, metavar="SECONDS", help="for one run (%(default)g)")
    options = parser.read(arguments)
    if not 0 < options.timeout < 1e6:
        raise UsageError("--timeout must be a number of seconds above 0")
    files = [results_file(folder) for folder in options.folders]
    destinations = [check_settings(vars(options), file.parent, "publish") for file in files]
    for file, destination in zip(files, destinations, strict=True):
        with contextlib.closing(Client(file.parent, destination, options.timeout)) as client:
            _publish(file, client, options.again)
            client.close(2 if client.link else 0)
    return 0


def _publish(file: Path, client: Client, again: bool) -> None:
    """A run that W&B refuses does not keep the others back. A server that is down or busy does."""
    records = list(read_records(file))
    runs = [*map(case_run, records), summary_run(records)] if records else []
    before = set() if again else Ledger(file.parent).ids(client.destination)
    due = [run for run in runs if run.id not in before]
    sent, trouble = 0, None
    with Progress(len(due)) as progress:
        for run in due:
            progress.show(run.name)
            try:
                client.send(run)
                sent += 1
            except NotSent as error:
                trouble = error
                if not error.refused:
                    break
            progress.skip(1)
    if trouble:
        raise RunError(f"W&B took {sent} of {len(due)} runs: {trouble}. Run publish again to send the rest")
    console().print(f"{file.parent}: {sent} runs sent, {len(runs) - sent} sent before. {client.farewell()}".rstrip())
