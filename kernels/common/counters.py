"""Two zeroed words of device memory from which a kernel's blocks take their work, and which it zeroes again.

Launches on one stream follow each other, so they share a pair, and a call needs no launch to clear it. The pairs come
from the driver, since torch's allocator might take one from a CUDA graph's pool. A graph can be replayed on any stream,
so a call that is captured gets a pair of its own.
"""

import torch
from cuda.bindings import driver

_KEPT: dict[tuple[int, int], int] = {}  # by device and stream
PER_THREAD_STREAM = 2  # one handle for many streams


def kept_counter(device: torch.device, stream: int) -> int:
    """The address of the stream's pair, or 0 if the caller must bring its own."""
    if device.index is None or stream == PER_THREAD_STREAM or torch.cuda.is_current_stream_capturing():
        return 0
    if (key := (device.index, stream)) not in _KEPT:
        failure, address = driver.cuMemAlloc(8)
        if int(failure) or int(driver.cuMemsetD32Async(address, 0, 2, driver.CUstream(stream))[0]):
            return 0
        _KEPT[key] = int(address)
    return _KEPT[key]
