"""A sweep on this machine: one station for each GPU, taking groups of cases from a queue."""

import contextlib
import itertools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from runner.errors import UsageError
from runner.execute.station import Station
from runner.plan.case import Case


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. NVML can count them without starting CUDA."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = (name.strip() for name in listed.split(","))
        return list(itertools.takewhile(lambda name: name and not name.startswith("-"), names))
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    return []


def choose_gpus(wanted: int | str, cases: Sequence[Case]) -> list[str | None]:
    """One entry for each station; None leaves the choice to CUDA."""
    if wanted == 1 or any(case.config["device"] == "cpu" for case in cases):
        return [None]
    gpus = visible_gpus()
    if isinstance(wanted, int) and wanted > len(gpus):
        raise UsageError(f"gpus={wanted}, but this machine shows {len(gpus)}")
    count = min(wanted if isinstance(wanted, int) else len(gpus), len(in_groups(cases)))
    return [*gpus[:count]] or [None]


def in_groups(cases: Sequence[Case]) -> list[list[Case]]:
    return [list(group) for _, group in itertools.groupby(cases, lambda case: case.group)]


def run_all(stations: Sequence[Station], cases: Sequence[Case], run: Callable[[Station, Case], None]) -> None:
    """Backends of one shape stay on one GPU, since two cards never run at quite the same speed."""
    if len(stations) == 1:  # on this thread, for Ctrl-C and for debuggers
        for case in cases:
            run(stations[0], case)
        return
    waiting: queue.SimpleQueue[list[Case]] = queue.SimpleQueue()
    for group in in_groups(cases):
        waiting.put(group)
    stopping = threading.Event()

    def work(station: Station) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                for case in waiting.get_nowait():
                    if stopping.is_set():
                        return
                    run(station, case)

    with ThreadPoolExecutor(len(stations)) as pool:
        try:
            for future in wait([pool.submit(work, station) for station in stations], return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stopping.set()
            for station in stations:
                station.isolation.close()
