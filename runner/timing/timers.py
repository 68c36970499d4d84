"""Ways to time calls. Each takes turns (a subject and a draw) and gives microseconds, one for each turn."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType

from runner.checking.subject import Call, Subject
from runner.measure.spec import MeasurementError, Wrong, synchronize
from runner.timing.profiler import profiled
from runner.timing.statistics import median

Turn = tuple[Subject, int]
NO_CUPTI = "ask for timer=events instead"


class L2Flush:
    """Empties L2 by reading. Writing would leave dirty lines, and the timed kernel would pay to evict them."""

    def __init__(self, device: torch.device) -> None:
        size = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0
        self.filler = torch.zeros(size, dtype=torch.float32, device=device) if size else None  # 4 × L2

    def __call__(self) -> None:
        if self.filler is not None:
            self.filler.sum()


class Wall:
    """The time that a caller waits: from the call until every stream is idle."""

    def __init__(self, device: torch.device, flush_l2: Callable[[], None]) -> None:
        self.device, self.flush_l2 = device, flush_l2

    def __call__(self, turns: Sequence[Turn]) -> list[float]:
        return [self.time(subject.stage(index)) for subject, index in turns]

    def time(self, call: Call) -> float:
        self.flush_l2()
        synchronize(self.device)
        wait = torch._C._cuda_synchronize if self.device.type == "cuda" else tuple  # no Python around the wait
        started = time.perf_counter_ns()
        result = call.run()
        wait()
        elapsed = time.perf_counter_ns() - started
        call.check(result)
        return max(elapsed, 1) / 1e3


def busy_time(spans: Sequence[tuple[int, int]]) -> int:
    """The length of the union of (start, end) spans: overlapping streams count once, gaps not at all."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


class Activity(NamedTuple):
    """A kernel, a copy or a fill."""

    start: int  # nanoseconds
    end: int
    name: str
    details: dict[str, Any]


def _activities(session: Any) -> list[Activity]:
    return [
        Activity(event.start_ns(), event.start_ns() + event.duration_ns(), event.name(), {})
        for event in session.kineto_results.events()
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]


class Cupti(Wall):
    """The time that the device is busy: kernels, copies and fills on every stream, as CUPTI records them."""

    MARKER = "FillFunctor<c10::complex<double>"  # a kernel that nothing else runs, launched around each call

    def __init__(self, device: torch.device, flush_l2: Callable[[], None]) -> None:
        super().__init__(device, flush_l2)
        if torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():
            raise MeasurementError(f"this torch cannot use CUPTI; {NO_CUPTI}")
        self.marker = torch.empty(1, dtype=torch.complex128, device=device)

    def __call__(self, turns: Sequence[Turn]) -> list[float]:
        return self.record([partial(subject.stage, index) for subject, index in turns])

    def record(self, stages: Sequence[Callable[[], Call]]) -> list[float]:
        times = [busy_time([(x.start, x.end) for x in window]) / 1e3 for window in self.windows(stages, _activities)]
        if not all(times):
            raise MeasurementError("a call ran nothing on the device; timer=wall would time its host work")
        return times

    def windows(
        self, stages: Sequence[Callable[[], Call]], read: Callable[[Any], list[Activity]]
    ) -> list[list[Activity]]:
        """What the device did in each call, as `read` finds it in the profiler's session."""
        for _ in range(3):  # the profiler now and then drops records at the edges of its window
            events = sorted(read(self._session(stages)), key=lambda event: event.start)
            marks = [place for place, event in enumerate(events) if self.MARKER in event.name]
            if len(marks) == 2 * len(stages):
                return [events[first + 1 : last] for first, last in zip(marks[::2], marks[1::2], strict=True)]
        raise MeasurementError(
            f"CUPTI recorded {len(marks)} of {2 * len(stages)} markers (is another profiler attached?); {NO_CUPTI}"
        )

    def _session(self, stages: Sequence[Callable[[], Call]]) -> Any:
        with contextlib.ExitStack() as stack:
            try:
                session = stack.enter_context(profiled(use_device="cuda", use_cpu=False))
            except Exception as error:
                raise MeasurementError(f"the profiler does not start ({error}); {NO_CUPTI}") from error
            time.sleep(0.002)
            for stage in stages:
                self._bracket(stage())
            time.sleep(0.002)
        return session

    def _bracket(self, call: Call) -> None:
        self.flush_l2()
        self.marker.fill_(1)
        synchronize(self.device)
        result = call.run()
        synchronize(self.device)
        self.marker.fill_(1)
        call.check(result)


class Events(Wall):
    """CUDA events on the current stream. They add a few microseconds, and cannot see other streams."""

    STRAY_US = 10
    LEAD_CYCLES = 400_000  # the device waits this long, so that the host is ahead of it when the first event fires

    def __init__(self, device: torch.device, flush_l2: Callable[[], None]) -> None:
        super().__init__(device, flush_l2)
        self.vetted: set[Subject] = set()

    def __call__(self, turns: Sequence[Turn]) -> list[float]:
        for subject in {subject for subject, _ in turns} - self.vetted:
            blameless = Call(partial(torch.cuda._sleep, self.LEAD_CYCLES), lambda _: None)
            pairs = [(self._overhang(subject.stage(turn % 2)), self._overhang(blameless)) for turn in range(7)]
            own, usual = zip(*pairs, strict=True)
            if min(own) > 1.5 * median(usual) + self.STRAY_US:
                raise MeasurementError(
                    f"{subject.backend.name} leaves work running on another stream, which events miss; "
                    "ask for timer=cupti"
                )
            self.vetted.add(subject)
        return [self.take(subject, index) for subject, index in turns]

    def _overhang(self, call: Call) -> float:
        """Microseconds spent waiting for the device after the current stream is done. Even an idle one takes some."""
        synchronize(self.device)
        result = call.run()
        torch.cuda.current_stream().synchronize()
        ended = time.perf_counter_ns()
        torch._C._cuda_synchronize()
        overhang = (time.perf_counter_ns() - ended) / 1e3
        call.check(result)
        return overhang

    def take(self, subject: Subject, index: int) -> float:
        return self.time(subject.stage(index))

    def time(self, call: Call) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.flush_l2()
        synchronize(self.device)
        torch.cuda._sleep(self.LEAD_CYCLES)
        start.record()
        result = call.run()
        end.record()
        synchronize(self.device)
        call.check(result)
        return start.elapsed_time(end) * 1e3


class Graph(Events):
    """Events around the replay of a captured CUDA graph. What a replay writes is checked like any result."""

    def __init__(self, device: torch.device, flush_l2: Callable[[], None]) -> None:
        super().__init__(device, flush_l2)
        self.graphs: dict[Subject, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def take(self, subject: Subject, index: int) -> float:
        if subject not in self.graphs:
            self.graphs[subject] = self._capture(subject)
        graph, result = self.graphs[subject]
        check = subject.stage(index).check
        try:
            return self.time(Call(graph.replay, lambda _: check(result)))
        except Wrong as wrong:
            raise MeasurementError(
                f"a launch of {subject.backend.name} is missing from its graph (does it use the current stream?); "
                f"ask for timer=cupti. The replay gave {wrong}"
            ) from None

    def _capture(self, subject: Subject) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph, call = torch.cuda.CUDAGraph(), subject.stage(0)
        try:
            with torch.cuda.graph(graph):
                result = call.run()
        except RuntimeError as error:
            cause = str(error.__context__ or error).splitlines()[0]
            raise MeasurementError(
                f"{subject.backend.name} cannot be captured in a graph ({cause}); ask for timer=cupti"
            ) from error
        synchronize(self.device)
        return graph, result
