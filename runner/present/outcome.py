"""Whether a case won or lost against its baseline, or why it has no speed-up."""

from runner.present.numbers import edges, is_baseline
from runner.records.schema import FINE, Record

TIE = 1.01  # a speed-up this near to 1 is a tie, however narrow its interval


def outcome(record: Record) -> str:
    """One of failure, loss, tie, win, baseline and none."""
    value = record["speedup"]
    if record["status"] not in FINE:
        return "failure"
    if not value or record["status"] != "pass":
        return "none"
    if is_baseline(record):
        return "baseline"
    if value > TIE and (record["speedup_low"] or value) > 1:
        return "win"
    return "loss" if value < 1 / TIE and (record["speedup_high"] or value) < 1 else "tie"


def why_no_speedup(record: Record) -> str:
    if record["status"] != "pass":
        return f"{record['status']}: {record['reason']}" if record["reason"] else record["status"]
    if not record["latency_us"]:
        return f"not timed; {edges(record)}".rstrip("; ")
    if record["task"] == "candidate":
        return "a candidate that was timed briefly, and by itself"
    if notes := [note for note in record["notes"] if note.startswith("baseline ")]:
        return "; ".join(notes)
    if "baseline=none" in (record["command"] or "").split() or record["task"] == "profile":
        return "no baseline was asked for"
    return "it has no baseline that runs here"
