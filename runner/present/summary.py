"""How a sweep ends: its table, read back from the stored records, and its exit code."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from runner.present.breakdown import breakdowns, print_breakdowns
from runner.present.profiles import print_profiles
from runner.present.scores import score_lines
from runner.present.table import Row, console, print_table
from runner.present.tuning import print_searches
from runner.records.folder import RESULTS, read_manifest, read_records
from runner.records.schema import FINE, STATUSES, Record, search_of


def tally(statuses: Iterable[str]) -> str:
    counts = Counter(statuses)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status]) or "no records"


def summarize(folder: Path, ids: Iterable[str]) -> int:
    """Print the records of these cases, in this order. Gives 0 if all are there, none failed and one passed."""
    rows: dict[str, Row | None] = dict.fromkeys(ids)
    by_task: dict[str, list[Record]] = {"profile": [], "tune": [], "candidate": []}
    show = read_manifest(folder).get("show", ())
    for record in read_records(folder):
        if record["id"] in rows:
            rows[record["id"]] = Row.of(record, folder, show)
        if record["task"] in by_task and (search_of(record) or record["id"]) in rows:
            by_task[record["task"]].append(record)
    found = [row for row in rows.values() if row]
    if found:
        print_table(found)
        print_breakdowns(breakdowns(folder, read_records(folder)))
        for line in score_lines(record for record in read_records(folder) if record["id"] in rows):
            console().print(line)
    print_profiles(by_task["profile"], folder)
    print_searches(by_task["tune"], by_task["candidate"], folder)
    statuses = [row.status for row in found]
    unfinished = f", {len(rows) - len(found)} not finished" * (len(found) < len(rows))
    print(f"{tally(statuses)}{unfinished}. Records: {folder / RESULTS}")
    statuses += [record["status"] for record in by_task["candidate"] if record["status"] not in FINE]
    return 0 if not unfinished and "pass" in statuses and all(status in FINE for status in statuses) else 1
