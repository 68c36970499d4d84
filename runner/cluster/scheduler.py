"""SLURM's own commands. None may hang, and none needs accounting."""

import os
import re
import subprocess
from dataclasses import dataclass
from typing import Any

from runner.errors import RunError

ENDED = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
)
GONE = "ENDED"  # the controller has forgotten how
# The states and reason codes that only a person can remove. Nodes that are down or reserved may come back.
STUCK = re.compile(
    r"Held|HOLD|\bheld\b|\bPartition(Config|Down|Inactive|NodeLimit|TimeLimit)|NeverSatisfied|BadConstraints"
    r"|\bInvalid(Account|QOS)|PerJob|NotAllowed"
)
FILTERS = ("SQUEUE_", "SCANCEL_", "SCONTROL_")  # a user's variables that would hide jobs from these commands


class Unreachable(RunError):
    pass


@dataclass(frozen=True)
class State:
    name: str
    reason: str = ""

    @property
    def is_over(self) -> bool:
        return self.name in (*ENDED, GONE)

    @property
    def is_stuck(self) -> bool:
        return self.name != "RUNNING" and not self.is_over and bool(STUCK.search(f"{self.name} {self.reason}"))


def _ask(*command: str) -> str:
    environ = {name: value for name, value in os.environ.items() if not name.startswith(FILTERS)}
    quietly: dict[str, Any] = {"capture_output": True, "stdin": subprocess.DEVNULL, "start_new_session": True}
    try:
        done = subprocess.run(command, text=True, timeout=60, env=environ, **quietly)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unreachable(f"{command[0]}: {error}") from None
    if done.returncode and "Invalid job id" not in done.stderr:
        raise Unreachable(" ".join(done.stderr.split())[:300] or f"{command[0]} failed")
    return done.stdout


def states(tasks: list[str]) -> dict[str, State]:
    """By job id, for the tasks of one array."""
    found = {}
    options = ("--noheader", "--array", "--all", "--states=all", "--format=%i|%T|%r")
    listing = _ask("squeue", *options, f"--jobs={_array(tasks)}")
    for line in listing.splitlines():
        job, name, reason = line.strip().split("|", 2)
        found[job] = State(name, reason)
    return {job: found.get(job, State(GONE)) for job in tasks}


def _array(tasks: list[str]) -> str:
    return tasks[0].partition("_")[0]


def exit_code(job: str) -> int | None:
    found = re.search(r"\bExitCode=(\d+):", _ask("scontrol", "show", "job", job))
    return int(found[1]) if found else None


def cancel(tasks: list[str]) -> None:
    _ask("scancel", _array(tasks))


def requeue(job: str) -> None:
    _ask("scontrol", "requeue", job)


def array_limit() -> int:
    found = re.search(r"MaxArraySize\s*=\s*(\d+)", _ask("scontrol", "show", "config"))
    return max(int(found[1]), 1) if found else 1000
