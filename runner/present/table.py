"""A sweep in the terminal: a table that fits 100 columns, then what failed and why."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.text import Text

from runner.present import numbers
from runner.records.schema import Record, title, variant_words

WIDTH = 100
HEADER = ("backend", "status", "latency", "wall", "speed-up", "rate", "peak", "rel_l2")
STYLES = {"pass": "green", "unsupported": "dim"}
FLAGS = {
    "host_bound": "the caller waits over twice as long as the device works",
    "disturbed": "another process used the GPU, or it slowed itself down",
    "power_capped": "the GPU lowered its clock to stay within its power limit",
    "unsettled": "the time was still drifting when the budget ended",
    "above_roofline": "faster than this device's measured ceilings allow; check the operator's cost",
    "reuses_output": "each call overwrites the last one's output, which peak memory leaves out",
    "interpreted": "run by an interpreter, so the time says nothing about a GPU",
    "emulated": "the numerics of other hardware, reproduced on this one",
}


def console(stderr: bool = False) -> Console:
    """Text stays text: no markup, and no line is folded."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The first `left` columns go to the left, the rest to the right."""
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

    block: str
    cells: tuple[str, ...]
    baseline: str | None
    flags: tuple[str, ...]
    remarks: tuple[tuple[str, str], ...]  # a style and a line, to go below the table
    device: str
    extras: str

    @classmethod
    def of(cls, record: Record, folder: Path, show: Sequence[str] = ()) -> "Row":
        own = {key: value for key, value in record["variant"].items() if key.startswith("backend.")}
        shared = record | {"variant": {key: value for key, value in record["variant"].items() if key not in own}}
        knobs = variant_words({"mode": None, "recipe": None, "seed": 0, "variant": own})
        cells = (
            " ".join([record["backend"].rpartition("/")[2], *knobs]),
            record["status"],
            numbers.duration(record["latency_us"]),
            numbers.duration(record["wall_us"]),
            numbers.speedup(record),
            numbers.rate(record),
            numbers.memory(record["peak_mib"]),
            numbers.error(record["rel_l2"]),
        )
        block = " ".join([record["kernel"], record["shape"], record["dtype"], *variant_words(shared)])
        env, flags = record["env"], () if record["status"] == "unsupported" else tuple(record["flags"])
        device = (
            f"{env.get('gpu') or env.get('cpu')}, torch {env['torch']}, timer {env['timer']}"
            if env.get("torch")
            else ""
        )
        return cls(
            block,
            cells,
            record["baseline"],
            flags,
            tuple(_remarks(record, folder)),
            device,
            numbers.extras(record, show),
        )


def _remarks(record: Record, folder: Path) -> Iterator[tuple[str, str]]:
    if record["status"] == "unsupported":
        yield "dim", f"unsupported: {record['kernel']} {record['backend']}: {record['reason']}"
    elif record["status"] != "pass":
        log = f"  [log: {folder / record['log']}]" if record["log"] else ""
        yield "red", f"{record['status']}: {title(record)}: {record['reason']}{log}"
    for note in record["notes"]:
        yield "yellow", f"note: {record['kernel']} {record['shape']}: {note}"


def print_table(rows: Sequence[Row]) -> None:
    out = console()
    room = WIDTH - 4 - max(map(len, aligned([HEADER[1:], *(row.cells[1:] for row in rows)], 1)))
    names = [row.cells[0] + "*" * bool(row.flags) for row in rows]
    cells = [(name if len(name) <= room else "", *row.cells[1:]) for name, row in zip(names, rows, strict=True)]
    header, *lines = aligned([HEADER, *cells], 2)
    for device in dict.fromkeys(row.device for row in rows if row.device):
        out.print(device)
    out.print(f"\n  {header}", style="bold")
    for block, members in itertools.groupby(zip(rows, names, lines, strict=True), lambda member: member[0].block):
        group = list(members)
        baselines = dict.fromkeys(row.baseline for row, _, _ in group if row.baseline)
        out.print(block + (f", against {' or '.join(baselines)}" if baselines else ""), style="bold")
        for row, name, line in group:
            if len(name) > room:
                out.print(f"  {name}")
            text, status = Text(f"  {line}"), row.cells[1]
            text.highlight_regex(rf"(?<=  ){status}(?=  |$)", STYLES.get(status, "bold red"))
            out.print(text)
            for line in textwrap.wrap(row.extras, WIDTH - 6):
                out.print(f"      {line}", style="dim")
    out.print()
    for flag in dict.fromkeys(flag for row in rows for flag in row.flags):
        flagged = list(
            dict.fromkeys(f"{row.block.split()[0]} {row.cells[0].split()[0]}" for row in rows if flag in row.flags)
        )
        out.print(
            f"* {flag} ({', '.join(flagged[:3])}{', …' * (len(flagged) > 3)}): {FLAGS.get(flag, '')}".rstrip(": ")
        )
    remarks = dict.fromkeys(remark for row in rows for remark in row.remarks)
    for style, line in sorted(remarks, key=lambda remark: ("dim", "yellow", "red").index(remark[0])):
        out.print(line, style=style)
