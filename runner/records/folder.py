"""A sweep's folder. A record is on disk, whole, before the next case starts."""

import contextlib
import fcntl
import io
import json
import os
import secrets
import threading
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.errors import RunError, UsageError
from runner.records import validation
from runner.records.schema import SCHEMA, Record, blank

RESULTS = "results.jsonl"
MANIFEST = "sweep.json"


def write_atomically(path: Path, lines: Iterable[str]) -> None:
    """Readers see the old file or the new one, never part of either."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_line(value: Any) -> str:
    return json.dumps(value, allow_nan=False) + "\n"


def read_manifest(folder: Path) -> dict[str, Any]:
    """The sweep's name and how to show and log it; empty for a folder that holds only results."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    if problem := validation.mismatch(manifest, validation.MANIFEST):
        raise UsageError(f"{folder / MANIFEST}: {problem}")
    return manifest


def results_file(path: str | Path) -> Path:
    file = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UsageError(f"no results in {path}")
    return file


def read_records(path: str | Path) -> Iterator[Record]:
    """The records in a folder or a results file. A last line that was cut off is not one."""
    file = results_file(path)
    try:
        with file.open("rb") as raw:
            for number, line in enumerate(io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4))), 1):
                if line.strip() and (record := _parse(line, f"{file}:{number}")):
                    yield record
    except UnicodeError as error:
        raise UsageError(f"{file}: not Unicode text ({error}); save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None


def _parse(line: str, place: str) -> Record | None:
    try:
        record = json.loads(line, parse_constant=lambda _: None)  # other tools write NaN for an unknown number
    except (ValueError, RecursionError) as error:
        if not line.endswith("\n") and line.startswith("{"):
            return None
        raise UsageError(
            f"{place}: not a record; each line must be one JSON object ({str(error).partition(': line')[0]})"
        ) from None
    if not isinstance(record, dict) or type(record.get("schema")) is not int:
        raise UsageError(f"{place}: not a record, which is a JSON object with a whole number for its schema")
    if record["schema"] > SCHEMA:
        raise UsageError(f"{place}: format {record['schema']} is newer than this runner reads; upgrade it")
    if problem := validation.mismatch(record, validation.RECORD) or "it has no status" * (not record.get("status")):
        raise UsageError(f"{place}: {problem}")
    return blank() | record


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
    def check(out: str | None, resume: bool) -> None:
        """Only a resumed sweep may add to a folder that holds results."""
        if out is None:
            if resume:
                raise UsageError("resume=true needs out=DIR, the folder to go on with")
            return
        results = Path(out).expanduser() / RESULTS
        has_results = results.is_file() and results.stat().st_size > 0
        if (has_results or results.with_name("slurm").is_dir()) and not resume:
            raise UsageError(f"{out} already holds results; add resume=true, or choose another out=")

    @classmethod
    def for_sweep(cls, settings: dict[str, Any], breakdown: dict[str, Any] | None = None) -> "Folder":
        out, resume = settings["out"], settings["resume"]
        stamp = settings.get("stamp") or f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(4)}"
        folder = cls(Path(out).expanduser() if out else Path("outputs", stamp))
        cls.check(out, resume)  # again, under the lock
        with folder._storing():
            manifest = (
                {"schema": SCHEMA, "sweep": stamp}
                | read_manifest(folder.path)
                | {key: settings[key] for key in ("wandb", "show")}
                | ({"breakdown": breakdown} if breakdown else {})
            )
            write_atomically(folder.path / MANIFEST, [as_line(manifest)])
        folder.mend()
        return folder

    @property
    def sweep(self) -> str:
        return read_manifest(self.path)["sweep"]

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

    def mend(self) -> None:
        """Drop a last line that was cut off, and undo an editor's encoding, so that records can be appended."""
        with self._storing(), self.results.open("ab+") as file:
            file.seek(max(file.tell() - 2, 0))
            if file.read(2) not in (b"", b"}\n"):
                write_atomically(self.results, map(as_line, read_records(self.results)))

    def supersede(self, ids: set[str]) -> None:
        """These cases' records move to superseded.jsonl, so results.jsonl keeps one line for each case."""
        if not ids:
            return
        with self._storing():
            attic = self.path / "superseded.jsonl"
            outdated = [as_line(record) for record in read_records(self.results) if record["id"] in ids]
            write_atomically(attic, [attic.read_text() if attic.exists() else "", *outdated])
            write_atomically(self.results, (as_line(r) for r in read_records(self.results) if r["id"] not in ids))

    def arrange(self, ids: Iterable[str]) -> None:
        """Put these cases' records in this order, after any others, whatever order they ended in."""
        places = {name: place for place, name in enumerate(ids)}
        lines = [(places.get(record["id"], -1), as_line(record)) for record in read_records(self.results)]
        if (arranged := sorted(lines, key=lambda pair: pair[0])) != lines:
            with self._writing, contextlib.suppress(OSError):  # on a full disk, they are all still there
                write_atomically(self.results, (line for _, line in arranged))

    def close(self) -> None:
        self._lock.close()
