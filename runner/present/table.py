"""Records as a table that fits 100 columns, and below it what failed and why."""

import html
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from runner.present import numbers
from runner.present.flags import FLAGS
from runner.present.labels import FIELDS, grouped, joined, label, reading_order
from runner.present.text import printable
from runner.records.schema import Record, title

WIDTH = 100
HEADER = ("backend", "status", "latency", "wall", "speed-up", "rate", "peak", "rel_l2")
STYLES = {"pass": "green", "unsupported": "dim", "unchecked": "yellow"}
CSS = {
    "green": "color:#2a9d55",
    "dim": "opacity:.65",
    "yellow": "color:#b87a00",
    "red": "color:#e0443a",
    "left": "text-align:left",
}
Line = tuple[str, str]  # a style and a text


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def console(stderr: bool = False) -> Console:
    """Text stays text: no markup, no escape codes but our own, and no line is folded."""
    return _Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The first `left` columns go to the left, the rest to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(w) if i < left else cell.rjust(w) for i, (cell, w) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


@dataclass(frozen=True)
class Row:
    """As much of a record as the table shows; whole records of a long sweep would fill memory."""

    head: Record
    status: str
    cells: tuple[str, ...]
    flags: tuple[str, ...]
    remarks: tuple[Line, ...]  # to go below the table
    device: str
    extras: str

    @classmethod
    def of(cls, record: Record, folder: Path = Path(), show: Sequence[str] = ()) -> "Row":
        env, status = record["env"], record["status"]
        cells = (
            record["backend"],
            status,
            numbers.duration(record["latency_us"]),
            numbers.duration(record["wall_us"]),
            numbers.speedup(record),
            numbers.rate(record),
            numbers.memory(record["peak_mib"]),
            numbers.error(record["rel_l2"]),
        )
        device = f"{env.get('gpu') or env.get('cpu')}, torch {env.get('torch')}, timer {env.get('timer')}"
        return cls(
            {key: record[key] for key in FIELDS},
            status,
            cells,
            () if status == "unsupported" else tuple(record["flags"]),
            tuple(_remarks(record, folder)),
            device if env.get("torch") else "",
            "; ".join(filter(None, [numbers.edges(record), numbers.load(record), numbers.extras(record, show)])),
        )

    @property
    def verdict(self) -> str:
        return "unchecked" if self.status == "pass" and "unchecked" in self.flags else self.status


def _remarks(record: Record, folder: Path) -> Iterator[Line]:
    if record["status"] == "unsupported":
        yield "dim", f"unsupported: {joined(record['kernel'], record['backend'])}: {record['reason']}"
    elif record["status"] != "pass":
        log = f"  [log: {folder / record['log']}]" if record["log"] else ""
        yield "red", f"{record['status']}: {title(record)}: {record['reason']}{log}"
    for note in record["notes"]:
        # A note on the baseline is the same for every backend, and is printed once.
        about = joined(record["kernel"], record["shape"]) if note.startswith("baseline ") else title(record)
        yield "yellow", f"note: {about}: {note}"


def _blocks(rows: Sequence[Row]) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
    """A heading, and the cells of the rows that have the same inputs and the same baseline."""
    labels = label([row.head for row in rows])
    for group in grouped(reading_order(labels), lambda i: (labels[i].kernel, labels[i].group)):
        first, cases = labels[group[0]], grouped(group, lambda i: labels[i].case)
        heading = joined(first.kernel, first.shared, first.group)
        if len(cases) > 1:
            yield heading, []
        for case in cases:
            name = labels[case[0]].case if len(cases) > 1 else joined(heading, labels[case[0]].case)
            baselines = list(dict.fromkeys(labels[i].baseline for i in case if labels[i].baseline)) or [""]
            for baseline in baselines:
                members = [i for i in case if (labels[i].baseline or baselines[0]) == baseline]
                cells = [
                    (labels[i].backend + "*" * bool(rows[i].flags), rows[i].verdict, *rows[i].cells[2:], rows[i].extras)
                    for i in members
                ]
                yield " " * (len(cases) > 1) + ", against ".join(filter(None, [name or "defaults", baseline])), cells


def _footnotes(rows: Sequence[Row]) -> Iterator[Line]:
    for flag in dict.fromkeys(flag for row in rows for flag in row.flags):
        names = list(dict.fromkeys(joined(r.head["kernel"], r.head["backend"]) for r in rows if flag in r.flags))
        yield "", f"* {flag} ({', '.join(names[:3])}{', …' * (len(names) > 3)}): {FLAGS.get(flag, '')}".rstrip(": ")
    remarks = dict.fromkeys(remark for row in rows for remark in row.remarks)
    yield from sorted(remarks, key=lambda remark: ("dim", "yellow", "red").index(remark[0]))


def _lines(rows: Sequence[Row]) -> Iterator[Text]:
    blocks = list(_blocks(rows))
    columns = zip(HEADER, *(cells[:-1] for _, members in blocks for cells in members), strict=True)
    table = list(zip(*(column for i, column in enumerate(columns) if i < 2 or any(column[1:])), strict=True))
    room = WIDTH - 4 - max(map(len, aligned([cells[1:] for cells in table], 1)))
    lines = iter(aligned([(name * (len(name) <= room), *rest) for name, *rest in table], 2))
    yield from (Text(printable(device)) for device in dict.fromkeys(row.device for row in rows if row.device))
    yield Text(f"\n  {next(lines)}", "bold")
    for heading, members in blocks:
        yield from (Text(line, "bold") for line in textwrap.wrap(printable(heading), WIDTH, subsequent_indent="    "))
        for name, status, *_, extras in members:
            if len(name) > room:
                yield Text(f"  {printable(name)}")
            text = Text(f"  {next(lines)}")
            text.highlight_regex(rf"(?<=  ){re.escape(status)}(?=  |$)", STYLES.get(status, "bold red"))
            yield text
            yield from (Text(f"      {line}", "dim") for line in textwrap.wrap(printable(extras), WIDTH - 6))
    yield Text()
    yield from (Text(printable(line), style) for style, line in _footnotes(rows))


def print_table(rows: Sequence[Row]) -> None:
    console().print(Text("\n").join(_lines(rows)))


def as_text(records: Sequence[Record], folder: Path = Path()) -> str:
    """What `print_table` prints, without colour."""
    return "\n".join(line.plain for line in _lines([Row.of(record, folder) for record in records])).strip("\n")


def as_html_table(records: Sequence[Record], folder: Path = Path()) -> str:
    """The same, for a notebook. Its colours suit a light theme and a dark one."""

    def tag(name: str, text: str, style: str = "", span: int = 1) -> str:
        return f'<{name} colspan="{span}" style="{CSS.get(style, "")}">{html.escape(printable(text))}</{name}>'

    def line(name: str, cells: Sequence[str], style: str) -> str:
        return "".join([tag(name, cells[0], "left"), tag(name, cells[1], style), *(tag(name, x) for x in cells[2:])])

    rows = [Row.of(record, folder) for record in records]
    lines = [line("th", HEADER, "")]
    for heading, members in _blocks(rows):
        lines.append(tag("th", heading, "left", len(HEADER)))
        lines += [line("td", cells[:-1], STYLES.get(cells[1], "red")) for cells in members]
    notes = [
        *(("dim", device) for device in dict.fromkeys(row.device for row in rows if row.device)),
        *_footnotes(rows),
    ]
    below = "".join(f'<div style="{CSS.get(style, "")}">{html.escape(printable(text))}</div>' for style, text in notes)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>{below}"
