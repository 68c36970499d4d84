"""The device and the software around it, as the record's `env` describes them."""

import os
import platform
import re
import shutil
import socket
from pathlib import Path
from typing import Any

import pynvml
import torch

from runner.errors import UsageError
from runner.timing.ceilings import measure_ceilings
from runner.timing.telemetry import is_exclusive, nvml_handles

OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version


def choose_device(name: str) -> torch.device:
    """`auto` means the CPU only on a machine that has no NVIDIA card, or that has been told to hide its cards."""
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if name != "cpu" and (trouble := _unusable_card()):
        raise UsageError(f"{trouble}, or add device=cpu")
    if name == "cuda":
        raise UsageError(f"device=cuda, but torch {torch.__version__} finds no CUDA device; use device=cpu")
    return torch.device("cpu")


def _unusable_card() -> str | None:
    """The cause and the cure, where there is a card that torch cannot use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1", "NoDevFiles"):
        return None
    try:
        pynvml.nvmlInit()
        if not pynvml.nvmlDeviceGetCount():
            return None
        driver, newest = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return None
        return f"the NVIDIA driver does not answer ({error}); reload it or reboot"
    start = f"this machine has an NVIDIA GPU, but torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{start} was built without CUDA; install a build for CUDA {newest}"
    if (needed := int(torch.version.cuda.split(".")[0])) > newest:
        upgrade = f"{OLDEST_DRIVER[needed]} or newer" if needed in OLDEST_DRIVER else f"one for CUDA {needed}"
        cure = f"upgrade the driver to {upgrade}, install a torch built for CUDA {newest}"
        return f"{start} needs CUDA {needed}, and driver {driver} stops at CUDA {newest}; {cure}"
    if visible is not None:
        return f"{start} finds none under CUDA_VISIBLE_DEVICES={visible}; correct that variable"
    return f"{start} cannot start CUDA on driver {driver}; mend what `torch.cuda.init()` reports"


def describe(device: torch.device) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "device": device.type,
        "gpu": None,
        "sm": None,
        "driver": None,
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "nvcc": toolkit_program("nvcc"),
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
        facts |= {"gpu_bytes": card.total_memory, "sms": card.multi_processor_count}
        if handles := nvml_handles(device):
            facts |= {"driver": pynvml.nvmlSystemGetDriverVersion(), "exclusive": is_exclusive(handles.card)}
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


def toolkit_program(name: str) -> str | None:
    """The path of one of the CUDA toolkit's programs."""
    homes = [f"{home}/bin" for variable in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(variable))]
    return shutil.which(name, path=os.pathsep.join([*homes, os.environ.get("PATH", ""), "/usr/local/cuda/bin"]))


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


def is_sound(device: torch.device) -> bool:
    """After a fault on the device, a process can do no more there."""
    try:
        if device.type == "cuda" and torch.cuda.is_initialized():
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def cap_host_memory() -> None:
    """Make an allocation beyond the free memory fail at once, where Linux would grant it and later kill something."""
    import resource

    if used := re.search(r"VmData:\s*(\d+)", _read("/proc/self/status")):
        _, hard = limits = resource.getrlimit(resource.RLIMIT_DATA)
        cap = min([int(used[1]) * 1024 + free_bytes(torch.device("cpu")), *(n for n in limits if n >= 0)])
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
