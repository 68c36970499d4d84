"""What this device can do at best: its copy rate and its matmul rate, timed as kernels are."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from runner.checking.precision import full_precision
from runner.checking.subject import Call
from runner.measure.spec import MeasurementError
from runner.measure.targets import torch_dtype
from runner.timing.statistics import median
from runner.timing.timers import Cupti, Events, L2Flush, Wall


def measure_ceilings(device: torch.device, dtypes: Iterable[str]) -> dict[str, Any]:
    """GB/s of a large copy, counting reads and writes, and TFLOP/s of a large matmul for each torch dtype."""
    time_us = _stopwatch(device)
    on_gpu = device.type == "cuda"
    size = min(2**30, torch.cuda.mem_get_info(device)[0] // 4) if on_gpu else 2**26
    source = torch.randn(size // 4, device=device)
    target = torch.empty_like(source)
    copies: list[Callable[[], Any]] = [lambda: target.copy_(source), lambda: torch.neg(source, out=target)]
    copy_gbps = 2 * source.nbytes / min(map(time_us, copies)) / 1e3
    with full_precision():
        rates = {name: _matmul_rate(torch_dtype(name), device, time_us) for name in dtypes}
    return {"copy_gbps": copy_gbps, "matmul_tflops": rates}


def _stopwatch(device: torch.device) -> Callable[[Callable[[], Any]], float]:
    flush_l2 = L2Flush(device)

    def time_us(function: Callable[[], Any]) -> float:
        call = Call(function, lambda _: None)
        function()
        if device.type != "cuda":
            return min(Wall(device, flush_l2).time(call) for _ in range(3))
        try:
            return median(Cupti(device, flush_l2).record([lambda: call] * 15))
        except MeasurementError:  # at this length, the few microseconds that events add do not matter
            return median([Events(device, flush_l2).time(call) for _ in range(15)])

    return time_us


def _matmul_rate(
    dtype: torch.dtype, device: torch.device, time_us: Callable[[Callable[[], Any]], float]
) -> float | None:
    """The best rate over doubling sizes, up to the first that takes long enough to be at full speed."""
    best = None
    for size in (4096, 8192) if device.type == "cuda" else (128, 256, 512, 1024, 2048):
        try:
            elapsed = time_us(_product(size, dtype, device))
        except (RuntimeError, TypeError):  # no such matmul here, or no room for it
            break
        best = max(best or 0, 2 * size**3 / elapsed / 1e6)
        if elapsed > 2000:
            break
    return best


def _product(size: int, dtype: torch.dtype, device: torch.device) -> Callable[[], Any]:
    a, b = (torch.randn(size, size, device=device).to(dtype) for _ in range(2))
    if dtype.itemsize > 1 or not dtype.is_floating_point:
        return lambda: a @ b.T
    one = torch.ones((), device=device)
    return lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
