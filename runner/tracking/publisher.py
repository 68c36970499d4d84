"""Logging a sweep while it runs, on a thread, so that a case never waits for W&B."""

import queue
import threading
from pathlib import Path
from types import TracebackType
from typing import Any

from runner.records.folder import RESULTS
from runner.records.schema import Record
from runner.tracking.account import choose_mode, project_of
from runner.tracking.client import Client, NotSent
from runner.tracking.runs import Run, case_run

# Seconds for one run. The first miss sends the rest of the sweep offline, so a dead server costs this once.
PATIENCE = {"online": 9.0, "offline": 120.0}


class Publisher:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        self.settings: dict[str, Any] = project_of(folder, settings["project"], settings["entity"]) | {
            "mode": choose_mode(settings["mode"])
        }
        self._client: Client | None = None
        self._queue: queue.Queue[Run | Path | None] = queue.Queue()
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._trouble = ""
        self._count = 0

    def __enter__(self) -> "Publisher":
        if self.settings["mode"] != "disabled":
            self._open(self.settings["mode"])
            self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        client, self._client = self._client, None
        if client:
            client.close(0 if error or not self._count else 2)

    def _open(self, mode: str) -> None:
        self._client = Client(self.folder, self.settings | {"mode": mode}, PATIENCE[mode])

    def send(self, record: Record) -> None:
        if self._client:
            self._count += 1
            self._queue.put(case_run(record))

    def finish(self) -> str:
        """Add the summary run and wait for the queue. Gives a line for the user."""
        if not self._count:
            return ""
        self._queue.put((self.folder / RESULTS).resolve())
        self._queue.put(None)
        self._thread.join()
        publish = f"`python -m runner publish {self.folder}` sends"
        if self._client is None:
            return f"W&B: not logged ({self._trouble}); {publish} the records."
        if self._client.settings["mode"] == "online":
            return f"W&B: {self._client.link}"
        return f"W&B: offline{f' ({self._trouble})' if self._trouble else ''}; {publish} the runs."

    def _drain(self) -> None:
        while (item := self._queue.get()) is not None:
            while client := self._client:
                try:
                    client.send(item)
                    break
                except NotSent as error:
                    client.close()
                    self._trouble = str(error)
                    if self._client and client.settings["mode"] == "online":
                        self._open("offline")
                    else:
                        self._client = None
