"""Several candidates for one operator, judged by one oracle and sampled in turn."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from runner.checking.subject import Subject
from runner.checking.workload import Workload
from runner.measure.spec import Wrong
from runner.measure.trial import Trial, measuring
from runner.timing.latency import Stopwatch


def run_together(
    trials: Sequence[Trial], recorded: type[Exception], workload: Workload | None = None
) -> list[dict[str, Any]]:
    """The measured fields of each trial. They must differ in their backends alone.

    A candidate's exception of the type `recorded` becomes its verdict, and the rest go on. Any other is raised, as is
    a failure of the reference.
    """
    failures: dict[Trial, dict[str, Any]] = {}

    @contextlib.contextmanager
    def at_the_risk_of(trial: Trial) -> Iterator[None]:
        try:
            yield
        except recorded as error:
            failures[trial] = trial.failed(error)

    def standing() -> list[Trial]:
        return [trial for trial in trials if trial not in failures]

    with measuring():
        workload = workload or trials[0].solve()
        for trial in trials:
            with at_the_risk_of(trial):
                trial.check(workload)
        baseline = None
        if standing() and trials[0].conditions.timer != "none":
            baseline = _baseline(standing())
            while standing() and (wrong := _time(standing(), baseline)):
                if baseline and wrong.culprit is baseline.backend:
                    for trial in standing():
                        trial.fields["notes"].append(f"baseline {baseline.backend.name} is wrong: {wrong}")
                    baseline = None
                failures |= {trial: trial.failed(wrong) for trial in standing() if trial.backend is wrong.culprit}
        for trial in standing():
            with at_the_risk_of(trial):
                trial.finish(baseline)
    return [failures.get(trial) or trial.passed() for trial in trials]


def _baseline(trials: Sequence[Trial]) -> Subject | None:
    """A candidate that is also the baseline is sampled once."""
    first = trials[0]
    for trial in trials:
        if any(trial.backend is backend for backend in first.baselines):
            return trial.subject
    baseline = first.find_baseline()
    for trial in trials[1:]:
        trial.fields["notes"] += first.fields["notes"]
    return baseline


def _time(trials: Sequence[Trial], baseline: Subject | None) -> Wrong | None:
    """Gives the fault that ended the sampling, if one of the functions went wrong during it."""
    with contextlib.ExitStack() as stack:
        for trial in trials:
            stack.enter_context(trial.in_phase("timing"))
        try:
            timings = Stopwatch(trials[0].conditions).measure([trial.subject for trial in trials], baseline)
        except Wrong as wrong:
            if wrong.culprit is None:
                raise
            return wrong
    for trial, timing in zip(trials, timings, strict=True):
        trial.fields |= timing
    return None
