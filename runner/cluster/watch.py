"""Following a submission's jobs."""

import shlex
import time
from collections import Counter

from runner.cluster import scheduler
from runner.cluster.submission import Submission
from runner.cluster.task import CASE_FAILED
from runner.errors import RunError
from runner.launch.collector import Collector

STUCK_PATIENCE_S = 30
SILENCE_PATIENCE_S = 300
RECORD_PATIENCE_S = 70  # NFS may show a new file a minute late
REQUEUE_PATIENCE_S = 3


class Stuck(RunError):
    pass


class _Watch:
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


def follow(submission: Submission, collector: Collector, wait: bool) -> str | None:
    """Collect what has finished, or with `wait` everything. Gives the reason if the wait was given up."""
    watch, folder = _Watch(submission), collector.folder

    def gather() -> None:
        submission.inbox.refresh()
        for record in submission.new_records(folder):
            collector.add(record)

    try:
        while True:
            states = watch.poll()
            gather()
            collector.progress.show(census(states))
            if wait and not watch.is_over:
                watch.pause()
                continue
            if short := submission.short_tasks(folder, states):
                time.sleep(REQUEUE_PATIENCE_S)  # a preempted task may come back
                ends = time.monotonic() + RECORD_PATIENCE_S
                owing = {job for job in short if _may_have_finished(job, states[job])}
                while owing & submission.short_tasks(folder, states).keys() and time.monotonic() < ends:
                    gather()
                    time.sleep(1)
                states = watch.poll()
                gather()
            if watch.is_over or not wait:
                break
        for record in submission.write_off(folder, states):
            collector.add(record)
    except (scheduler.Unreachable, Stuck) as error:
        gather()
        return f"{error}. The jobs are left as they are: python -m runner status {shlex.quote(str(folder.path))}"
    return None


def _may_have_finished(job: str, state: scheduler.State) -> bool:
    """Whether it may have written records that cannot be seen from here yet."""
    return state.name in ("COMPLETED", scheduler.GONE) or (
        state.name == "FAILED" and scheduler.exit_code(job) == CASE_FAILED
    )


def census(states: dict[str, scheduler.State]) -> str:
    labels = (
        f"{s.name} ({s.reason})" if s.name == "PENDING" and s.reason != "None" else s.name for s in states.values()
    )
    return ", ".join(f"{count} {label}" for label, count in Counter(labels).items())
