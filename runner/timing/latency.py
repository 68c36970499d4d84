"""The latencies of functions that have passed their checks, sampled in turn with their baseline."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

from runner.checking.subject import Subject
from runner.measure.spec import Conditions
from runner.timing import statistics, telemetry
from runner.timing.cached_answers import refuse_cached_answers
from runner.timing.sampling import Sampler
from runner.timing.sustained import Sustained
from runner.timing.timers import Cupti, Events, Graph, L2Flush, Wall

TIMERS = {"wall": Wall, "cupti": Cupti, "events": Events, "graph": Graph, "sustained": Sustained}
WALL_SHARE = 0.1  # of the budget, where another timer gives the latency


class Stopwatch:
    """The timers of one device."""

    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        flush_l2 = L2Flush(conditions.device)
        self.monitor = telemetry.Telemetry(conditions.device)
        self.wall = Wall(conditions.device, flush_l2)
        self.timer = TIMERS[conditions.timer](conditions.device, flush_l2)

    def measure(self, candidates: Sequence[Subject], baseline: Subject | None) -> list[dict[str, Any]]:
        """The timing fields of each candidate's record. The baseline may be one of the candidates."""
        conditions = self.conditions
        subjects = [*candidates, *([baseline] if baseline and baseline not in candidates else [])]
        with _no_collections():
            Sampler(conditions.sampling, conditions.seed).warm_up(self.wall, subjects)
            for subject in candidates:
                if not conditions.backward and "unchecked" not in subject.flags:
                    refuse_cached_answers(subject, self.wall)
            sampler = Sampler(conditions.sampling, conditions.seed, self.monitor.read)
            # Wall time comes first, because CUPTI slows every launch once it is attached.
            waits = sampler.sample(self.wall, subjects, WALL_SHARE) if conditions.timer != "wall" else None
            samples = sampler.sample(self.timer, subjects, 1 - WALL_SHARE if waits else 1)

        seen = self.monitor.summary()
        flags = [*telemetry.flags(seen)] + ["unsettled"] * (not samples.settled)
        measured = []
        walls = [statistics.median(series) for series in (waits or samples).series]
        loads = [self.timer.load(subject) if isinstance(self.timer, Sustained) else {} for subject in subjects]
        for own, wall_us, load in zip(samples.series[: len(candidates)], walls, loads, strict=False):
            latency = statistics.typical(own)
            fields: dict[str, Any] = {"latency_us": latency.value, "latency_low": latency.low}
            fields |= {"latency_high": latency.high, "wall_us": wall_us, "samples": len(own), "env": seen} | load
            # Launching and waiting for any kernel takes some 10 µs, which is no fault of this one.
            fields["flags"] = flags + ["host_bound"] * (wall_us > 2 * latency.value + 10)
            if baseline:
                place = subjects.index(baseline)
                fields |= {"baseline": baseline.backend.name, "baseline_wall_us": walls[place]}
                fields |= _speedup(own, samples.series[place]) | {"baseline_energy_mj": loads[place].get("energy_mj")}
            measured.append(fields)
        return measured


def _speedup(own: list[float], baseline: list[float]) -> dict[str, float]:
    ratio = statistics.Estimate(1.0, 1.0, 1.0) if own is baseline else statistics.ratio(baseline, own)
    return {
        "baseline_latency_us": statistics.median(baseline),
        "speedup": ratio.value,
        "speedup_low": ratio.low,
        "speedup_high": ratio.high,
    }


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """A full collection over torch's own objects takes tens of milliseconds. Young garbage is still collected."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
