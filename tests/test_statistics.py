import random
import statistics as exact

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.measure.spec import Sampling
from runner.timing import statistics
from runner.timing.sampling import Sampler

TIMES = st.floats(0.1, 1e6)


@given(st.lists(TIMES, min_size=1, max_size=9))
def test_of_a_few_samples_the_median_is_the_usual_one(samples):
    assert statistics.median(samples) == pytest.approx(exact.median(samples))


def test_outliers_do_not_move_the_median():
    assert statistics.median([10] * 70 + [1000] * 30) == 10


def test_the_median_resolves_less_than_a_tick():
    assert 5 < statistics.median([5] * 58 + [6] * 42) < statistics.median([5] * 55 + [6] * 45) < 5.5


@given(st.lists(st.tuples(TIMES, TIMES), min_size=2))
def test_an_interval_holds_its_estimate(pairs):
    value, low, high = statistics.ratio(*zip(*pairs, strict=True))
    assert low < value < high


def test_intervals_cover_the_truth_despite_drift_outliers_and_early_stopping():
    noise, covered, widths = random.Random(0), 0, []
    for seed in range(200):
        level = 1.0

        def timer(turns):
            nonlocal level
            times = []
            for cost, _ in turns:
                level += 0.1 * (1 - level) + noise.gauss(0, 0.003)
                times.append(cost * level * noise.lognormvariate(0, 0.01) * (3 if noise.random() < 0.02 else 1))
            return times

        samples = Sampler(Sampling(budget_s=60, precision=0.006), seed).sample(timer, [100, 120])
        estimate = statistics.ratio(samples.series[1], samples.series[0])
        covered += estimate.low <= 1.2 <= estimate.high
        widths.append(estimate.spread)
    assert covered >= 186 and max(widths) <= 0.006


def test_a_slow_start_is_dropped_and_an_endless_drift_is_flagged():
    def sampled(time_of):
        calls = iter(range(10**6))
        return Sampler(Sampling(budget_s=60, max_samples=300), 0).sample(
            lambda turns: [time_of(next(calls)) for _ in turns], ["a"]
        )

    slow_start = sampled(lambda call: 50 if call < 25 else 10)
    assert slow_start.settled and statistics.median(slow_start.series[0]) == pytest.approx(10, rel=0.01)
    rising = iter(range(10, 99, 9))
    assert not Sampler(Sampling(budget_s=0), 0).sample(lambda turns: [next(rising) for _ in turns], ["a"]).settled
