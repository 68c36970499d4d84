"""A cache keyed on the inputs' contents is found by the clock. Other reasons for a slow call are not taken for one."""

import functools
import itertools
import time

import pytest
import torch
from harness import assert_wrong, normal, trial

FP32 = torch.float32
STALL_S = 0.02


def double(x):
    return x * 2


@pytest.mark.parametrize("capacity", [None, 2])  # two entries are enough for the values that are timed
def test_an_answer_cached_by_the_inputs_contents(device, capacity):
    @functools.lru_cache(capacity)
    def answer(values):
        time.sleep(0.2)
        return double(torch.tensor(values, device=device))

    record = trial(lambda x: answer(tuple(x.tolist())).clone(), normal(device, FP32, (64,)), double, device)
    assert_wrong(record, "has not seen before")


@pytest.mark.parametrize(("period", "phase"), [(period, phase) for period in (2, 3, 6) for phase in range(period)])
def test_a_stall_every_few_calls_is_no_cache(device, period, phase):
    calls = itertools.count()

    def flushes(x):
        if next(calls) % period == phase:
            time.sleep(STALL_S)
        return double(x)

    record = trial(flushes, normal(device, FP32, (64,)), double, device)
    assert record["status"] == "pass", record["reason"]


def test_a_slow_call_after_inputs_are_drawn_is_no_cache(device):
    """Drawing takes time, in which threads go to sleep and the processor's caches go cold."""
    drawn = []

    def make():
        drawn.append(True)
        return [torch.randn(64, device=device)]

    def wakes_up(x):
        if drawn:
            drawn.clear()
            time.sleep(STALL_S)
        return double(x)

    record = trial(wakes_up, make, double, device)
    assert record["status"] == "pass", record["reason"]
