"""Records as flat rows, for a spreadsheet or for Markdown."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from runner.present import numbers
from runner.present.markdown import markdown_table
from runner.records.schema import METRICS, NAMES, Record, title, variant_words

ENV = ("gpu", "cpu", "timer", "torch", "commit")


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe makes it text."""
    if isinstance(value, dict | list):
        value = json.dumps(value)
    return (
        f"'{value}"
        if isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r"))
        else value
    )


def as_csv(records: Sequence[Record]) -> str:
    rows = [
        {key: record[key] for key in NAMES}
        | {"variant": " ".join(variant_words(record)), "flags": " ".join(record["flags"])}
        | {key: record[key] for key in ("status", "reason", "baseline", *METRICS, "sweep", "command")}
        | {key: record["env"].get(key) for key in ENV}
        | {f"{part}.{name}": value for part in ("metrics", "dims") for name, value in record[part].items()}
        for record in records
    ]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    csv.writer(text).writerows([list(map(_cell, columns)), *([_cell(row.get(key)) for key in columns] for row in rows)])
    return text.getvalue()


def as_markdown(records: Sequence[Record]) -> str:
    header = ("case", "status", "latency", "speed-up", "against", "rate", "peak", "rel_l2", "remarks")
    several = len({record["sweep"] for record in records}) > 1
    rows = (
        (
            title(record) + f" ({record['sweep']})" * several,
            record["status"],
            numbers.duration(record["latency_us"]),
            numbers.speedup(record),
            record["baseline"] or "",
            numbers.rate(record),
            numbers.memory(record["peak_mib"]),
            numbers.error(record["rel_l2"]),
            "; ".join(
                filter(None, [record["reason"], *record["flags"], numbers.extras(record, ["metrics", "gradcheck"])])
            ),
        )
        for record in records
    )
    machines = dict.fromkeys(tuple(str(record["env"].get(key) or "") for key in ENV) for record in records)
    return f"{markdown_table(header, rows)}\n{markdown_table(ENV, machines)}"
