"""The parent's handle on the writer process. No call waits for much longer than its patience."""

import contextlib
from pathlib import Path
from typing import Any

from runner.execute.helper import Helper
from runner.tracking.account import Destination
from runner.tracking.runs import Dashboard, NotSent, Run

START_TIMEOUT = 120  # importing the client, which involves no server
GRACE = 1.5  # the client times out first, because it knows why


class Ledger:
    """The runs that a folder remembers logging, one on each line, with where they went."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "wandb" / "published.txt"

    @staticmethod
    def _place(to: Destination) -> str:
        return f"{to.server} {to.entity or ''}/{to.project} " if to.mode == "online" else "offline "

    def ids(self, to: Destination) -> set[str]:
        lines = self.path.read_text(errors="replace").splitlines() if self.path.exists() else []
        return {line.removeprefix(self._place(to)) for line in lines if line.startswith(self._place(to))}

    def add(self, to: Destination, run_id: str) -> None:
        # Without its line a run is offered again, and W&B knows it by its id.
        with contextlib.suppress(OSError), self.path.open("a") as file:
            print(self._place(to) + run_id, file=file)


class Client:
    def __init__(self, folder: Path, destination: Destination, patience: float) -> None:
        self.folder, self.destination, self.patience = folder.resolve(), destination, patience
        self.link: str | None = None
        self.replaced = 0  # runs that had been deleted on W&B, and were sent under a new id
        self._helper = Helper("runner.tracking.writer", {"WANDB_MODE": destination.mode})
        self._ready = False

    def send(self, item: Run | Dashboard) -> None:
        """Raises NotSent unless all of it arrived."""
        try:
            self._ready = self._ready or self._receive(START_TIMEOUT)
            self._helper.connection.send((item, self.destination, self.folder, self.patience))
            while (reply := self._receive(self.patience + GRACE)) is None:  # a step is done, and another follows
                pass
        except (EOFError, OSError):
            raise NotSent(self._helper.last_words()) from None
        if isinstance(reply, NotSent):
            raise reply
        self.link, self.replaced = reply.link, self.replaced + reply.replaced
        if isinstance(item, Run):
            Ledger(self.folder).add(self.destination, item.id)

    def _receive(self, patience: float) -> Any:
        if not self._helper.connection.poll(patience):
            raise NotSent(f"no answer from {self.destination.server} in {self.patience:g} s")
        return self._helper.connection.recv()

    def farewell(self) -> str:
        deleted = f" ({self.replaced} had been deleted there, and now have new ids)" * bool(self.replaced)
        return f"{self.link or ''}{deleted}"

    def close(self, patience: float = 0) -> None:
        self._helper.close(patience)
