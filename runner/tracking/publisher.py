"""Logging a sweep while it runs, on a thread, so that a case never waits for W&B."""

import contextlib
import dataclasses
import queue
import shlex
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

from runner.errors import UsageError
from runner.present.text import printable
from runner.records.folder import RESULTS, read_records
from runner.records.schema import Record
from runner.tracking.account import check_settings
from runner.tracking.client import Client, Ledger
from runner.tracking.runs import NotSent, Run, case_run, run_id, summary_run

# Seconds for one step. The first miss sends the rest of the sweep offline, so a dead server costs this once.
PATIENCE = {"online": 8.0, "offline": 120.0}


class Publisher:
    """Each of the folder's records is logged once, whether it is handed to `send` or was stored by an earlier run."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        self.destination = check_settings(settings, folder)
        self._online = dataclasses.replace(self.destination, mode="online")
        self._client: Client | None = None
        self._queue: queue.Queue[Run | None] = queue.Queue()
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._lock = threading.Lock()  # for `_client`, which the thread replaces when it goes offline
        self._taken: set[str] = set()
        self._trouble = ""
        self._finished = self.destination.mode == "disabled"

    def __enter__(self) -> "Publisher":
        if not self._finished:
            self._taken = Ledger(self.folder).ids(self._online) | Ledger(self.folder).ids(self.destination)
            for record in self._stored():
                self.send(record)
            self._client = Client(self.folder, self.destination, PATIENCE[self.destination.mode])
            self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._lock:
            client, self._client = self._client, None
        self._queue.put(None)
        if client:
            client.close(2 if self._finished and client.link else 0)
        if not self._finished:
            with contextlib.suppress(UsageError):
                if unsent := self._unsent():
                    print(f"W&B: {unsent}", file=sys.stderr)

    def send(self, record: Record) -> None:
        if not self._finished and run_id(record) not in self._taken:
            self._offer(case_run(record))

    def finish(self) -> str:
        """Add the summary run and wait for the queue. Gives a line for the user, which may be empty."""
        if self._finished:
            return ""
        if records := list(self._stored()):
            for record in records:
                self.send(record)
            self._offer(summary_run(records))
        self._queue.put(None)
        self._thread.join()
        self._finished = True
        unsent, client = self._unsent(), self._client
        if client and client.destination.mode == "online":
            return f"W&B: {client.farewell()}" if client.link else ""
        state = ("offline" if client else "not logged") + f" ({printable(self._trouble)})" * bool(self._trouble)
        if not unsent and self._trouble:
            unsent = f"the summary run is unsent, and {self._command()} sends it."
        return f"W&B: {state}; {unsent}" if unsent else ""

    def _stored(self) -> Iterator[Record]:
        if (self.folder / RESULTS).is_file():
            yield from read_records(self.folder)

    def _command(self) -> str:
        return f"`python -m runner publish {shlex.quote(str(self.folder))}`"

    def _unsent(self) -> str:
        ids = {run_id(record) for record in self._stored()}
        count = len(ids - Ledger(self.folder).ids(self._online))
        return f"{count} of {len(ids)} records unsent; {self._command()} sends them." * bool(count)

    def _offer(self, run: Run) -> None:
        if run.id not in self._taken:
            self._taken.add(run.id)
            self._queue.put(run)

    def _drain(self) -> None:
        while (run := self._queue.get()) is not None:
            while client := self._client:
                try:
                    client.send(run)
                    break
                except NotSent as error:
                    client.close()
                    self._trouble = str(error)
                    offline = dataclasses.replace(self.destination, mode="offline")
                    with self._lock:
                        goes_on = self._client and client.destination.mode == "online"
                        self._client = Client(self.folder, offline, PATIENCE["offline"]) if goes_on else None
