"""The most memory that one call adds to what was live before it."""

import gc
import itertools
import tracemalloc

import torch

from runner.checking.subject import Call
from runner.measure.spec import synchronize
from runner.timing.profiler import profiled, without_chatter

PYTHON_NOISE = 2**16  # bytes of Python objects that any call makes


def peak_bytes(call: Call, device: torch.device) -> int:
    gc.collect(1)  # garbage that is freed during the call would hide part of its peak
    return _on_gpu(call, device) if device.type == "cuda" else _on_cpu(call)


def _on_gpu(call: Call, device: torch.device) -> int:
    """Bytes asked of torch's allocator, without its rounding up to cached blocks."""
    synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    result = call.run()
    synchronize(device)
    peak = torch.cuda.memory_stats(device)["requested_bytes.all.peak"]
    call.check(result)
    return peak - before


def _on_cpu(call: Call) -> int:
    """torch's allocations from its profiler, plus NumPy's and Python's from tracemalloc."""
    was_tracing = tracemalloc.is_tracing()
    with without_chatter(), profiled(profile_memory=True) as session:
        tracemalloc.start()
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        try:
            result = call.run()
            outside_torch = tracemalloc.get_traced_memory()[1] - before
        finally:
            if not was_tracing:
                tracemalloc.stop()
    call.check(result)
    events = sorted((e for e in session.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    peak = max(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return peak + (outside_torch if outside_torch > PYTHON_NOISE else 0)
