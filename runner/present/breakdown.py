"""Where the time of a whole goes, as a sum of parts that were measured alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from runner.present import numbers
from runner.present.labels import short_names
from runner.present.markdown import escape, markdown_table
from runner.present.table import WIDTH, aligned, console
from runner.present.text import printable
from runner.records.folder import read_manifest
from runner.records.schema import Record

LETTERS = "abcdefghijklmnopqrstuvwxyz"
COLOURS = ("blue", "yellow", "green", "magenta", "cyan", "red")
Share = dict[str, Any]  # backend and microseconds


@dataclass(frozen=True)
class Breakdown:
    title: str
    parts: list[str]
    stacks: dict[str, dict[str, Share | None]]  # a part that a stack goes without is absent; None if no case passed

    def total(self, stack: str) -> float:
        return sum(share["microseconds"] for share in self.stacks[stack].values() if share)

    def rows(self) -> list[list[str]]:
        def cell(shares: dict[str, Share | None], part: str) -> str:
            share = shares.get(part)
            return (
                f"{share['backend']} {numbers.duration(share['microseconds'])}" if share else "none" * (part in shares)
            )

        sums = [
            numbers.duration(self.total(name)) if all(shares.values()) else "incomplete"
            for name, shares in self.stacks.items()
        ]
        body = ([part, *(cell(shares, part) for shares in self.stacks.values())] for part in self.parts)
        return [["part", *self.stacks], *body, ["sum of parts", *sums]]

    def markdown(self) -> str:
        header, *rows = self.rows()
        return f"\n{escape(self.title)}\n\n{markdown_table(header, rows)}"


def breakdowns(folder: Path, records: Iterable[Record]) -> list[Breakdown]:
    """One for each shape, if the folder's experiment has stacks. A part takes the fastest case that passed."""
    if not (plan := read_manifest(folder).get("breakdown")):
        return []
    wanted = {name for part in plan["parts"] for names in part["cases"].values() for name in names}
    found = {record["id"]: record for record in records if record["id"] in wanted}
    short = short_names(record["backend"] for record in found.values())

    def share(names: list[str], shape: str, times: int) -> Share | None:
        candidates = (found[name] for name in names if name in found and found[name]["shape"] == shape)
        timed = (record for record in candidates if record["status"] == "pass" and record["latency_us"])
        best = min(timed, key=lambda record: record["latency_us"], default=None)
        return best and {"backend": short[best["backend"]], "microseconds": times * best["latency_us"]}

    labelled = {part["name"] + f" ×{part['times']}" * (part["times"] > 1): part for part in plan["parts"]}
    return [
        Breakdown(
            f"{shape}: a sum of parts, not one measured run",
            list(labelled),
            {
                stack: {
                    label: share(part["cases"][stack], shape, part["times"])
                    for label, part in labelled.items()
                    if stack in part["cases"]
                }
                for stack in plan["stacks"]
            },
        )
        for shape in dict.fromkeys(record["shape"] for record in found.values())
    ]


def print_breakdowns(found: list[Breakdown]) -> None:
    """A table whose rows have letters, and below it a bar of those letters for each stack."""
    out = console()
    for breakdown in found:
        out.print(f"\n{breakdown.title}", style="bold")
        marks = {part: LETTERS[place % len(LETTERS)] for place, part in enumerate(breakdown.parts)}
        for line in aligned([[marks.get(row[0], ""), *row] for row in breakdown.rows()], 2):
            out.print(f"  {line}")
        margin, longest = max(map(len, breakdown.stacks)), max(map(breakdown.total, breakdown.stacks))
        out.print()
        for stack, shares in breakdown.stacks.items():
            bar, reached = Text(printable(f"  {stack:<{margin}}  ")), 0.0
            for place, part in enumerate(breakdown.parts):
                if share := shares.get(part):
                    before, reached = reached, reached + share["microseconds"] / longest * (WIDTH - margin - 4)
                    bar.append(marks[part] * (round(reached) - round(before)), f"reverse {COLOURS[place % 6]}")
            out.print(bar)
        out.print()
