"""A sweep's folder. A record is on disk, whole, before the next case starts."""

import contextlib
import fcntl
import json
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.errors import RunError, UsageError
from runner.records.schema import SCHEMA, Record, blank

RESULTS = "results.jsonl"


def write_atomically(path: Path, lines: Iterable[str]) -> None:
    """Readers see the old file or the new one, never part of either."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_line(value: Any) -> str:
    return json.dumps(value, allow_nan=False) + "\n"


def results_file(path: str | Path) -> Path:
    file = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UsageError(f"no results in {path}")
    return file


def read_records(path: str | Path) -> Iterator[Record]:
    """The records in a folder or a results file. A last line that was cut off is not one."""
    file = results_file(path)
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                if not line.endswith("\n") and line.startswith("{"):
                    return
                record = None
            if not isinstance(record, dict) or type(record.get("schema")) is not int:
                raise UsageError(f"{file}:{number}: not a record")
            if record["schema"] > SCHEMA:
                raise UsageError(
                    f"{file}:{number}: format {record['schema']} is newer than this runner reads; upgrade it"
                )
            yield blank() | record


class Folder:
    """Open for writing, by one sweep at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / RESULTS
        self._writing = threading.Lock()
        try:
            (path / "cases").mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("w")
        except OSError as error:
            raise UsageError(f"cannot write to {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another sweep is writing to {path}") from None
        except OSError:  # some network file systems have no locks
            pass

    @staticmethod
    def check(out: str | None, resume: bool) -> bool:
        """Whether `out` holds results, which only a resumed sweep may add to."""
        if out is None:
            if resume:
                raise UsageError("resume=true needs out=DIR, the folder to go on with")
            return False
        results = Path(out).expanduser() / RESULTS
        has_results = results.is_file() and results.stat().st_size > 0
        if (has_results or results.with_name("slurm").is_dir()) and not resume:
            raise UsageError(f"{out} already holds results; add resume=true, or choose another out=")
        return has_results

    @classmethod
    def for_sweep(cls, out: str | None, resume: bool) -> "Folder":
        stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(4)}"
        folder = cls(Path(out).expanduser() if out else Path("outputs", stamp))
        has_results = cls.check(out, resume)  # under the lock
        with folder._storing():
            if not (folder.path / "sweep.json").exists():
                write_atomically(folder.path / "sweep.json", [as_line({"schema": SCHEMA, "sweep": stamp})])
            if has_results:
                folder.set_aside(lambda record: False)  # drops a line that was cut off
            folder.results.touch()
        return folder

    @property
    def sweep(self) -> str:
        return json.loads((self.path / "sweep.json").read_text())["sweep"]

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            with self._writing:
                yield
        except OSError as error:
            raise RunError(
                f"cannot write to {self.path}: {error.strerror}. Finished cases are kept; "
                f"go on with resume=true out={self.path}"
            ) from None

    def append(self, record: Record) -> None:
        with self._storing(), self.results.open("ab", buffering=0) as file:
            size, data = file.tell(), as_line(record).encode()
            try:
                while data:
                    data = data[file.write(data) :]
                os.fsync(file.fileno())
            except BaseException:
                file.truncate(size)
                raise

    def supersede(self, ids: set[str]) -> None:
        """Make room for new records of these cases."""
        with self._storing():
            self.set_aside(lambda record: record["id"] in ids)

    def set_aside(self, is_outdated: Callable[[Record], bool]) -> None:
        """Outdated records move to superseded.jsonl, so results.jsonl keeps one line for each case."""
        if outdated := [as_line(record) for record in read_records(self.results) if is_outdated(record)]:
            attic = self.path / "superseded.jsonl"
            write_atomically(attic, [attic.read_text() if attic.exists() else "", *outdated])
        write_atomically(self.results, (as_line(r) for r in read_records(self.results) if not is_outdated(r)))

    def close(self) -> None:
        self._lock.close()
