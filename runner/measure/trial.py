"""One candidate from inputs to numbers: oracle, set-up, checks, baseline, timing, memory."""

import contextlib
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from runner.checking.error_map import save_error_map
from runner.checking.findings import findings, remarks
from runner.checking.gradcheck import gradcheck
from runner.checking.precision import full_precision
from runner.checking.subject import Subject
from runner.checking.workload import Workload
from runner.errors import one_line
from runner.measure.spec import Backend, Conditions, MeasurementError, Operator, Wrong, synchronize
from runner.timing.latency import Stopwatch
from runner.timing.memory import peak_bytes
from runner.timing.stages import stage_times

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")


def verdict(error: Exception, phase: str) -> tuple[str, str]:
    """The status and the reason that an exception amounts to."""
    if isinstance(error, Wrong):
        return "wrong", str(error)
    if isinstance(error, NotImplementedError) and phase in ("setup", "reference"):
        return "unsupported", one_line(error).removeprefix("NotImplementedError: ")
    if type(error).__name__ == "OutOfResources" and phase == "setup":  # Triton's word for a config that does not fit
        return "unsupported", one_line(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in OUT_OF_MEMORY):
        return "oom", one_line(error)
    return "error", str(error) if isinstance(error, MeasurementError) else one_line(error)


@dataclass(eq=False)
class Trial:
    operator: Operator
    backend: Backend
    conditions: Conditions
    baselines: Sequence[Backend] = ()  # the first that passes is used; `backend` itself may be among them
    small_operator: Operator | None = None  # for the gradcheck
    error_map: Path | None = None
    trace: Path | None = None
    announce: Callable[[str], None] = lambda phase: None
    cost: Callable[[], dict[str, float]] | None = None  # FLOPs and bytes; asked last, and only of a pass
    remarks: Callable[[str], list[str]] = lambda status: []  # further notes for a record of that status
    log: Callable[[Exception], None] = traceback.print_exception  # gets what a baseline raised
    phase: str = "reference"
    fields: dict[str, Any] = field(default_factory=lambda: {"flags": [], "notes": [], "env": {}, "seconds": {}})

    def run(self) -> dict[str, Any]:
        """The record's measured fields. An exception is left to the caller, who can hand it to `failed`."""
        with measuring():
            self.check(self.solve())
            self.measure()
        return self.passed()

    def measure(self) -> None:
        """All that follows the checks."""
        baseline = None
        if self.conditions.timer != "none":
            baseline = self.find_baseline()
            with self.in_phase("instruments"):
                stopwatch = Stopwatch(self.conditions)
            with self.in_phase("timing"):
                self.fields |= stopwatch.measure([self.subject], baseline)[0]
        self.finish(baseline)

    def solve(self) -> Workload:
        """Draw the inputs and ask the oracle, before the backend is imported."""
        with self.in_phase("reference"):
            return Workload(self.operator, self.conditions, self.backend)

    def set_up(self, workload: Workload) -> Subject:
        self.subject = subject = Subject(self.backend, workload)
        with self.in_phase("setup"):
            if self.conditions.backward and self.backend.adapt_inputs and not self.backend.adapt_gradients:
                raise NotImplementedError("has an input adapter, so its gradients have another layout")
            subject.set_up()
        return subject

    def check(self, workload: Workload) -> None:
        subject = self.set_up(workload)
        with self.in_phase("check"):
            subject.check_thoroughly()
            subject.probe()
            self.fields["metrics"] = subject.metrics()
        if self.conditions.backward and self.operator.reference:
            with self.in_phase("gradcheck"):
                operator = self.small_operator or self.operator
                self.fields["gradcheck"] = gradcheck(operator, self.backend, self.conditions)

    def finish(self, baseline: Subject | None) -> None:
        """What is measured after the latency: stages, memory, a trace and the cost."""
        subject, conditions = self.subject, self.conditions
        if self.operator.stages and conditions.timer != "none" and not conditions.backward:
            with self.in_phase("stages"):
                self.fields["metrics"] |= stage_times(subject, conditions.timer)
        with self.in_phase("memory"):
            self.fields["peak_mib"] = peak_bytes(subject.stage(0), conditions.device) / 2**20
            if baseline:
                theirs = peak_bytes(baseline.stage(0), conditions.device) / 2**20
                self.fields["saved_mib"] = theirs - self.fields["peak_mib"]
        if self.trace or conditions.timer == "none":
            with self.in_phase("trace"):
                self._traced_call()
        if self.cost:
            with self.in_phase("cost"):
                self.fields["cost"] = self.cost()

    def passed(self) -> dict[str, Any]:
        return self._known("pass")

    def failed(self, error: Exception) -> dict[str, Any]:
        if isinstance(error, Wrong) and error.culprit and error.culprit is not self.backend:
            self.phase = f"baseline {error.culprit.name}"
        status, reason = verdict(error, self.phase)
        fields = {key: value for key, value in self._known(status).items() if key not in TIMED}
        if isinstance(error, Wrong):
            fields |= error.details
            if error.ratios is not None and self.error_map:
                with contextlib.suppress(OSError):
                    save_error_map(error.ratios, self.error_map)
                    fields["error_map"] = str(self.error_map)
        reason = reason if status == "unsupported" else f"{self.phase}: {reason}"
        return fields | {"reason": reason, "phase": self.phase}

    @contextlib.contextmanager
    def in_phase(self, name: str) -> Iterator[None]:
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

    def _known(self, status: str) -> dict[str, Any]:
        """What has been learnt so far, from a case that passed or failed."""
        fields: dict[str, Any] = self.fields | {"status": status, "notes": self.fields["notes"] + self.remarks(status)}
        if not hasattr(self, "subject"):
            return fields
        flags, notes = remarks(self.subject)
        flags = fields["flags"] + flags + ["reuses_output"] * self.subject.reuses_output
        return fields | findings(self.subject) | {"flags": flags, "notes": fields["notes"] + notes}

    def find_baseline(self) -> Subject | None:
        """A baseline must pass too: a wrong peer is no yardstick."""
        workload = self.subject.workload
        for backend in self.baselines:
            if backend is self.backend:
                return self.subject
            try:
                with self.in_phase(f"baseline {backend.name}"), full_precision():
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
                self.log(error)
                synchronize(self.conditions.device)  # after a fault on the device, this raises again
                status, reason = verdict(error, "setup")
                self.fields["notes"].append(f"baseline {backend.name} is {status}: {reason}")
        return None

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
    *("baseline", "baseline_latency_us", "baseline_wall_us", "speedup", "speedup_low", "speedup_high"),
    *("host_us", "clock_mhz", "power_w", "energy_mj", "baseline_energy_mj"),
)


@contextlib.contextmanager
def measuring() -> Iterator[None]:
    """torch's process-wide settings, as every step of a trial needs them."""
    with torch.no_grad(), full_precision(), _every_shape_compiled():
        yield


def _every_shape_compiled() -> contextlib.AbstractContextManager[Any]:
    """After eight shapes in one process, torch.compile would quietly run eagerly."""
    if dynamo := sys.modules.get("torch._dynamo"):
        return dynamo.config.patch(recompile_limit=10**6, accumulated_recompile_limit=10**6)
    return contextlib.nullcontext()
