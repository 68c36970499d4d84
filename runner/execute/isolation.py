"""Where a task runs: in a fresh child of the fork server, or in this very process."""

import contextlib
import os
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from runner.errors import RunError, UsageError
from runner.execute.helper import Helper
from runner.execute.tasks import OPENING, WAITING, Announce, perform


@dataclass(frozen=True)
class Outcome:
    kind: str  # result, usage, error, crash or timeout
    value: Any  # the result, or what went wrong
    phase: str = OPENING


def _quiet(phase: str) -> None:
    pass


class Task:
    """The parent's end of one task. supervisor.py is the other."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.began: dict[str, float] = {}  # each phase so far, and the task's own clock when it began
        self.phase = OPENING
        self.outcome: Outcome | None = None
        self.is_paused = False

    @property
    def is_busy(self) -> bool:
        return self.outcome is None and self.phase != WAITING

    def receive(self) -> None:
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            kind, value = "crash", "the process that forked it was killed"
        if kind == "phase":
            self.phase = value[0]
            self.began.setdefault(*value)
        elif kind == "paused":
            self.is_paused = True
        else:
            self.outcome = Outcome(kind, value, self.phase)
            self.connection.close()

    def order(self, order: str, value: Any = None) -> None:
        with contextlib.suppress(OSError):  # `receive` will tell
            self.connection.send((order, value))

    def finish(self, announce: Announce) -> Outcome:
        while True:
            self.receive()
            if self.outcome:
                break
            self.order("answer", announce(self.phase))
        if self.outcome.kind == "usage":
            raise UsageError(self.outcome.value)
        return self.outcome


class Forked:
    def __init__(self, gpu: str | None = None) -> None:
        self.environ = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        self._server = Helper("runner.execute.server", self.environ)
        self._has_run_a_case = self._closed = False

    def start(self, task: str, arguments: dict[str, Any], timeout: float, log: str = os.devnull) -> Task:
        if self._has_run_a_case and not self._closed and self._server.process.poll() is not None:
            self._server.close(0)
            self._server = Helper("runner.execute.server", self.environ)
        ours, theirs = Pipe()
        with theirs, contextlib.suppress(OSError):
            send_handle(self._server.connection, theirs.fileno(), self._server.process.pid)
        with contextlib.suppress(OSError):
            ours.send({"task": task, "arguments": arguments, "timeout": timeout, "log": log})
        self._has_run_a_case |= task in ("case", "ahead")
        return Task(ours)

    def run(
        self, task: str, arguments: dict[str, Any], timeout: float, log: str = os.devnull, announce: Announce = _quiet
    ) -> Outcome:
        started = self.start(task, arguments, timeout, log)
        outcome = started.finish(announce)
        if self._closed or (outcome.kind == "crash" and not started.began and self._server.has_ended()):
            raise RunError(f"the process that forks cases has stopped: {self._server.last_words()}")
        return outcome

    def close(self) -> None:
        self._closed = True
        self._server.close(10 if self._has_run_a_case else 0.3)  # an idle one may still be importing torch


class InProcess:
    """No isolation and no time-out: a debugger or a profiler sees everything."""

    def run(
        self, task: str, arguments: dict[str, Any], timeout: float, log: str = os.devnull, announce: Announce = _quiet
    ) -> Outcome:
        return Outcome("result", perform(task, arguments | ({"isolated": False} if task == "case" else {}), announce))

    def close(self) -> None:
        pass


Isolation = Forked | InProcess
