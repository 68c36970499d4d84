"""Forking, stopping and ending a process's descendants, whichever group or session they have moved to."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Container
from multiprocessing.connection import Connection
from typing import Any

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def follow_parent(number: signal.Signals) -> None:
    """Get this signal when the parent dies."""
    _prctl(PR_SET_PDEATHSIG, number)


def signal_descendants(number: signal.Signals, spare: Container[int] = ()) -> None:
    """Look again until there is no newcomer, since a process may fork before the signal arrives."""
    reached: set[psutil.Process] = set()
    while fresh := set(psutil.Process().children(recursive=True)) - reached:
        for process in fresh:
            with contextlib.suppress(psutil.Error):
                if process.pid not in spare:
                    process.send_signal(number)
        reached |= fresh


def end_children(spare: Container[int] = ()) -> None:
    """In a process that adopts orphans, this reaches every descendant, a generation at a time."""
    while children := [child.pid for child in psutil.Process().children() if child.pid not in spare]:
        for child in children:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def cause_of_death(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code == -signal.SIGKILL:
        return "killed by SIGKILL (out of host memory?)"
    return (
        f"killed by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with code {code} before it was done"
    )


class Fork:
    """A copy of this process that runs `serve` with its end of a pipe."""

    def __init__(self, serve: Callable[[Connection], None]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            try:
                self.pipe.close()
                serve(theirs)
            except SystemExit as leaving:
                os._exit(leaving.code if isinstance(leaving.code, int) else 1)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()
        self.pid = pid

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # its death shows at the next read
            self.pipe.send(message)

    def _descendants(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def is_compiling(self) -> bool:
        """Whether it waits for a program of its own, such as nvcc."""
        return bool(self._descendants())

    def end(self) -> int:
        """End it and its programs. Gives its wait status."""
        for pid in (self.pid, *(process.pid for process in self._descendants())):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self.pipe.close()
        return os.waitpid(self.pid, 0)[1]
