"""One candidate from inputs to numbers: oracle, set-up, checks, baseline, timing, memory."""

import contextlib
import gc
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from runner.checking.error_map import save_error_map
from runner.checking.findings import findings
from runner.checking.gradcheck import gradcheck
from runner.checking.precision import full_precision
from runner.checking.subject import Subject
from runner.checking.workload import Workload
from runner.errors import one_line
from runner.measure.spec import Backend, Conditions, MeasurementError, Operator, Wrong, synchronize
from runner.timing import statistics, telemetry
from runner.timing.memory import peak_bytes
from runner.timing.sampling import Sampler
from runner.timing.stages import stage_times
from runner.timing.timers import TIMERS, L2Flush, Wall

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")
WALL_SHARE = 0.1  # of the budget, where another timer gives the latency


def verdict(error: Exception, phase: str) -> tuple[str, str]:
    """The status and the reason that an exception amounts to."""
    if isinstance(error, Wrong):
        return "wrong", str(error)
    if isinstance(error, NotImplementedError) and phase in ("setup", "reference"):
        return "unsupported", one_line(error).removeprefix("NotImplementedError: ")
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in OUT_OF_MEMORY):
        return "oom", one_line(error)
    return "error", str(error) if isinstance(error, MeasurementError) else one_line(error)


@dataclass
class Trial:
    operator: Operator
    backend: Backend
    conditions: Conditions
    baselines: Sequence[Backend] = ()  # the first that passes is used; `backend` itself may be among them
    small_operator: Operator | None = None  # for the gradcheck
    error_map: Path | None = None
    trace: Path | None = None
    announce: Callable[[str], None] = lambda phase: None
    phase: str = "reference"
    fields: dict[str, Any] = field(default_factory=lambda: {"flags": [], "notes": [], "env": {}, "seconds": {}})

    def run(self) -> dict[str, Any]:
        """The record's measured fields. An exception is left to the caller, who can hand it to `failed`."""
        with torch.no_grad(), full_precision(), _every_shape_compiled():
            with self._phase("reference"):
                workload = Workload(self.operator, self.conditions, self.backend)
            self.subject = subject = Subject(self.backend, workload)
            with self._phase("setup"):
                if self.conditions.backward and self.backend.adapt_inputs:
                    raise NotImplementedError("has an input adapter, so its gradients have another layout")
                subject.set_up()
            with self._phase("check"):
                subject.check_thoroughly()
                self.fields["metrics"] = subject.metrics()
            if self.conditions.backward:
                with self._phase("gradcheck"):
                    operator = self.small_operator or self.operator
                    self.fields["gradcheck"] = gradcheck(operator, self.backend, self.conditions)
            baseline = None
            if self.conditions.timer != "none":
                self._time(baseline := self._baseline(workload))
            if self.operator.stages and self.conditions.timer != "none" and not self.conditions.backward:
                with self._phase("stages"):
                    self.fields["metrics"] |= stage_times(subject, self.conditions.timer)
            with self._phase("memory"):
                self.fields["peak_mib"] = peak_bytes(subject.stage(0), self.conditions.device) / 2**20
                if baseline:
                    theirs = peak_bytes(baseline.stage(0), self.conditions.device) / 2**20
                    self.fields["saved_mib"] = theirs - self.fields["peak_mib"]
            if self.trace or self.conditions.timer == "none":
                with self._phase("trace"):
                    self._traced_call()
        return self._known() | {"status": "pass"}

    def failed(self, error: Exception) -> dict[str, Any]:
        if isinstance(error, Wrong) and error.culprit and error.culprit is not self.backend:
            self.phase = f"baseline {error.culprit.name}"
        status, reason = verdict(error, self.phase)
        fields = {key: value for key, value in self._known().items() if key not in TIMED}
        if isinstance(error, Wrong):
            fields |= error.details
            if error.ratios is not None and self.error_map:
                with contextlib.suppress(OSError):
                    save_error_map(error.ratios, self.error_map)
                    fields["error_map"] = str(self.error_map)
        reason = reason if status == "unsupported" else f"{self.phase}: {reason}"
        return fields | {"status": status, "reason": reason, "phase": self.phase}

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        self.phase, started = name, time.perf_counter()
        self.announce(name)
        try:
            with self._nvtx(name):
                yield
        finally:
            seconds, key = self.fields["seconds"], name.split()[0]
            seconds[key] = seconds.get(key, 0) + time.perf_counter() - started

    def _nvtx(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.nvtx.range(name) if self.conditions.device.type == "cuda" else contextlib.nullcontext()

    def _known(self) -> dict[str, Any]:
        """What has been learnt so far, from a case that passed or failed."""
        if not hasattr(self, "subject"):
            return self.fields
        flags = self.fields["flags"] + ["reuses_output"] * self.subject.reuses_output
        return self.fields | findings(self.subject) | {"flags": flags}

    def _baseline(self, workload: Workload) -> Subject | None:
        """A baseline must pass too: a wrong peer is no yardstick."""
        for backend in self.baselines:
            if backend is self.backend:
                return self.subject
            try:
                with self._phase(f"baseline {backend.name}"), full_precision():
                    shares = backend.cast == self.backend.cast and not (
                        backend.adapt_inputs or self.backend.adapt_inputs
                    )
                    peer = Subject(
                        backend, workload if shares else Workload(self.operator, self.conditions, backend, workload)
                    )
                    peer.set_up()
                    self.fields["baseline_setup_s"] = peer.setup_s
                    peer.check_thoroughly()
                    return peer
            except Exception as error:
                traceback.print_exc()
                synchronize(self.conditions.device)  # after a fault on the device, this raises again
                status, reason = verdict(error, "setup")
                self.fields["notes"].append(f"baseline {backend.name} is {status}: {reason}")
        return None

    def _time(self, baseline: Subject | None) -> None:
        device, name = self.conditions.device, self.conditions.timer
        subjects = [self.subject] + ([baseline] if baseline and baseline is not self.subject else [])
        with self._phase("instruments"):
            flush_l2, monitor = L2Flush(device), telemetry.Telemetry(device)
            wall, timer = Wall(device, flush_l2), TIMERS[name](device, flush_l2)
        with self._phase("timing"), _no_collections():
            Sampler(self.conditions.sampling, self.conditions.seed).warm_up(wall, subjects)
            if not self.conditions.backward:
                _refuse_memory_of_values(self.subject, wall)
            sampler = Sampler(self.conditions.sampling, self.conditions.seed, monitor.read)
            # Wall time comes first, because CUPTI slows every launch once it is attached.
            waits = sampler.sample(wall, subjects[:1], WALL_SHARE) if name != "wall" else None
            samples = sampler.sample(timer, subjects, 1 - WALL_SHARE if waits else 1)

        own = samples.series[0]
        latency = statistics.typical(own)
        wall_us = statistics.median((waits or samples).series[0])
        self.fields |= {"latency_us": latency.value, "latency_low": latency.low, "latency_high": latency.high}
        self.fields |= {"wall_us": wall_us, "samples": len(own)}
        if baseline:
            other = samples.series[-1]
            speedup = statistics.ratio(other, own) if len(subjects) > 1 else statistics.Estimate(1.0, 1.0, 1.0)
            self.fields |= {
                "baseline": baseline.backend.name,
                "baseline_latency_us": statistics.median(other),
            }
            self.fields |= {
                "speedup": speedup.value,
                "speedup_low": speedup.low,
                "speedup_high": speedup.high,
            }
        self.fields["env"] = seen = monitor.summary()
        self.fields["flags"] += telemetry.flags(seen)
        self.fields["flags"] += ["unsettled"] * (not samples.settled)
        # Launching and waiting for any kernel takes some 10 µs, which is no fault of this one.
        self.fields["flags"] += ["host_bound"] * (wall_us > 2 * latency.value + 10)

    def _traced_call(self) -> None:
        """One warmed call inside an NVTX range named `call`, for ncu and for the saved trace."""
        device = self.conditions.device
        call = self.subject.stage(1)
        activities = [torch.profiler.ProfilerActivity.CPU] + [torch.profiler.ProfilerActivity.CUDA] * (
            device.type == "cuda"
        )
        synchronize(device)
        with torch.profiler.profile(activities=activities) if self.trace else contextlib.nullcontext() as session:
            with self._nvtx("call"):
                result = call.run()
            synchronize(device)
        call.check(result)
        if session:
            session.export_chrome_trace(str(self.trace))
            self.fields["trace"] = str(self.trace)


TIMED = (
    *("latency_us", "latency_low", "latency_high", "wall_us", "samples", "peak_mib", "saved_mib"),
    *("baseline", "baseline_latency_us", "speedup", "speedup_low", "speedup_high"),
)


def _refuse_memory_of_values(subject: Subject, wall: Wall) -> None:
    """A cache keyed on the inputs' contents gives right answers, so only the clock can find it out."""
    for number in range(8):  # an honest function leaves at the first pair, unless the machine stalls it
        seen, unseen = wall.time(subject.stage(number % 2)), wall.time(subject.stage_unseen(number))
        if unseen < 2 * seen + 200:
            return
    raise Wrong(f"takes {unseen / seen:.0f} times as long on values that it has not seen before (is it cached?)")


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """A full collection over torch's own objects takes tens of milliseconds. Young garbage is still collected."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _every_shape_compiled() -> contextlib.AbstractContextManager[Any]:
    """After eight shapes in one process, torch.compile would quietly run eagerly."""
    if dynamo := sys.modules.get("torch._dynamo"):
        return dynamo.config.patch(recompile_limit=10**6, accumulated_recompile_limit=10**6)
    return contextlib.nullcontext()
