"""A sweep on this machine: one worker for each GPU, taking groups of cases from a queue."""

import contextlib
import itertools
import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial

from runner.errors import UsageError
from runner.execute.ahead import worker_count
from runner.execute.device import Device
from runner.execute.isolation import Forked, InProcess, Isolation
from runner.execute.vetting import vet
from runner.execute.worker import Site, Worker
from runner.launch.sweep import Sweep
from runner.plan.case import Case, in_groups
from runner.records.schema import Record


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
    """One entry for each worker; None leaves the choice to CUDA."""
    if wanted == 1 or any(case.config["device"] == "cpu" for case in cases):
        return [None]
    gpus = visible_gpus()
    if isinstance(wanted, int) and wanted > len(gpus):
        raise UsageError(f"gpus={wanted}, but this machine shows {len(gpus)}")
    count = min(wanted if isinstance(wanted, int) else len(gpus), len(in_groups(cases)))
    return [*gpus[:count]] or [None]


class LocalExecutor:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, settings = sweep, sweep.settings
        if settings["in_process"] and (len(sweep.plan.cases) > 1 or sweep.plan_trial):
            raise UsageError(f"in_process=true runs one case, and this is {len(sweep.plan.cases)}; name one backend")
        gpus = choose_gpus(settings["gpus"], sweep.plan.cases)
        self.isolations: list[Isolation] = [InProcess()] if settings["in_process"] else [Forked(gpu) for gpu in gpus]
        self.devices = [Device(isolation) for isolation in self.isolations]
        sweep.callback(self.close)

    def close(self) -> None:
        for isolation in self.isolations:
            isolation.close()

    def prepare(self, cases: list[Case]) -> list[Case]:
        cases = vet(self.isolations[0], cases)
        self.sweep.progress.show("measuring the device's ceilings")
        _side_by_side(self.devices, lambda device: device.examine(cases), self.close)
        return cases

    def environment(self, case: Case) -> str:
        return self.devices[0].environment(case)

    def run(self, cases: list[Case]) -> None:
        """Backends of one shape stay on one GPU, since two cards never run at quite the same speed."""
        sweep = self.sweep
        site = Site(sweep.collector.folder.path.resolve(), sweep.origin, sweep.jobs.config, sweep.show)
        # With several GPUs, one or another is always timing, so nothing is compiled ahead.
        is_alone = len(self.devices) == 1
        waiting: queue.SimpleQueue[list[Case]] = queue.SimpleQueue()
        for group in [cases] if is_alone else in_groups(cases):
            waiting.put(group)

        def work(device: Device) -> None:
            worker = Worker(device, site, worker_count(sweep.settings["compile_workers"]) if is_alone else 0)
            with contextlib.suppress(queue.Empty):
                while True:
                    for case in worker.in_ready_order(waiting.get_nowait()):
                        sweep.jobs.run(case, partial(store, worker, case))

        def store(worker: Worker, case: Case) -> Record:
            sweep.collector.add(record := worker.run(case))
            return record

        _side_by_side(self.devices, work, self.close)


def _side_by_side(devices: Sequence[Device], work: Callable[[Device], None], stop: Callable[[], None]) -> None:
    if len(devices) == 1:  # on this thread, for Ctrl-C and for debuggers
        work(devices[0])
        return
    with ThreadPoolExecutor(len(devices)) as pool:
        try:
            for future in wait([pool.submit(work, device) for device in devices], return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            stop()
            raise
