"""What NVML says of the GPU while it is being timed: clocks, throttling and other processes."""

import contextlib
import os
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml
import torch

# NVML's clock event reasons. The power cap is ordinary under heavy load; the others mean trouble.
REASONS = {
    0x4: "power_cap",
    0x8: "hardware_slowdown",
    0x20: "thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}


class Handles(NamedTuple):
    card: Any  # for clocks and heat, which all the slices of a MIG card share
    own: Any  # for processes: the card or the MIG slice in use; None for a slice that cannot be told from the others


def nvml_handles(device: torch.device) -> Handles | None:
    """None where NVML cannot name the device. CUDA and NVML number GPUs differently, so the UUID links them."""
    if device.type != "cuda":
        return None
    uuid = torch.cuda.get_device_properties(device).uuid
    for prefix in ("GPU", "MIG"):
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}")
            if pynvml.nvmlDeviceIsMigDeviceHandle(handle):
                return Handles(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle), handle)
            return Handles(handle, _visible_slice() if _is_sliced(handle) else handle)
    return None


def _is_sliced(card: Any) -> bool:
    try:
        return pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    except pynvml.NVMLError:  # a card that has no such mode
        return False


def _visible_slice() -> Any:
    """CUDA may give a slice its card's UUID. It uses the first slice that the variable names."""
    name = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip()
    with contextlib.suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetHandleByUUID(name) if name.startswith("MIG-") else None
    return None


def is_exclusive(card: Any) -> bool:
    """Whether only one process at a time may open the card."""
    with contextlib.suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetComputeMode(card) != pynvml.NVML_COMPUTEMODE_DEFAULT
    return False


class Telemetry:
    paused_processes = 0  # the sweep's own, which have the device open and run nothing on it

    def __init__(self, device: torch.device) -> None:
        self.on_gpu, self.handles = device.type == "cuda", nvml_handles(device)
        self.readings: dict[str, list[int]] = {
            "sm": [],
            "memory": [],
            "reasons": [],
            "processes": [],
            "heat": [],
        }

    def read(self) -> None:
        if self.handles is None:
            return
        card, own = self.handles
        for name, handle, query in (
            ("sm", card, lambda h: pynvml.nvmlDeviceGetClockInfo(h, pynvml.NVML_CLOCK_SM)),
            ("memory", card, lambda h: pynvml.nvmlDeviceGetClockInfo(h, pynvml.NVML_CLOCK_MEM)),
            ("reasons", card, pynvml.nvmlDeviceGetCurrentClocksThrottleReasons),
            ("processes", own, lambda h: len(pynvml.nvmlDeviceGetComputeRunningProcesses(h))),
            ("heat", card, lambda h: pynvml.nvmlDeviceGetTemperature(h, pynvml.NVML_TEMPERATURE_GPU)),
        ):
            with contextlib.suppress(pynvml.NVMLError):
                self.readings[name] += [query(handle)] if handle is not None else []

    def summary(self) -> dict[str, Any]:
        sm, memory, reasons, processes, heat = self.readings.values()
        unread = [what for what, found in (("throttling", reasons), ("other processes", processes)) if not found]
        gap = f"NVML cannot read this GPU's {' or '.join(unread)}, so a disturbed run would not be flagged"
        return ({"no_telemetry": gap} if self.on_gpu and unread else {}) | {
            "sm_clock_mhz": statistics.median_low(sm) if sm else None,
            "sm_clock_min_mhz": min(sm, default=None),
            "memory_clock_mhz": statistics.median_low(memory) if memory else None,
            "temperature_c": max(heat, default=None),
            "throttling": [name for bit, name in REASONS.items() if any(r & bit for r in reasons)] if reasons else None,
            # A container hides process ids, so this process is told apart by count.
            "other_processes": max(max(processes) - 1 - self.paused_processes, 0) if processes else None,
        }


def flags(summary: dict[str, Any]) -> Iterator[str]:
    throttling = set(summary["throttling"] or ())
    if summary["other_processes"] or throttling - {"power_cap"}:
        yield "disturbed"
    if "power_cap" in throttling:
        yield "power_capped"
