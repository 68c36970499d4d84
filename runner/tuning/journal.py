"""A search's results so far, on disk. A resumed search starts from them, and Ctrl-C takes its best from them."""

import contextlib
import json
from pathlib import Path
from typing import Any

from runner.plan.trees import Tree
from runner.records import provenance
from runner.records.folder import write_atomically
from runner.records.schema import FINE

Knobs = dict[str, Any]
Fields = dict[str, Any]  # of a record
IMMATERIAL = ("timeout", "budget", "space", "search_path", "sampling")


def name_of(knobs: Knobs) -> str:
    return provenance.digest(knobs)[:8]


def _read(stem: str | Path) -> list[Tree]:
    """The header, and then each candidate. A last line that was cut off is dropped."""
    entries = []
    with contextlib.suppress(OSError, ValueError):
        for line in Path(f"{stem}.search.jsonl").read_bytes().splitlines():
            entries.append(json.loads(line))
    return entries


def _still_holds(fields: Fields) -> bool:
    return fields["status"] in FINE and provenance.are_unchanged(fields.get("sources", {}))


class Journal:
    def __init__(self, stem: str, config: Tree) -> None:
        """Earlier results are kept if they are of this config, this code and this machine."""
        self._path, space = Path(f"{stem}.search.jsonl"), config["space"]
        fixed = {name: value for name, value in config["backend"]["knobs"].items() if value is not None}
        measured = {key: value for key, value in config.items() if key not in IMMATERIAL}
        fingerprint = provenance.digest([measured, space["environment"], provenance.harness_digest()])
        header = {"key": space["key"], "knobs": fixed, "fingerprint": fingerprint}
        first, *rest = _read(stem) or [{}]
        self.kept = [entry for entry in rest if first == header and _still_holds(entry["fields"])]
        write_atomically(self._path, (json.dumps(entry) + "\n" for entry in (header, *self.kept)))

    def add(self, knobs: Knobs, fields: Fields) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"knobs": knobs, "fields": fields}, default=str) + "\n")


def best_so_far(stem: Path) -> Tree | None:
    """An entry for tuned.yaml, if any candidate has passed."""
    header, *entries = _read(stem) or [{}]
    latest = {name_of(entry["knobs"]): entry for entry in entries}.values()
    passed = [entry for entry in latest if entry["fields"]["status"] == "pass"]
    best = min(passed, key=lambda entry: entry["fields"]["latency_us"], default=None)
    return best and header["key"] | {"knobs": header["knobs"] | best["knobs"]}
