"""What a record, and a whole sweep, look like as W&B runs."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.plan.case import digest
from runner.plan.trees import leaves
from runner.records.schema import FINE, METRICS, NAMES, STATUSES, Record, title, variant_words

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


@dataclass(frozen=True)
class Dashboard:
    name: str


@dataclass(frozen=True)
class Receipt:
    link: str | None  # None offline
    run_id: str | None


def _flat(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list) else value


def case_run(record: Record) -> Run:
    env = record["env"]
    # W&B reads a dot in a key as nesting.
    nested = {
        "dim": record["dims"],
        "option": record["options"],
        "knob": record["knobs"],
        "version": env.get("versions", {}),
    }
    config = {key: record[key] for key in (*NAMES, "seed", "sweep", "baseline", "command")}
    config |= {key: env.get(key) for key in ("device", "gpu", "driver", "torch", "timer", "commit", "dirty", "host")}
    config |= {key.replace(".", "_"): _flat(value) for key, value in leaves(nested)}
    config |= {
        "variant": " ".join(variant_words(record)),
        "case": title(record),
        "finished": record["finished"],
    }
    config["case_at_commit"] = f"{title(record)} @ {(env.get('commit') or 'no commit')[:9]}"
    failed = record["status"] not in FINE
    metrics = {key: record[key] for key in METRICS} | {
        f"metrics/{key}": value for key, value in record["metrics"].items()
    }
    metrics |= {"status": record["status"], "reason": record["reason"], "failed": int(failed)}
    return Run(
        id=digest([record["sweep"], record["id"], record["finished"]]),
        name=title(record)[:128],
        group=str(record["sweep"]),
        job_type="case",
        config=config,
        metrics={key: value for key, value in metrics.items() if value is not None},
        failed=failed,
        tags=[str(tag)[:64] for tag in (record["kernel"], record["status"], *record["flags"])],
    )


def summary_run(records: Sequence[Record]) -> Run:
    sweep, env = str(records[0]["sweep"]), records[0]["env"]
    counts = Counter(record["status"] for record in records)
    extras = sorted({name for record in records for name in record["metrics"]})
    rows = [[*COLUMNS, *extras]]
    for record in records:
        texts = {"variant": " ".join(variant_words(record)), "flags": " ".join(record["flags"])}
        rows.append([texts.get(key, record[key]) for key in COLUMNS] + [record["metrics"].get(key) for key in extras])
    return Run(
        id=digest([sweep, sorted([str(record["id"]), str(record["finished"])] for record in records)]),
        name=f"summary {sweep}",
        group=sweep,
        job_type="summary",
        config={"sweep": sweep} | {key: env.get(key) for key in ("gpu", "commit")},
        metrics={"cases": len(records)} | {f"count/{status}": counts[status] for status in STATUSES},
        failed=False,
        rows=rows,
    )
