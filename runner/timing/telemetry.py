"""What NVML says of the GPU while it is being timed: clocks, throttling and other processes."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any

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


def handle_of(device: torch.device) -> Any:
    """None without NVML. CUDA and NVML number GPUs differently, so the UUID links them."""
    if device.type == "cuda":
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
    return None


class Telemetry:
    def __init__(self, device: torch.device) -> None:
        self.handle = handle_of(device)
        self.readings: dict[str, list[int]] = {
            "sm": [],
            "memory": [],
            "reasons": [],
            "processes": [],
            "heat": [],
        }

    def read(self) -> None:
        if self.handle is None:
            return
        for name, query in (
            ("sm", lambda h: pynvml.nvmlDeviceGetClockInfo(h, pynvml.NVML_CLOCK_SM)),
            ("memory", lambda h: pynvml.nvmlDeviceGetClockInfo(h, pynvml.NVML_CLOCK_MEM)),
            ("reasons", pynvml.nvmlDeviceGetCurrentClocksThrottleReasons),
            ("processes", lambda h: len(pynvml.nvmlDeviceGetComputeRunningProcesses(h))),
            ("heat", lambda h: pynvml.nvmlDeviceGetTemperature(h, pynvml.NVML_TEMPERATURE_GPU)),
        ):
            with contextlib.suppress(pynvml.NVMLError):
                self.readings[name].append(query(self.handle))

    def summary(self) -> dict[str, Any]:
        sm, memory, reasons, processes, heat = self.readings.values()
        return {
            "sm_clock_mhz": statistics.median_low(sm) if sm else None,
            "sm_clock_min_mhz": min(sm, default=None),
            "memory_clock_mhz": statistics.median_low(memory) if memory else None,
            "temperature_c": max(heat, default=None),
            "throttling": [name for bit, name in REASONS.items() if any(r & bit for r in reasons)] if reasons else None,
            # A container hides process ids, so this process is told apart by count.
            "other_processes": max(max(processes) - 1, 0) if processes else None,
        }


def flags(summary: dict[str, Any]) -> Iterator[str]:
    throttling = set(summary["throttling"] or ())
    if summary["other_processes"] or throttling - {"power_cap"}:
        yield "disturbed"
    if "power_cap" in throttling:
        yield "power_capped"
