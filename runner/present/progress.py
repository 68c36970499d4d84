"""Progress on standard error: a line for each case as it ends, and on a terminal a bar below them."""

import time
from types import TracebackType

from rich import progress

from runner.present import numbers
from runner.present.table import console
from runner.present.text import printable
from runner.records.schema import Record, title

LOG_INTERVAL_S = 15


class Progress:
    def __init__(self, total: int, animated: bool = True) -> None:
        self.total, self.done = total, 0
        self._last_line = time.monotonic() - LOG_INTERVAL_S + 2
        self.out = console(stderr=True)
        self.bar = progress.Progress(
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self.out,
            transient=True,
            refresh_per_second=4,
            disable=not (animated and self.out.is_terminal),
        )
        self.task = self.bar.add_task("starting", total=total)

    def __enter__(self) -> "Progress":
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def show(self, activity: str, is_long: bool = False) -> None:
        """A log, which has no bar, gets a line now and then while a long activity goes on."""
        self.bar.update(self.task, description=printable(activity))
        if is_long and self.bar.disable and time.monotonic() > self._last_line + LOG_INTERVAL_S:
            self._print(activity)

    def expect(self, total: int) -> None:
        self.total = total
        self.bar.update(self.task, total=total)

    def skip(self, count: int) -> None:
        self.done += count
        self.bar.advance(self.task, count)

    def finish(self, record: Record) -> None:
        self.skip(1)
        figures = [record["status"], numbers.duration(record["latency_us"])]
        if record["speedup"] and record["baseline"] != record["backend"]:
            figures.append(f"{record['speedup']:.3g}× {record['baseline']}")
        self._print(f"{title(record)}: {', '.join(filter(None, figures))}")

    def _print(self, line: str) -> None:
        self._last_line = time.monotonic()
        self.out.print(f"[{self.done}/{self.total}] {line}")
