"""The helper process that holds the W&B client. It answers each request with a receipt, or with NotSent."""

import contextlib
import json
import os
import re
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from runner.errors import one_line
from runner.tracking.account import Destination
from runner.tracking.runs import Dashboard, NotSent, Receipt, Run

DELETED = "previously created and deleted"  # W&B never takes such an id again
MOST_DELETIONS = 20
# The client gives up on these with a line in its log, and `finish` then returns as if all were well.
LOST = re.compile(r"filestream: fatal|runfiles: |runupserter: |filetransfer: |.*failed to (log|save) artifact")
# This process, its console and its machine are not the ones that were measured.
QUIET: dict[str, Any] = {"silent": True, "console": "off", "x_save_requirements": False} | dict.fromkeys(
    ("disable_git", "disable_code", "x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True
)


def _losses(log: Path) -> list[str]:
    """What the client's own log says that it could not upload."""
    losses = []
    with contextlib.suppress(OSError):
        for line in log.read_text(errors="replace").splitlines():
            with contextlib.suppress(ValueError, KeyError):
                entry = json.loads(line)
                if entry["level"].startswith("ERROR") and LOST.match(entry["msg"]):
                    losses.append(f"{entry['msg']} {entry.get('error', '')}")
    return losses


def _explain(text: str, to: Destination, patience: float) -> NotSent:
    if status := re.search(r"(?:HTTP|returned error|failed to upload:) ([45]\d\d)\b:?(.*)", text):
        if status[1] == "429":
            return NotSent(f"{to.server} is limiting the rate of requests (HTTP 429)")
        words = re.sub(r" url=\S+?:(?= )", ":", status[2]).strip()[:200]
        return NotSent(f"{to.server} answered HTTP {status[1]}: {words}", refused=status[1] < "500")
    if to.mode == "online" and re.search(r"timed out|context (deadline|canceled)", text, re.IGNORECASE):
        return NotSent(f"no answer from {to.server} in {patience:g} s")
    return NotSent(text.strip().partition("\n")[0][:400])


def _plot(knob: str, rows: list[list[Any]]) -> Any:
    """Latency against a knob: every candidate for a number, and the fastest for each of any other values."""
    import wandb

    chart: Any = wandb.plot.scatter
    if isinstance(rows[0][0], str):
        chart, rows = wandb.plot.bar, list({row[0]: row for row in sorted(rows, key=lambda row: -row[1])}.values())
    table = wandb.Table(columns=["value", "latency_us", "case"], data=rows)
    return chart(table, "value", "latency_us", title=f"Latency, µs, against {knob}")


class Writer:
    def __init__(self, parent: Connection) -> None:
        self.parent = parent
        self.retries: dict[str, Any] = {}

    def _start(self, run: Run, to: Destination, folder: Path, patience: float) -> Any:
        """A run that was deleted gets the next of a fixed series of ids, so that every machine finds the same one."""
        import wandb

        for deletions in range(MOST_DELETIONS):
            limits: dict[str, Any] = {"init_timeout": patience, "finish_timeout": patience} | self.retries
            try:
                return wandb.init(
                    id=run.id + f"-{deletions}" * bool(deletions),
                    name=run.name,
                    group=run.group,
                    job_type=run.job_type,
                    tags=run.tags,
                    config=run.config,
                    dir=folder,
                    project=to.project,
                    entity=to.entity,
                    resume="allow" if to.mode == "online" else None,
                    settings=wandb.Settings(**QUIET, **limits, finish_timeout_raises=True),
                )
            except wandb.Error as error:
                if DELETED not in str(error):
                    raise
                # The client asks again until its time is up. Where one run was deleted, more were.
                self.retries = {"x_graphql_retry_max": 2, "x_graphql_retry_wait_min_seconds": 0.05}
                self.parent.send(None)
        raise NotSent(f"this run has been deleted on W&B {MOST_DELETIONS} times; name another --project", refused=True)

    def write(self, run: Run, to: Destination, folder: Path, patience: float) -> Receipt:
        import wandb

        client = self._start(run, to, folder, patience)
        self.parent.send(None)
        log, link = Path(client.settings.log_internal), client.project_url if to.mode == "online" else None
        receipt = Receipt(link, replaced=client.id != run.id and not client.resumed)
        logged = client.resumed and client.summary.get("_step") is not None
        if logged and run.rows:  # a Table is a file, which may have been lost although its step arrived
            earlier = sorted(set(folder.glob(f"wandb/run-*-{client.id}*/logs/{log.name}")) - {log})
            logged = not (earlier and _losses(earlier[-1]))
        try:
            if not logged:
                table = {"results": wandb.Table(columns=run.rows[0], data=run.rows[1:])} if run.rows else {}
                client.log(
                    run.metrics | table | {f"tuning/{knob}": _plot(knob, rows) for knob, rows in run.knobs.items()}
                )
        finally:
            try:
                client.finish(exit_code=int(run.failed))
            except TimeoutError as error:
                raise _explain(" ".join([*_losses(log), str(error)]), to, patience) from None
        if losses := _losses(log):
            raise _explain(losses[0], to, patience)
        return receipt


def _save(dashboard: Dashboard, to: Destination) -> Receipt:
    import wandb

    from runner.tracking.workspace import build_workspace

    if not (entity := to.entity or wandb.Api().default_entity):
        raise NotSent("this account has no default entity; name one with --entity")
    return Receipt(build_workspace(entity, to.project, dashboard.name).save().url)


def main() -> None:
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    for name in ("RUN_ID", "RESUME", "SWEEP_ID", "SERVICE"):  # of a run around this sweep
        os.environ.pop(f"WANDB_{name}", None)
    import wandb

    writer = Writer(parent)
    with contextlib.suppress(EOFError, OSError):
        parent.send("ready")
        while True:
            item, to, folder, patience = parent.recv()
            reply: Receipt | NotSent
            try:
                reply = writer.write(item, to, folder, patience) if isinstance(item, Run) else _save(item, to)
            except Exception as error:
                reply = error if isinstance(error, NotSent) else _explain(one_line(error), to, patience)
            parent.send(reply)
    wandb.teardown()
    os._exit(0)
