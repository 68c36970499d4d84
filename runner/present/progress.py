"""Progress on standard error: a bar on a terminal, a line for each case in a log."""

from types import TracebackType

from rich import progress

from runner.present.table import console
from runner.records.schema import Record, title


class Progress:
    def __init__(self, total: int, animated: bool = True) -> None:
        self.total, self.done = total, 0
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

    def show(self, activity: str) -> None:
        self.bar.update(self.task, description=activity)

    def skip(self, count: int) -> None:
        self.done += count
        self.bar.advance(self.task, count)

    def finish(self, record: Record) -> None:
        self.skip(1)
        if self.bar.disable:
            self.out.print(f"[{self.done}/{self.total}] {title(record)}: {record['status']}")
