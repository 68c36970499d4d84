"""What `tune` prints below its table: each case's winner and gain, and the candidates that failed."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.present import numbers
from runner.present.labels import joined, word
from runner.present.table import console
from runner.records.schema import FINE, Record, search_of, title
from runner.records.winners import WINNERS

MOST_FAILURES, MOST_REFUSALS = 10, 3  # of one search


def _spelled(knobs: dict[str, Any]) -> str:
    return joined(*(word(*pair) for pair in knobs.items())) or "its defaults"


def verdict(record: Record) -> str:
    """The winner of a search, and its gain."""
    if (winner := record["tuning"].get("winner")) is None:
        return "no winner"
    if not winner:
        return "its defaults are faster than every config that was tried"
    return _spelled(winner) + (f", {numbers.speedup(record)} its defaults" if record["speedup"] else "")


def effort(record: Record) -> str:
    statuses, size, seconds = (record["tuning"].get(key) for key in ("statuses", "size", "seconds"))
    counts = ", ".join(f"{count} {status}" for status, count in (statuses or {}).items())
    return f"{sum((statuses or {}).values())} of {size} configs in {seconds or 0:.0f} s: {counts}".rstrip(": ")


def print_searches(searches: Sequence[Record], candidates: Sequence[Record], folder: Path) -> None:
    out = console()
    for search in (search for search in searches if search["tuning"]):
        out.print(f"{title(search)}: {verdict(search)}", style="bold")
        out.print(f"  {effort(search)}")
        own = [record for record in candidates if search_of(record) == search["id"]]
        refusals = Counter(record["reason"] for record in own if record["status"] == "unsupported")
        for reason, count in refusals.most_common(MOST_REFUSALS):
            out.print(f"  {count} unsupported: {reason}", style="dim")
        failed = [record for record in own if record["status"] not in FINE]
        for record in sorted(failed, key=lambda record: record["status"] != "wrong")[:MOST_FAILURES]:
            knobs = {name: record["knobs"].get(name) for name in search["tuning"]["space"]}
            name = _spelled(knobs if record["variant"] != search["variant"] else {})
            out.print(f"  {record['status'].upper()}: {name}: {record['reason']}", style="bold red")
        if len(failed) > MOST_FAILURES:
            out.print(f"  and {len(failed) - MOST_FAILURES} more that failed", style="bold red")
    if any(search["status"] == "pass" for search in searches):
        _print_where(folder)


def print_unfinished(folder: Path, entries: Sequence[dict[str, Any]]) -> None:
    for entry in entries:
        case = joined(*(entry[key] for key in ("kernel", "dtype", "backend")))
        console().print(f"{case}: the best so far is {_spelled(entry['knobs'])}, from brief samples", style="bold")
    _print_where(folder)


def _print_where(folder: Path) -> None:
    console().print(f"Winners: {folder / WINNERS}. A sweep takes them with {shlex.quote(f'tuned={folder}')}")
