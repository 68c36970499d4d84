"""Timing under load: calls back to back, as a model makes them, until the GPU holds the clock that it can sustain."""

import contextlib
import itertools
import math
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pynvml
import torch

from runner.checking.subject import Subject
from runner.measure.spec import MeasurementError, synchronize
from runner.timing.telemetry import nvml_handles
from runner.timing.timers import Turn, Wall

HEATING_S = 1.0  # before a function's first sample
LEAD_S, COUNTED_S = 0.1, 0.3  # of a sample: not counted, and counted
POLL_S = 0.005


class Reading(NamedTuple):
    seconds: float
    millijoules: int  # since the driver was loaded
    clock_mhz: int


def watts(readings: Sequence[Reading]) -> float | None:
    """NVML's energy counter moves in steps, about ten a second, so the power is taken from step to step."""
    steps = [now for before, now in itertools.pairwise(readings) if now.millijoules != before.millijoules]
    if len(steps) < 2:
        return None
    return (steps[-1].millijoules - steps[0].millijoules) / (steps[-1].seconds - steps[0].seconds) / 1e3


class Sustained(Wall):
    """A sample is the mean of a run of calls on the same inputs, between two events. The L2 cache is not emptied."""

    def __init__(self, device: torch.device, flush_l2: Callable[[], None]) -> None:
        super().__init__(device, flush_l2)
        self.handles = nvml_handles(device)
        self._call_us: dict[Subject, float] = {}
        self._loads: dict[Subject, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def __call__(self, turns: Sequence[Turn]) -> list[float]:
        for subject, index in turns:
            if subject not in self._call_us:
                if subject.inplace:
                    raise MeasurementError(
                        "timer=sustained repeats a call on the same inputs, and this one changes them"
                    )
                self._call_us[subject] = self.time(subject.stage(index))
                self._run(subject, index, 0, 0.02)
                self._run(subject, index, 0, HEATING_S)
        return [self._sample(subject, index) for subject, index in turns]

    def load(self, subject: Subject) -> dict[str, float]:
        """The record's `clock_mhz`, `power_w` and `energy_mj`, as far as NVML gives them."""
        return {name: statistics.median(values) for name, values in self._loads[subject].items()}

    def _sample(self, subject: Subject, index: int) -> float:
        readings, load = self._run(subject, index, LEAD_S, COUNTED_S), self._loads[subject]
        if readings:
            load["clock_mhz"].append(statistics.median(reading.clock_mhz for reading in readings))
        if power := watts(readings):
            load["power_w"].append(power)
            load["energy_mj"].append(power * self._call_us[subject] / 1e3)
        return self._call_us[subject]

    def _run(self, subject: Subject, index: int, lead_s: float, counted_s: float) -> list[Reading]:
        """Gives what NVML said during the counted calls. The last call's result is checked."""
        call, each_s = subject.stage(index), self._call_us[subject] / 1e6
        lead, counted = math.ceil(lead_s / each_s), math.ceil(counted_s / each_s)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with self._polling() as readings:
            for _ in range(lead):
                call.run()
            start.record()
            for _ in range(counted):
                result = call.run()
            synchronize(self.device)  # so that every stream's work counts
            end.record()
            end.synchronize()
            ended = time.perf_counter()
        seconds = start.elapsed_time(end) / 1e3
        self._call_us[subject] = 1e6 * seconds / counted
        if not subject.workload.reference.is_random:  # or it has drawn other numbers than the oracle
            call.check(result)
        return [reading for reading in readings if ended - seconds <= reading.seconds <= ended]

    @contextlib.contextmanager
    def _polling(self) -> Iterator[list[Reading]]:
        readings: list[Reading] = []
        is_over = threading.Event()

        def poll(card: Any) -> None:
            with contextlib.suppress(pynvml.NVMLError):
                while not is_over.wait(POLL_S):
                    energy, seconds = pynvml.nvmlDeviceGetTotalEnergyConsumption(card), time.perf_counter()
                    readings.append(Reading(seconds, energy, pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM)))

        thread = threading.Thread(target=poll, args=[self.handles.card], daemon=True) if self.handles else None
        if thread:
            thread.start()
        try:
            yield readings
        finally:
            is_over.set()
            if thread:
                thread.join()
