"""Following a submission's jobs."""

import time
from collections import Counter

from runner.cluster import scheduler
from runner.cluster.submission import Submission
from runner.errors import RunError

STUCK_PATIENCE_S = 30
SILENCE_PATIENCE_S = 300


class Stuck(RunError):
    pass


class Watch:
    """Asks after the jobs, less often as time goes by, and gives up where waiting cannot help."""

    def __init__(self, submission: Submission) -> None:
        self.submission = submission
        self.started = self.answered = self.moving = time.monotonic()
        self.states: dict[str, scheduler.State] = {}

    @property
    def is_over(self) -> bool:
        return bool(self.states) and all(state.is_over for state in self.states.values())

    def poll(self) -> dict[str, scheduler.State]:
        now = time.monotonic()
        try:
            self.states, self.answered = self.submission.states(), now
        except scheduler.Unreachable:
            if not self.states or now - self.answered > SILENCE_PATIENCE_S:
                raise
        live = [state for state in self.states.values() if not state.is_over]
        if not live or not all(state.is_stuck for state in live):
            self.moving = now
        elif now - self.moving > STUCK_PATIENCE_S:
            raise Stuck(f"SLURM will not start the remaining tasks: {live[0].reason}")
        return self.states

    def pause(self) -> None:
        time.sleep(min(1 + (time.monotonic() - self.started) / 30, 15))


def census(states: dict[str, scheduler.State]) -> str:
    labels = (
        f"{s.name} ({s.reason})" if s.name == "PENDING" and s.reason != "None" else s.name for s in states.values()
    )
    return ", ".join(f"{count} {label}" for label, count in Counter(labels).items())
