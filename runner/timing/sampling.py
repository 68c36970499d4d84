"""Taking samples of a candidate and its baseline in turn, until the answer is tight or the budget ends."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from runner.measure.spec import Sampling
from runner.timing import statistics

Timer = Callable[[Sequence[tuple[Any, int]]], list[float]]
ENOUGH = 40  # with fewer samples, a tight interval may be luck
LONGEST_ROUND = 200


@dataclass
class Samples:
    series: list[list[float]]  # one for each subject, in the order taken
    settled: bool = True

    def spread(self) -> float:
        own = statistics.typical(self.series[0]).spread
        return max([own, *(statistics.ratio(other, self.series[0]).spread for other in self.series[1:])])


class Sampler:
    def __init__(self, settings: Sampling, seed: int, after_round: Callable[[], None] = lambda: None) -> None:
        self.settings, self.after_round = settings, after_round
        self.random = random.Random(seed)
        self.draw = 0

    def round(self, timer: Timer, subjects: Sequence[Any], count: int) -> list[list[float]]:
        """`count` samples of each subject. The draws alternate, and who goes first is left to chance."""
        turns = []
        for _ in range(count):
            self.draw ^= 1
            turns += [(subject, self.draw) for subject in self.random.sample(subjects, len(subjects))]
        times = timer(turns)
        self.after_round()
        return [[t for t, (owner, _) in zip(times, turns, strict=True) if owner is subject] for subject in subjects]

    def warm_up(self, timer: Timer, subjects: Sequence[Any]) -> None:
        ends = time.perf_counter() + self.settings.warmup_s
        self.round(timer, subjects, 1)
        while time.perf_counter() < ends:
            self.round(timer, subjects, 1)

    def sample(self, timer: Timer, subjects: Sequence[Any], share: float = 1.0) -> Samples:
        """Spend up to `share` of the budget."""
        settings = self.settings
        samples = Samples(self.round(timer, subjects, 2))  # it pays for starting the timer, outside the budget
        started = time.perf_counter()
        count, taken = settings.min_samples - 2, 0
        while True:
            if count > 0:
                for series, more in zip(samples.series, self.round(timer, subjects, count), strict=True):
                    series += more
            taken += count
            spent, held = time.perf_counter() - started, len(samples.series[0])
            samples.settled = not any(map(statistics.drifts, samples.series))
            if samples.settled and held >= ENOUGH and samples.spread() <= settings.precision:
                return samples
            affordable = int((share * settings.budget_s - spent) / max(spent / max(taken, 1), 1e-6))
            count = min(
                max(held, ENOUGH - held if taken else 2),
                affordable,
                LONGEST_ROUND,
                settings.max_samples - held,
            )
            if count < 1:
                return samples
            if not samples.settled and held + count >= 2 * settings.min_samples:
                for series in samples.series:  # the early samples were still warming up
                    del series[: held // 2]
