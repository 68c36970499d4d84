"""How a sweep ends: its table, read back from the stored records, and its exit code."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from runner.present.breakdown import breakdowns, print_breakdowns
from runner.present.scores import score_lines
from runner.present.table import Row, console, print_table
from runner.records.folder import RESULTS, read_manifest, read_records
from runner.records.schema import FINE, STATUSES


def tally(statuses: Iterable[str]) -> str:
    counts = Counter(statuses)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status]) or "no records"


def summarize(folder: Path, ids: Iterable[str]) -> int:
    """Print the records of these cases, in this order. Gives 0 if all are there, none failed and one passed."""
    rows: dict[str, Row | None] = dict.fromkeys(ids)
    show = read_manifest(folder).get("show", ())
    for record in read_records(folder):
        if record["id"] in rows:
            rows[record["id"]] = Row.of(record, folder, show)
    found = [row for row in rows.values() if row]
    if found:
        print_table(found)
        print_breakdowns(breakdowns(folder, read_records(folder)))
        for line in score_lines(record for record in read_records(folder) if record["id"] in rows):
            console().print(line)
    statuses = [row.status for row in found]
    unfinished = f", {len(rows) - len(found)} not finished" * (len(found) < len(rows))
    print(f"{tally(statuses)}{unfinished}. Records: {folder / RESULTS}")
    return 0 if not unfinished and "pass" in statuses and all(status in FINE for status in statuses) else 1
