"""What one call runs, in order: its launches on a GPU, or its torch operators on a CPU."""

import json
import math
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch.autograd import DeviceType

from runner.checking.subject import Subject
from runner.measure.spec import synchronize
from runner.plan.trees import Tree
from runner.timing.profiler import profiled
from runner.timing.statistics import median
from runner.timing.timers import Activity, Cupti, L2Flush

CALLS, FEWEST_HOST_CALLS = 5, 3
HOST_S = 0.5  # of calls for the host's time
ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
TRACED = {"grid": "grid", "block": "block", "registers per thread": "registers", "shared memory": "shared_bytes"}


def host_time(subject: Subject) -> float:
    """Microseconds from a warmed call until it returns, without waiting for the device.

    Only the last call is checked, since a check drives the function's code out of the processor's caches.
    """
    workload = subject.workload
    can_repeat = not (subject.inplace or workload.conditions.backward or workload.reference.is_random)
    times: list[float] = []
    ends = time.monotonic() + HOST_S
    while len(times) < FEWEST_HOST_CALLS or time.monotonic() < ends:
        if not (times and can_repeat):
            call = subject.stage(len(times) % 2)
        synchronize(subject.device)
        started = time.perf_counter_ns()
        result = call.run()
        times.append((time.perf_counter_ns() - started) / 1e3)
    synchronize(subject.device)
    call.check(result)
    return median(times)


def _typical(calls: Sequence[Sequence[Activity]]) -> list[Tree]:
    """The rows of the call whose length is the median."""
    ordered = sorted(calls, key=lambda call: max((x.end for x in call), default=0) - (call[0].start if call else 0))
    call = ordered[len(ordered) // 2]
    return [
        {"name": x.name, "us": (x.end - x.start) / 1e3, "start_us": (x.start - call[0].start) / 1e3, **x.details}
        for x in call
    ]


def launches_of(subject: Subject) -> list[Tree]:
    """Kernels, copies and fills, with a cold L2 cache."""
    cupti = Cupti(subject.device, L2Flush(subject.device))
    return _typical(cupti.windows([partial(subject.stage, turn % 2) for turn in range(CALLS)], _from_trace))


def _from_trace(session: Any) -> list[Activity]:
    """Only the exported trace has a launch's grid and resources."""
    with tempfile.TemporaryDirectory() as folder:
        session.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_bytes())["traceEvents"]
    return [
        Activity(
            start := round(event["ts"] * 1e3),
            start + round(event["dur"] * 1e3),
            event["name"],
            {ours: event["args"][theirs] for theirs, ours in TRACED.items() if theirs in event["args"]},
        )
        for event in events
        if event.get("cat") in ON_DEVICE
    ]


def operators_of(subject: Subject) -> list[Tree]:
    """The operators that the function calls itself. Each includes those that it calls."""
    calls = []
    for turn in range(CALLS):
        call = subject.stage(turn % 2)
        with profiled() as session:
            result = call.run()
        call.check(result)
        events = (e for e in session.kineto_results.events() if e.device_type() == DeviceType.CPU)
        spans = ((e.start_ns(), e.duration_ns(), e.name()) for e in events if not e.is_user_annotation())
        outermost, reached = [], -math.inf
        for start, length, name in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= reached:
                outermost.append(Activity(start, reached := start + length, name, {}))
        calls.append(outermost)
    return _typical(calls)
