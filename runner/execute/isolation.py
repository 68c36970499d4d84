"""Where a task runs: in a fresh child of the fork server, or in this very process."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runner.errors import RunError, UsageError
from runner.execute.helper import Helper
from runner.execute.tasks import perform


@dataclass(frozen=True)
class Outcome:
    kind: str  # result, error, crash or timeout
    value: Any  # the result, or what went wrong
    phase: str = "start"


def _quiet(phase: str) -> None:
    pass


class Forked:
    def __init__(self, gpu: str | None = None) -> None:
        self.environ = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        self._helper = Helper("runner.execute.server", self.environ)
        self._busy = self._closed = False

    def run(
        self,
        task: str,
        arguments: dict[str, Any],
        timeout: float,
        log: str = os.devnull,
        announce: Callable[[str], None] = _quiet,
    ) -> Outcome:
        phase = None
        try:
            self._helper.connection.send({"task": task, "arguments": arguments, "timeout": timeout, "log": log})
            self._busy = task == "case"
            while (message := self._helper.connection.recv())[0] == "phase":
                announce(phase := message[1])
        except (EOFError, OSError):
            if self._closed or phase is None:
                raise RunError(f"the process that forks cases has stopped: {self._helper.last_words()}") from None
            self._helper.close(1)
            self._helper = Helper("runner.execute.server", self.environ)
            return Outcome("crash", "the process that forked it was killed", phase)
        if message[0] == "usage":
            raise UsageError(message[1])
        return Outcome(message[0], message[1], phase or "start")

    def close(self) -> None:
        self._closed = True
        self._helper.close(10 if self._busy else 0.3)  # an idle one may still be importing torch


class InProcess:
    """No isolation and no time-out: a debugger or a profiler sees everything."""

    def run(
        self,
        task: str,
        arguments: dict[str, Any],
        timeout: float,
        log: str = os.devnull,
        announce: Callable[[str], None] = _quiet,
    ) -> Outcome:
        return Outcome("result", perform(task, arguments | ({"isolated": False} if task == "case" else {}), announce))

    def close(self) -> None:
        pass


Isolation = Forked | InProcess
