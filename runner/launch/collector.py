"""Where every record goes as it appears, whoever made it: to the folder, the screen and W&B."""

import contextlib
import json
import threading
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

from runner.present.progress import Progress
from runner.present.summary import summarize
from runner.records.folder import Folder, as_line, read_manifest, read_records, write_atomically
from runner.records.schema import Record, search_of
from runner.records.winners import save_winners
from runner.tracking.publisher import Publisher

LAUNCHERS = ("slurm", "launcher")  # the phases of records that stand for lost ones


class Collector(contextlib.ExitStack):
    def __init__(self, folder: Folder, progress: Progress) -> None:
        super().__init__()
        self.folder, self.progress = folder, progress
        self._adding = threading.Lock()

    @cached_property
    def publisher(self) -> Publisher:
        """Its first use sends the stored records that W&B lacks, so outdated ones should be set aside before."""
        return self.enter_context(Publisher(self.folder.path, read_manifest(self.folder.path)["wandb"]))

    def add(self, record: Record) -> None:
        with self._adding:
            publisher = self.publisher  # before the record is stored, or it would find that one too
            stored = self.store(record)
            self.progress.finish(record)
            for each in stored:
                publisher.send(each)

    def store(self, record: Record) -> list[Record]:
        """A search's record comes after those of its candidates, which replace any from an earlier run of it."""
        stored = [*record.pop("candidates", ()), record]
        if record["task"] == "tune":
            self.folder.supersede(
                {old["id"] for old in read_records(self.folder.path) if search_of(old) == record["id"]}
            )
        for each in stored:
            self.folder.append(each)
        if record["task"] == "tune":
            save_winners(self.folder.path)
        return stored

    def finish(self, ids: Collection[str], remarks: Iterable[str] = ()) -> int:
        """Wait for W&B, and print the table of these cases. Gives the exit code."""
        self.progress.show("logging to W&B")
        farewell = self.publisher.finish()
        self.folder.arrange(ids)
        self.progress.__exit__(None, None, None)
        code = summarize(self.folder.path, ids)
        for line in filter(None, [*remarks, farewell]):
            print(line)
        return code


class Inbox:
    """A folder in which jobs elsewhere leave their records, a file for each."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._taken: set[str] = set()

    def put(self, record: Record) -> None:
        write_atomically(self.path / f"{record['id']}.json", [as_line(record)])

    def read(self, name: str) -> Record:
        return json.loads((self.path / f"{name}.json").read_text())

    def ids(self) -> set[str]:
        return {file.stem for file in self.path.glob("[!.]*.json")}

    def refresh(self) -> None:
        """An NFS client trusts its list of a folder's files for up to a minute, unless it changes the folder itself."""
        with contextlib.suppress(OSError):
            (self.path / ".refresh").touch()
            (self.path / ".refresh").unlink()

    def take(self, folder: Folder, order: Iterable[str]) -> list[Record]:
        """The records that `folder` lacks. Any that stood for them as lost are set aside."""
        if not (fresh := self.ids() - self._taken):
            return []
        stored = {r["id"]: (r["phase"], r["finished"]) for r in read_records(folder.path) if r["id"] in fresh}

        def is_due(record: Record) -> bool:
            phase, finished = stored.get(record["id"], (LAUNCHERS[0], None))
            return phase in LAUNCHERS and finished != record["finished"]

        records = list(filter(is_due, (self.read(name) for name in order if name in fresh)))
        folder.supersede({record["id"] for record in records} & stored.keys())
        self._taken |= fresh
        return records
