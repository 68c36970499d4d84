"""What a record, and a whole sweep, look like as W&B runs."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.present.flags import WARNINGS
from runner.present.outcome import outcome
from runner.records.schema import FINE, METRICS, NAMES, STATUSES, Record, search_of, title, variant_words

COLUMNS = (*NAMES, "variant", "status", "reason", "flags", "baseline", *METRICS, "command")


@dataclass(frozen=True)
class Run:
    id: str  # the same for the same record, so sending it twice makes no second run
    name: str
    group: str
    job_type: str
    config: dict[str, Any]
    metrics: dict[str, Any]
    failed: bool
    tags: list[str] = field(default_factory=list)
    rows: list[list[Any]] | None = None  # of the summary's Table
    knobs: dict[str, list[list[Any]]] = field(default_factory=dict)  # for each that was tuned: value, latency and case


@dataclass(frozen=True)
class Dashboard:
    name: str


@dataclass(frozen=True)
class Receipt:
    link: str | None  # None offline
    replaced: bool = False  # it had been deleted on W&B, and has a new id


class NotSent(Exception):
    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused  # the server is there, and may take other runs


def _digest(value: Any) -> str:
    """Published runs are known by this, so it must never change."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def run_id(record: Record) -> str:
    return _digest([record["sweep"], record["id"], record["finished"]])


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """W&B reads a dot in a key as nesting, and cannot group by a list."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(f"{name}_{key}", item)
    else:
        yield name.replace(".", "_"), json.dumps(value) if isinstance(value, list) else value


def _derived(record: Record) -> dict[str, Any]:
    """What the workspace's panels plot, since they cannot compute."""
    latency, high, tflops, gbps = (record[key] for key in ("latency_us", "latency_high", "tflops", "gbps"))
    return {
        "failed": int(record["status"] not in FINE),
        "lost": int(outcome(record) == "loss"),
        "doubtful": int(any(flag in WARNINGS for flag in record["flags"])),
        "latency_interval": high / latency - 1 if latency and high else None,
        "moved_mb": gbps * latency / 1e3 if gbps and latency else None,
        "flop_per_byte": 1e3 * tflops / gbps if tflops and gbps else None,
    }


def case_run(record: Record) -> Run:
    env = record["env"]
    nested = {
        "dim": record["dims"],
        "option": record["options"],
        "knob": record["knobs"],
        "version": env.get("versions", {}),
    }
    config = {key: record[key] for key in (*NAMES, "seed", "sweep", "baseline", "command")}
    config |= {key: env.get(key) for key in ("device", "gpu", "driver", "torch", "timer", "commit", "dirty", "host")}
    config |= dict(pair for name, tree in nested.items() for pair in _flat(name, tree))
    config |= {
        "variant": " ".join(variant_words(record)),
        "case": title(record),
        "matchup": title(record) + f" against {record['baseline']}" * bool(record["baseline"]),
        "flags": " ".join(record["flags"]) or "none",
        "finished": record["finished"],
    }
    config["case_at_commit"] = f"{title(record)} @ {(env.get('commit') or 'no commit')[:9]}"
    metrics = {key: record[key] for key in METRICS} | {
        f"metrics/{key}": value for key, value in record["metrics"].items()
    }
    metrics |= {"status": record["status"], "reason": record["reason"]} | _derived(record)
    return Run(
        id=run_id(record),
        name=title(record)[:128],
        group=str(record["sweep"]),
        job_type="case",
        config=config,
        metrics={key: value for key, value in metrics.items() if value is not None},
        failed=bool(metrics["failed"]),
        tags=[str(tag)[:64] for tag in (record["kernel"], record["status"], *record["flags"]) if tag],
    )


def _latency_by_knob(records: Sequence[Record]) -> dict[str, list[list[Any]]]:
    """A column of a Table has one type, so a knob's values are text unless all are numbers."""
    spaces = {record["id"]: record["tuning"].get("space", {}) for record in records}
    points = defaultdict(list)
    for record in (record for record in records if record["latency_us"]):
        for knob in spaces.get(search_of(record), ()):
            points[knob].append([record["knobs"].get(knob), record["latency_us"], title(record)])
    return {
        knob: rows
        if all(type(row[0]) in (int, float) for row in rows)
        else [[json.dumps(x), *rest] for x, *rest in rows]
        for knob, rows in points.items()
    }


def summary_run(records: Sequence[Record]) -> Run:
    sweep, env = str(records[0]["sweep"]), records[0]["env"]
    counts = Counter(name for record in records for name in (record["status"], outcome(record)))
    extras = sorted({name for record in records for name in record["metrics"]} - set(COLUMNS))
    rows = [[*COLUMNS, *extras]]
    for record in records:
        texts = {"variant": " ".join(variant_words(record)), "flags": " ".join(record["flags"])}
        rows.append([texts.get(key, record[key]) for key in COLUMNS] + [record["metrics"].get(key) for key in extras])
    return Run(
        id=_digest([sweep, sorted([str(record["id"]), str(record["finished"])] for record in records)]),
        name=f"summary {sweep}",
        group=sweep,
        job_type="summary",
        config={"sweep": sweep} | {key: env.get(key) for key in ("gpu", "commit")},
        metrics={"cases": len(records)} | {f"count/{name}": counts[name] for name in (*STATUSES, "win", "tie", "loss")},
        failed=False,
        rows=rows,
        knobs=_latency_by_knob(records),
    )
