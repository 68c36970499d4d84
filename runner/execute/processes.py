"""Finding, stopping and ending a process's descendants, whichever group or session they have moved to."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Container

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


def signal_descendants(number: signal.Signals) -> None:
    """Look again until there is no newcomer, since a process may fork before the signal arrives."""
    reached: set[psutil.Process] = set()
    while fresh := set(psutil.Process().children(recursive=True)) - reached:
        for process in fresh:
            with contextlib.suppress(psutil.Error):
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
