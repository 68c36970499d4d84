"""tuned.yaml, which holds the winner of each tuned case by its device, dtype and shape."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from runner.records.folder import read_records, write_atomically
from runner.records.schema import Record

WINNERS = "tuned.yaml"
KEYS = ("device", "kernel", "backend", "dtype", "mode", "shape")


def device_name(facts: dict[str, Any]) -> str:
    return facts["gpu"] or facts["cpu"]


def key_of(head: Record) -> dict[str, str]:
    """All but the device. Sizes stand for the shape's name, and a file's name for its path, so both may change."""
    sizes = head.get("dims", {}) | head["options"]
    words = [*([] if head.get("dims") else [head["shape"]]), *(f"{k}={json.dumps(sizes[k])}" for k in sorted(sizes))]
    backend = Path(head["impl"]).name if head["impl"] else head["backend"]
    return {key: head[key] for key in KEYS[1:]} | {"backend": backend, "shape": " ".join(words)}


def save_winners(folder: Path, unfinished: Iterable[dict[str, Any]] = ()) -> None:
    """Those of the folder's records, and the entries of searches that were interrupted."""
    tuned = (record for record in read_records(folder) if record["task"] == "tune" and record["status"] == "pass")
    entries = [*({**record["tuning"]["key"], "knobs": record["knobs"]} for record in tuned), *unfinished]
    if entries:
        text = yaml.safe_dump({"winners": entries}, sort_keys=False, default_flow_style=None, allow_unicode=True)
        write_atomically(folder / WINNERS, [text])
    else:
        (folder / WINNERS).unlink(missing_ok=True)
