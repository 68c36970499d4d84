"""CUDA C++ for Hopper, compiled by NVRTC and launched through the driver. CUDA builds of torch bring both."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver
from cuda.pathfinder import load_nvidia_dynamic_lib

from runner.kernels.common.devices import current_stream
from runner.kernels.common.disk_cache import cached
from runner.kernels.common.layouts import tma_strides

HEADERS = Path(__file__).parent
Macros = tuple[tuple[str, object], ...]
Launch = Callable[[], None]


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
    options = ["--gpu-architecture=sm_90a", "--std=c++17", "--ptxas-options=-v", f"-I{HEADERS}", f"-I{source.parent}"]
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
    headers = sorted([*HEADERS.glob("*.cuh"), *source.parent.glob("*.cuh")])
    texts = [path.read_bytes() for path in (source, *headers)]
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


def _tensor_map_like(x: torch.Tensor, box: Sequence[int]) -> Callable[[int], Any]:
    """Gives a function from an address to the TMA descriptor of a tensor there, laid out as `x` is, which has rank 4.

    TMA then reads `box`es of it, with the 128-byte swizzle.
    """
    kinds = driver.CUtensorMapDataType
    kind = kinds.CU_TENSOR_MAP_DATA_TYPE_UINT8 if x.itemsize == 1 else kinds.CU_TENSOR_MAP_DATA_TYPE_UINT16
    layout = (
        [driver.cuuint64_t(size) for size in reversed(x.shape)],
        [driver.cuuint64_t(stride * x.itemsize) for stride in reversed(tma_strides(x))],
        [driver.cuuint32_t(size) for size in reversed(box)],
        [driver.cuuint32_t(1)] * 4,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @functools.lru_cache(maxsize=64)
    def encode(address: int) -> Any:
        return _ok(driver.cuTensorMapEncodeTiled(kind, 4, address, *layout))

    return encode


def launcher(
    source: Path,
    name: str,
    macros: Macros,
    tiles: Sequence[tuple[torch.Tensor, Sequence[int]]],
    *,
    blocks: int,
    threads: int,
    shared_bytes: int,
    device: torch.device,
) -> Callable[[Sequence[int], ctypes.Structure], Launch]:
    """Gives a function that binds the kernel's arguments. What that returns launches it, on the current stream of
    `device`, which must be torch's current one.

    The kernel takes a TMA descriptor for each (tensor, box) of `tiles`, then one struct. The function takes the
    addresses of tensors laid out as those are, and the struct.
    """
    context = _context(device.index)
    _ok(driver.cuCtxSetCurrent(context))
    function = _function(source, name, macros, shared_bytes, device.index)
    table_of = ctypes.c_void_p * (len(tiles) + 1)
    encoders = [_tensor_map_like(*tile) for tile in tiles]

    def launch(table: int, *kept_alive: object) -> None:
        reply = driver.cuLaunchKernel(
            function, blocks, 1, 1, threads, 1, 1, shared_bytes, current_stream(device), table, 0
        )
        if reply[0]:
            _ok(reply)

    def bind(pointers: Sequence[int], struct: ctypes.Structure) -> Launch:
        maps = [encode(address) for encode, address in zip(encoders, pointers, strict=True)]
        table = table_of(*[x.getPtr() for x in maps], ctypes.addressof(struct))
        return functools.partial(launch, ctypes.addressof(table), table, maps, struct)

    return bind


def addresses(*tensors: torch.Tensor | None) -> tuple[Any, ...]:
    return tuple([x if x is None else x.data_ptr() for x in tensors])


@functools.lru_cache(maxsize=2048)
def bound(bind: Callable[..., Any], pointers: tuple[Any, ...]) -> Any:
    """`bind(*pointers)`, remembered: in a model's loop, torch's allocator hands out the same addresses again."""
    return bind(*pointers)
