"""SLURM's own commands. None may hang, and none needs accounting."""

import re
import subprocess
from dataclasses import dataclass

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
# Reasons for pending that only a person can remove.
STUCK = re.compile(
    r"held|hold|Partition|NeverSatisfied|BadConstraints|Invalid|PerJob|NotAllowed|NotAvail|DOWN, DRAINED", re.I
)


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
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL, start_new_session=True
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unreachable(f"{command[0]}: {error}") from None
    if done.returncode and "Invalid job id" not in done.stderr:
        raise Unreachable(" ".join(done.stderr.split())[:300] or f"{command[0]} failed")
    return done.stdout


def states(tasks: list[str]) -> dict[str, State]:
    """By job id, for the tasks of one array."""
    found = {}
    listing = _ask("squeue", "--noheader", "--array", "--states=all", "--format=%i|%T|%r", f"--jobs={_array(tasks)}")
    for line in listing.splitlines():
        job, name, reason = line.strip().split("|", 2)
        found[job] = State(name, reason)
    return {job: found.get(job, State(GONE)) for job in tasks}


def _array(tasks: list[str]) -> str:
    return tasks[0].partition("_")[0]


def cancel(tasks: list[str]) -> None:
    _ask("scancel", _array(tasks))


def requeue(job: str) -> None:
    _ask("scontrol", "requeue", job)


def array_limit() -> int:
    found = re.search(r"MaxArraySize\s*=\s*(\d+)", _ask("scontrol", "show", "config"))
    return max(int(found[1]), 1) if found else 1000
