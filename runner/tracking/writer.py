"""The helper process that holds the W&B client. It answers each request with a receipt, or with an error."""

import contextlib
import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from runner.errors import one_line
from runner.records.folder import read_records
from runner.tracking.runs import Dashboard, Receipt, Run, summary_run


def write(run: Run, settings: dict[str, Any]) -> Receipt:
    import wandb

    online = settings["mode"] == "online"
    client = wandb.init(
        id=run.id,
        name=run.name,
        group=run.group,
        job_type=run.job_type,
        tags=run.tags,
        config=run.config,
        dir=settings["dir"],
        project=settings["project"],
        entity=settings["entity"],
        mode=settings["mode"],
        resume="allow" if online else None,
        # This process, its console and its machine are not the ones that were measured.
        settings=wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            disable_code=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            init_timeout=settings["patience"],
            finish_timeout=settings["patience"],
            finish_timeout_raises=True,
        ),
    )
    if not (client.resumed and client.summary.get("_step") is not None):  # else it was sent before
        table = {"results": wandb.Table(columns=run.rows[0], data=run.rows[1:])} if run.rows else {}
        client.log(run.metrics | table)
    link = client.project_url if online else None
    client.finish(exit_code=int(run.failed))
    return Receipt(link, run.id)


def _deliver(item: Run | Path | Dashboard, settings: dict[str, Any]) -> Receipt:
    if isinstance(item, Path):
        return write(summary_run(list(read_records(item))), settings)
    if isinstance(item, Run):
        return write(item, settings)
    import wandb

    from runner.tracking.workspace import build_workspace

    entity = settings["entity"] or wandb.Api().default_entity
    if not entity:
        raise ValueError("this account has no default entity; name one with --entity")
    return Receipt(build_workspace(entity, settings["project"], item.name).save().url, None)


def main() -> None:
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    for name in (
        "WANDB_RUN_ID",
        "WANDB_RESUME",
        "WANDB_SWEEP_ID",
        "WANDB_SERVICE",
    ):  # of a run around this sweep
        os.environ.pop(name, None)
    import wandb

    with contextlib.suppress(EOFError, OSError):
        parent.send("ready")
        while True:
            item, settings = parent.recv()
            reply: tuple[bool, Receipt | str]
            try:
                reply = True, _deliver(item, settings)
            except Exception as error:
                reply = False, one_line(error)
            parent.send(reply)
    wandb.teardown()
    os._exit(0)
