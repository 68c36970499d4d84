"""The types of what is stored. A file that was edited, or written by another tool, is checked as it is read."""

import json
from typing import Any

from runner.records.schema import METRICS, NAMES

# A type is `str`, `int`, `float` (any number), SIZE, `object` (anything), [the type of each item], or {key: type},
# where the key `str` stands for every other key. Only `str`, `int`, `float`, SIZE and `object` may be null.
SIZE = "size"
NOUNS = {str: "text", int: "a whole number", float: "a number", SIZE: "a number of 0 or more"}
LARGEST = 1e308

RECORD = {
    **dict.fromkeys(("id", *NAMES, "impl", "problem", "status", "reason", "phase", "baseline"), str),
    **dict.fromkeys(("command", "log", "error_map", "trace", "ncu_report", "diagnosis", "sweep", "finished"), str),
    **dict.fromkeys(METRICS, SIZE),
    **dict.fromkeys(("saved_mib", "peak_mib", "cosine"), float),
    **{key: {} for key in ("dims", "options", "knobs", "variant", "metrics", "seconds")},
    **{key: [str] for key in ("flags", "notes", "untimed")},
    "seed": int,
    "count": SIZE,
    "edges": [dict.fromkeys(("name", "status", "reason", "command"), str)],
    "launches": [
        dict.fromkeys(("us", "start_us", "registers", "shared_bytes", "local_bytes", "occupancy", "waves"), SIZE)
        | {"name": str, "limiter": str, "grid": [int], "block": [int], "counters": {"stalls": {str: SIZE}, str: SIZE}}
    ],
    "tuning": {"space": {str: [object]}, "size": SIZE, "seconds": SIZE, "statuses": {str: SIZE}, "key": {str: str}},
    "outputs": {str: dict.fromkeys(("rel_l2", "max_rel"), float)},
    "fingerprint": {"sources": {}},
    "env": dict.fromkeys(("gpu", "cpu", "torch", "timer", "commit"), str)
    | {"copy_gbps": SIZE, "matmul_tflops": {str: SIZE}, "versions": {}},
}
MANIFEST = {
    "sweep": str,
    "show": [str],
    "wandb": dict.fromkeys(("mode", "project", "entity"), object),
    "breakdown": {"stacks": [str], "parts": [{"name": str, "times": SIZE, "cases": {str: [str]}}]},
}


def mismatch(value: Any, kind: Any, name: str = "") -> str | None:
    """A sentence on the first part of `value` that is not of its type, or None if all are."""
    if isinstance(kind, dict) and isinstance(value, dict):
        for key, item in value.items():
            if (inner := kind.get(key, kind.get(str))) is not None and (
                found := mismatch(item, inner, f"{name}.{key}" if name else key)
            ):
                return found
        return None
    if isinstance(kind, list) and isinstance(value, list):
        if None in value and kind[0] is not object:
            return f"{name} must not hold null"
        return next(filter(None, (mismatch(item, kind[0], f"{name}[{i}]") for i, item in enumerate(value))), None)
    if isinstance(kind, dict | list):
        wanted = "a list" if isinstance(kind, list) else "an object"
    elif value is None or kind is object or _is(value, kind):
        return None
    else:
        wanted = NOUNS[kind]
    return f"{name or 'it'} must be {wanted}, not {json.dumps(value)[:60]}"


def _is(value: Any, kind: Any) -> bool:
    if kind in (str, int):
        return type(value) is kind
    return type(value) in (int, float) and (0 if kind == SIZE else -LARGEST) <= value <= LARGEST
