"""The time of each stage of a call. A function marks its stages with torch.profiler.record_function."""

from torch.autograd import DeviceType

from runner.checking.subject import Subject
from runner.measure.spec import synchronize
from runner.timing.profiler import profiled
from runner.timing.statistics import median
from runner.timing.timers import L2Flush, busy_time

CALLS = 3


def stage_times(subject: Subject, timer: str) -> dict[str, float]:
    """NAME_us for each of the operator's stages that this backend marks: the device's busy time, or a CPU's elapsed."""
    if subject.device.type == "cuda" and timer != "cupti":
        return {}
    flush_l2 = L2Flush(subject.device)
    calls = [_one_call(subject, index % 2, flush_l2) for index in range(CALLS)]
    found = {name: [call[name] for call in calls if name in call] for name in subject.operator.stages}
    return {f"{name}_us": median(times) for name, times in found.items() if times}


def _one_call(subject: Subject, index: int, flush_l2: L2Flush) -> dict[str, float]:
    on_gpu, call = subject.device.type == "cuda", subject.stage(index)
    with profiled(use_device="cuda" if on_gpu else None) as session:
        flush_l2()
        synchronize(subject.device)
        result = call.run()
        synchronize(subject.device)
    call.check(result)
    ranges: dict[str, list[tuple[int, int]]] = {}
    work: list[tuple[int, int]] = []
    for event in session.kineto_results.events():
        if event.device_type() == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            span = event.start_ns(), event.start_ns() + event.duration_ns()
            (ranges.setdefault(event.name(), []) if event.is_user_annotation() else work).append(span)
    if on_gpu:  # a range there runs from its first kernel to its last, gaps included
        ranges = {
            name: [(start, end) for start, end in work if any(a <= (start + end) // 2 <= b for a, b in spans)]
            for name, spans in ranges.items()
        }
    return {name: busy_time(spans) / 1e3 for name, spans in ranges.items() if spans}
