"""What `profile` prints below its table: the backends of a case side by side, and then each one's launches."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.present import numbers
from runner.present.labels import case_words, grouped, joined, label, launch_name
from runner.present.table import WIDTH, aligned, console
from runner.records.schema import Record, title

Launch = dict[str, Any]
MOST_ROWS = 24
COUNTERS = {
    "tensor": "tensor cores",
    "dram": "DRAM",
    "l2": "L2",
    "l2_hits": "L2 hits",
    "bank_conflicts": "bank conflicts",
}


def gaps(launches: Sequence[Launch]) -> list[float]:
    """Before each launch, the microseconds in which none ran."""
    found, reached = [], 0.0
    for launch in launches:
        start = launch.get("start_us") or 0
        found.append(max(start - reached, 0))
        reached = max(reached, start + (launch.get("us") or 0))
    return found


def _sizes(sizes: Sequence[int]) -> str:
    """Without the trailing ones."""
    return "×".join(map(str, sizes)).removesuffix("×1").removesuffix("×1")


def cells(launch: Launch) -> dict[str, str]:
    """A kernel's resources as text, by their headings. A copy and an operator have none."""
    found = {}
    if "registers" in launch:
        found = {"grid": _sizes(launch["grid"]), "block": _sizes(launch["block"]), "regs": str(launch["registers"])}
        found["spills"] = "?" if launch.get("local_bytes") is None else f"{launch['local_bytes']} B"
        found["shared"] = f"{launch['shared_bytes'] / 1024:.3g} KiB" if launch["shared_bytes"] else "0"
    if "occupancy" in launch:
        limiter = {"registers": "regs", "shared memory": "shared"}.get(launch["limiter"], launch["limiter"])
        found |= {"occupancy": f"{launch['occupancy']:.0%} {limiter}", "waves": f"{launch['waves']:.2f}"}
    return found


def counter_cells(launch: Launch) -> dict[str, str]:
    counters = launch.get("counters", {})
    found = {heading: f"{counters[key]:.0%}" for key, heading in COUNTERS.items() if key in counters}
    stalls = ", ".join(f"{name} {share:.0%}" for name, share in counters.get("stalls", {}).items())
    return found | ({"stalls": stalls} if stalls else {})


def _table(rows: Sequence[dict[str, str]]) -> list[list[str]]:
    headings = list(dict.fromkeys(heading for row in rows for heading in row if row[heading]))
    return [headings, *([row.get(heading, "") for heading in headings] for row in rows)]


def _launch_lines(record: Record) -> Iterator[str]:
    launches, noun = record["launches"], "launch" if record["env"].get("device") == "cuda" else "operator"
    shown, rest = launches[:MOST_ROWS], launches[MOST_ROWS:]
    rows = [
        {"time": numbers.duration(launch["us"]), "gap": numbers.duration(gap or None)} | cells(launch)
        for launch, gap in zip(shown, gaps(shown), strict=True)
    ]
    room = max(WIDTH - 4 - max(map(len, aligned(_table(rows), 0))), 16)
    names = (launch_name(launch["name"]) for launch in shown)
    rows = [{noun: x if len(x) <= room else f"{x[: room - 1]}…"} | row for x, row in zip(names, rows, strict=True)]
    heading, *lines = aligned(_table(rows), 1)
    yield heading
    for launch, line in zip(shown, lines, strict=True):
        yield line
        counted = "; ".join(map(" ".join, counter_cells(launch).items()))
        yield from textwrap.wrap(counted, WIDTH - 2, initial_indent="    ", subsequent_indent="    ")
    if rest:
        yield f"and {len(rest)} more, which take {numbers.duration(sum(launch['us'] for launch in rest))}"


def _overall(record: Record) -> dict[str, str]:
    """A call's totals, and the figures of its longest launch."""
    launches = record["launches"]
    longest = max(launches, key=lambda launch: launch["us"], default={"us": None})
    totals = {
        "latency": numbers.duration(record["latency_us"]),
        "host": numbers.duration(record["host_us"]),
        "launches" if record["env"].get("device") == "cuda" else "operators": str(len(launches)),
        "gaps": numbers.duration(math.fsum(gaps(launches)) or None),
        "the longest": numbers.duration(longest["us"]),
    }
    details = cells(longest) | counter_cells(longest)
    return totals | {f"  {name}": text.partition(",")[0] for name, text in details.items()}


def print_profiles(records: Sequence[Record], folder: Path) -> None:
    out, records = console(), [record for record in records if record["status"] == "pass"]
    for group in grouped(records, lambda record: (record["kernel"], *case_words(record).values())):
        if len(group) > 1:
            out.print(f"{joined(group[0]['kernel'], *case_words(group[0]).values())}, side by side", style="bold")
            columns = [{" ": name.backend} | _overall(record) for name, record in zip(label(group), group, strict=True)]
            for line in aligned(list(zip(*_table(columns), strict=True)), 1):
                out.print(f"  {line}")
            out.print()
        for record in group:
            host = f", host {numbers.duration(record['host_us'])}" * bool(record["host_us"])
            out.print(f"{title(record)}: {numbers.duration(record['latency_us'])}{host}", style="bold")
            for line in _launch_lines(record) if record["launches"] else ():
                out.print(f"  {line}")
            if record["diagnosis"]:
                out.print(f"  Diagnosis: {record['diagnosis']}.", style="bold cyan")
            if record["ncu_report"]:
                out.print(f"  For Nsight Compute: {folder / record['ncu_report']}", style="dim")
            out.print()
