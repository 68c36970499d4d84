"""CUDA C++ for Hopper, compiled by NVRTC and launched through the driver. CUDA builds of torch bring both."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver
from cuda.pathfinder import load_nvidia_dynamic_lib

from runner.kernels.common.disk_cache import cached
from runner.kernels.common.layouts import tma_strides

HEADERS = Path(__file__).parent
Macros = tuple[tuple[str, object], ...]


def _ok(reply: tuple[Any, ...]) -> Any:
    status, *values = reply
    if int(status):
        raise RuntimeError(f"CUDA: {status!r}")
    return values[0] if len(values) == 1 else values


@functools.cache
def _compiler() -> ctypes.CDLL:
    """By its own handle. cuda-bindings looks among global symbols, where TileLang puts a stand-in that aborts."""
    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)


def _product(program: ctypes.c_void_p, name: str) -> bytes:
    size = ctypes.c_size_t()
    _ok((_compiler()[f"nvrtcGet{name}Size"](program, ctypes.byref(size)),))
    data = ctypes.create_string_buffer(size.value)
    _ok((_compiler()[f"nvrtcGet{name}"](program, data),))
    return data.raw


def compile_for_hopper(source: Path, macros: Macros) -> tuple[bytes, str]:
    """The cubin, and the compiler's report of registers and spills."""
    options = ["--gpu-architecture=sm_90a", "--std=c++17", "--ptxas-options=-v", f"-I{HEADERS}"]
    options += [f"-D{name}={value}" for name, value in macros]
    nvrtc, program = _compiler(), ctypes.c_void_p()
    _ok((nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None),))
    try:
        words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        failed, log = nvrtc.nvrtcCompileProgram(program, len(words), words), _product(program, "ProgramLog").decode()
        if failed:
            raise RuntimeError(f"{source.name} does not compile: {log}")
        return _product(program, "CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _cached_cubin(source: Path, macros: Macros) -> bytes:
    texts = [path.read_bytes() for path in (source, *sorted(HEADERS.glob("*.cuh")))]
    version = ctypes.c_int(), ctypes.c_int()
    _ok((_compiler().nvrtcVersion(*map(ctypes.byref, version)),))
    return cached((texts, macros, [x.value for x in version]), ".cubin", lambda: compile_for_hopper(source, macros)[0])


@functools.cache
def _context(device: int) -> Any:
    return _ok(driver.cuDevicePrimaryCtxRetain(_ok(driver.cuDeviceGet(device))))


@functools.cache
def _function(source: Path, name: str, macros: Macros, shared_bytes: int, device: int) -> Any:
    module = _ok(driver.cuModuleLoadData(_cached_cubin(source, macros)))
    function = _ok(driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _ok(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


class Tiles:
    """A kernel argument by which TMA reads `box`es of a rank-4 tensor, with the 128-byte swizzle."""

    def __init__(self, tensor: torch.Tensor, box: Sequence[int]) -> None:
        self.tensor, self.box = tensor, box

    def encode(self) -> Any:
        x, kinds = self.tensor, driver.CUtensorMapDataType
        strides = [stride * x.itemsize for stride in tma_strides(x)]
        return _ok(
            driver.cuTensorMapEncodeTiled(
                kinds.CU_TENSOR_MAP_DATA_TYPE_UINT8 if x.itemsize == 1 else kinds.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                x.data_ptr(),
                [driver.cuuint64_t(size) for size in reversed(x.shape)],
                [driver.cuuint64_t(stride) for stride in reversed(strides)],
                [driver.cuuint32_t(size) for size in reversed(self.box)],
                [driver.cuuint32_t(1)] * 4,
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )


def launch(
    source: Path,
    name: str,
    macros: Macros,
    arguments: Sequence[Tiles | ctypes.Structure],
    *,
    blocks: int,
    threads: int,
    shared_bytes: int,
    device: torch.device,
) -> None:
    """On torch's current stream of that device."""
    stream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
    _ok(driver.cuCtxPushCurrent(_context(device.index)))
    try:
        function = _function(source, name, macros, shared_bytes, device.index)
        values = [item.encode() if isinstance(item, Tiles) else item for item in arguments]
        addresses = [ctypes.addressof(x) if isinstance(x, ctypes.Structure) else x.getPtr() for x in values]
        table = (ctypes.c_void_p * len(addresses))(*addresses)
        _ok(
            driver.cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(table), 0
            )
        )
    finally:
        driver.cuCtxPopCurrent()
