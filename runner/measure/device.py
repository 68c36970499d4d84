"""The device and the software around it, as the record's `env` describes them."""

import os
import platform
import re
import socket
from pathlib import Path
from typing import Any

import pynvml
import torch

from runner.errors import UsageError
from runner.timing.ceilings import measure_ceilings
from runner.timing.telemetry import handle_of


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError(f"device=cuda, but torch {torch.__version__} finds no CUDA device; use device=cpu")
    return torch.device("cuda", torch.cuda.current_device())


def describe(device: torch.device) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "device": device.type,
        "gpu": None,
        "sm": None,
        "driver": None,
        "cuda": torch.version.cuda,
        "cudnn": None,
        "cpu": _cpu_name(),
        "threads": torch.get_num_threads(),
        "host": socket.gethostname(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts |= {"gpu": card.name, "sm": 10 * card.major + card.minor, "gpu_uuid": str(card.uuid)}
        facts["cudnn"] = torch.backends.cudnn.version()
        if handle_of(device):
            facts["driver"] = pynvml.nvmlSystemGetDriverVersion()
    return facts


def probe(name: str, dtypes: list[str]) -> dict[str, Any]:
    """Once a sweep: which device `name` means here, and its ceilings for those torch dtypes."""
    device = choose_device(name)
    return describe(device) | (measure_ceilings(device, dtypes) if dtypes else {})


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _cpu_name() -> str:
    found = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    return found[1] if found else platform.processor() or platform.machine()


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    found = re.search(r"MemAvailable:\s*(\d+)", _read("/proc/meminfo"))
    free = int(found[1]) * 1024 if found else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container = _read("/sys/fs/cgroup/memory.max").strip()
    return min(free, int(container)) if container.isdigit() else free


def cap_host_memory() -> None:
    """Make an allocation beyond the free memory fail at once, where Linux would grant it and later kill something."""
    import resource

    if used := re.search(r"VmData:\s*(\d+)", _read("/proc/self/status")):
        _, hard = limits = resource.getrlimit(resource.RLIMIT_DATA)
        cap = min([int(used[1]) * 1024 + free_bytes(torch.device("cpu")), *(n for n in limits if n >= 0)])
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
