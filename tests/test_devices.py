"""Which device is meant, and which one NVML reads. NVML's answers are stood in for, since CI has no card."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from runner.errors import UsageError
from runner.measure.device import choose_device
from runner.timing.telemetry import Telemetry, flags

GPU = torch.device("cuda", 0)


@pytest.fixture
def nvml(monkeypatch):
    def answer(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="1234"))
    answer(Init=lambda: None, DeviceGetCount=lambda: 1, SystemGetDriverVersion=lambda: "550.54")
    answer(SystemGetCudaDriverVersion=lambda: 12040)
    return answer


def fails(code):
    def function(*arguments):
        raise pynvml.NVMLError(code)

    return function


@pytest.mark.parametrize(
    ("built_for", "visible", "words"),
    [
        ("13.0", None, "driver 550.54 stops at CUDA 12; upgrade the driver to 580 or newer"),
        (None, None, "built without CUDA"),
        ("12.8", "7", "CUDA_VISIBLE_DEVICES=7"),
        ("12.8", None, "cannot start CUDA"),
    ],
)
def test_a_card_that_torch_cannot_use_is_refused(nvml, monkeypatch, built_for, visible, words):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(UsageError, match=f"{words}.*device=cpu"):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"


def test_auto_is_the_cpu_where_there_is_no_card_or_it_is_hidden(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    nvml(Init=fails(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert choose_device("auto").type == "cpu"
    nvml(Init=fails(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    with pytest.raises(UsageError, match="driver does not answer"):
        choose_device("auto")


@pytest.mark.parametrize(
    ("known", "sliced", "visible", "others"),
    [
        ({"GPU-1234": "card"}, False, "GPU-1234", 2),
        ({"MIG-1234": "slice"}, True, "MIG-1234", 0),
        ({"GPU-1234": "card", "MIG-9": "slice"}, True, "MIG-9", 0),
        ({"GPU-1234": "card"}, True, "0", None),
        ({}, False, "0", None),
    ],
)
def test_telemetry_reads_the_device_in_use_or_says_that_it_cannot(nvml, monkeypatch, known, sliced, visible, others):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    nvml(
        DeviceGetHandleByUUID=lambda uuid: known.get(uuid) or fails(pynvml.NVML_ERROR_NOT_FOUND)(),
        DeviceIsMigDeviceHandle=lambda handle: handle == "slice",
        DeviceGetDeviceHandleFromMigDeviceHandle={"slice": "card"}.get,
        DeviceGetMigMode=lambda card: [int(sliced)] * 2,
        DeviceGetComputeRunningProcesses={"card": "abc", "slice": "a"}.get,
        DeviceGetClockInfo=lambda handle, kind: {"card": 1980}[handle],
        DeviceGetCurrentClocksThrottleReasons=lambda card: 0,
        DeviceGetTemperature=lambda card, sensor: 40,
    )
    telemetry = Telemetry(GPU)
    telemetry.read()
    seen = telemetry.summary()
    assert (seen["other_processes"], seen["sm_clock_mhz"]) == (others, 1980 if known else None)
    assert ("no_telemetry" in seen, list(flags(seen))) == (others is None, ["disturbed"] * bool(others))
    if others:
        monkeypatch.setattr(Telemetry, "paused_processes", 2)
        assert not list(flags(telemetry.summary()))
