"""The record's fields. docs/records.md says what each means."""

import math
from datetime import UTC, datetime
from typing import Any

Record = dict[str, Any]

SCHEMA = 1
FINE = ("pass", "unsupported")
STATUSES = (*FINE, "wrong", "oom", "error", "crash", "timeout")
METRICS = (
    *("latency_us", "latency_low", "latency_high", "wall_us", "samples"),
    *("baseline_latency_us", "baseline_wall_us", "speedup", "speedup_low", "speedup_high", "peak_mib", "saved_mib"),
    *("max_abs", "max_rel", "rel_l2", "cosine", "tflops", "gbps", "roofline", "setup_s", "baseline_setup_s"),
    *("host_us", "clock_mhz", "power_w", "energy_mj", "baseline_energy_mj"),
)
NAMES = ("kernel", "shape", "dtype", "backend", "mode", "recipe")


def blank() -> Record:
    return {
        "schema": SCHEMA,
        **dict.fromkeys(("id", *NAMES, "seed", "impl", "problem", "count", "task")),
        **{key: {} for key in ("dims", "options", "knobs", "variant")},
        **dict.fromkeys(("status", "reason", "phase", "baseline", *METRICS, "gradcheck", "wrong")),
        **{key: {} for key in ("outputs", "sensitivity", "metrics", "seconds", "env", "fingerprint", "tuning")},
        **{key: [] for key in ("flags", "notes", "untimed", "edges", "launches")},
        **dict.fromkeys(("command", "log", "error_map", "trace", "ncu_report", "diagnosis", "sweep", "finished")),
    }


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def new_record(*parts: Record) -> Record:
    """Every field is there, and unknown numbers are null."""
    record = blank() | {"finished": datetime.now(UTC).isoformat(timespec="milliseconds")}
    for part in parts:
        record |= part
    return _without_nan(record)


def search_of(record: Record) -> str | None:
    """For a candidate of `tune`, the id of the case whose search tried it."""
    return (record["id"] or "").rpartition("-")[0] if record["task"] == "candidate" else None


def variant_words(record: Record) -> list[str]:
    """What sets a case apart beyond its kernel, shape, dtype and backend."""
    words = [
        str(record[key]) for key, usual in (("mode", "fwd"), ("recipe", "usual")) if record[key] not in (usual, None)
    ]
    words += [f"seed={record['seed']}"] * bool(record["seed"])
    for key, value in record["variant"].items():
        words.append(f"{key.rpartition('.')[2]}={str(value).lower() if isinstance(value, bool) else value}")
    return words


def title(record: Record) -> str:
    return " ".join([*(record[key] for key in NAMES[:4] if record[key]), *variant_words(record)])
