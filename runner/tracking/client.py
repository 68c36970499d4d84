"""The parent's handle on the writer process. No call waits for longer than its patience."""

import contextlib
from pathlib import Path
from typing import Any

from runner.execute.helper import Helper
from runner.tracking.account import server
from runner.tracking.runs import Dashboard, Run

START_TIMEOUT = 120  # importing the client, which involves no server


class NotSent(Exception):
    pass


class Client:
    def __init__(self, folder: Path, settings: dict[str, Any], patience: float) -> None:
        self.settings: dict[str, Any] = settings | {"dir": str(folder.resolve()), "patience": patience}
        self.link: str | None = None
        self._ledger = folder / "wandb" / "published.txt"
        self._helper = Helper("runner.tracking.writer", {"WANDB_MODE": settings["mode"]})
        self._ready = False

    def _entry(self, run_id: str) -> str:
        return f"{server()} {self.settings['entity'] or ''}/{self.settings['project']} {run_id}"

    def unsent(self, runs: list[Run]) -> list[Run]:
        """Those that this folder does not remember sending to this project."""
        sent = set(self._ledger.read_text().splitlines()) if self._ledger.exists() else set()
        return [run for run in runs if self._entry(run.id) not in sent]

    def send(self, item: Run | Path | Dashboard) -> None:
        """A run, a results file to make a summary run of, or a workspace."""
        try:
            self._ready = self._ready or self._receive(START_TIMEOUT)
            self._helper.connection.send((item, self.settings))
            sent, detail = self._receive(self.settings["patience"])
        except (EOFError, OSError):
            raise NotSent(self._helper.last_words()) from None
        if not sent:
            raise NotSent(detail)
        self.link = detail.link
        if self.settings["mode"] == "online" and detail.run_id:
            with contextlib.suppress(OSError), self._ledger.open("a") as ledger:
                print(self._entry(detail.run_id), file=ledger)

    def _receive(self, patience: float) -> Any:
        if not self._helper.connection.poll(patience):
            raise NotSent(f"no answer from {server()} in {patience:g} s")
        return self._helper.connection.recv()

    def close(self, patience: float = 0) -> None:
        self._helper.close(patience)
