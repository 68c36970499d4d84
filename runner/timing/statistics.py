"""Medians, and 95% intervals that allow for neighbouring samples being alike. No torch here."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

BATCHES = 10
STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)  # 97.5%, by degrees of freedom
# A median varies up to this much more than the mean of small batches shows.
MEDIAN_PENALTY = math.sqrt(math.pi / 2)
RESOLUTION = 0.001  # where tensors happen to lie in memory moves a time by this much, so no interval is narrower


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        return self.high / self.value - 1


def median(samples: Sequence[float]) -> float:
    """Smoothed over the central fifth of the samples, so that it does not jump by a timer's whole tick."""
    ordered, margin = sorted(samples), len(samples) // 10
    return statistics.fmean(ordered[(len(ordered) - 1) // 2 - margin : len(ordered) // 2 + margin + 1])


def _batch_logs(samples: Sequence[float]) -> list[float]:
    count = min(BATCHES, len(samples))
    edges = [len(samples) * i // count for i in range(count + 1)]
    return [math.log(median(samples[start:end])) for start, end in itertools.pairwise(edges)]


def _around(value: float, logs: list[float]) -> Estimate:
    half = STUDENT_T[len(logs) - 2] * MEDIAN_PENALTY * statistics.stdev(logs) / math.sqrt(len(logs))
    factor = math.exp(max(half, RESOLUTION))
    return Estimate(value, value / factor, value * factor)


def typical(samples: Sequence[float]) -> Estimate:
    """The median of two or more samples, given in the order taken."""
    return _around(median(samples), _batch_logs(samples))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """The ratio of two medians. The samples were taken in pairs, so drift that they share cancels."""
    logs = [a - b for a, b in zip(_batch_logs(numerators), _batch_logs(denominators), strict=True)]
    return _around(median(numerators) / median(denominators), logs)


def drifts(samples: Sequence[float], margin: float = 1.1) -> bool:
    """Whether the first and the last quarter differ by more than their own scatter explains."""
    quarter = max(2, len(samples) // 4)
    faster, slower = sorted((sorted(samples[:quarter]), sorted(samples[-quarter:])), key=median)
    return median(slower) > margin * median(faster) and slower[quarter // 4] > faster[-1 - quarter // 4]
