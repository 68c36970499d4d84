"""TileLang's kernels: its own host stub checks the arguments and works out the grid, and the emulator does the rest."""

import contextlib
import ctypes
import sys
from unittest import mock

import tilelang
import torch
import tvm_ffi
from tilelang import tvm
from tilelang.contrib import nvcc
from tilelang.engine.lower import host_codegen
from tilelang.env import CUTLASS_INCLUDE_DIR, TILELANG_TEMPLATE_PATH

from emulator import launch
from emulator.dlpack import on_gpu
from emulator.launchers import as_hopper

TARGET = tvm.target.Target("cuda -arch=sm_90a")


class Kernel:
    def __init__(self, func, pass_configs=None, compile_flags=None, **_):
        with tvm.transform.PassContext(opt_level=3, config=pass_configs), TARGET:
            artifact = tilelang.lower(func, target=TARGET)
            self.stub = tvm.runtime.Executable(host_codegen(artifact.host_mod, tvm.target.Target("c")))
        (device,) = artifact.device_mod.functions.values()
        self.name, self.count = str(device.attrs["global_symbol"]), len(device.params)
        self.launch_keys = [*map(str, device.attrs["tir.kernel_launch_params"])]
        self.source = artifact.kernel_source
        options = [
            "-std=c++17",
            "-w",
            f"-I{TILELANG_TEMPLATE_PATH}",
            f"-I{CUTLASS_INCLUDE_DIR}",
            *(compile_flags or ()),
        ]
        options += ["--use_fast_math"] * bool((pass_configs or {}).get("tl.enable_fast_math"))
        self.ptx = nvcc.compile_cuda(self.source, "ptx", ["-arch=sm_90a"], options).decode()

    def __call__(self, *arguments):
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]

        def run(*values):
            values = [x.value or 0 if isinstance(x, ctypes.c_void_p) else x or 0 for x in values]
            sizes = dict(zip(self.launch_keys, values[self.count :], strict=True))
            grid = [sizes.get(f"blockIdx.{axis}", 1) for axis in "xyz"]
            self.shared_bytes = sizes.get("tir.use_dyn_shared_memory", 0)
            launch(self.ptx, self.name, grid, sizes["threadIdx.x"], self.shared_bytes, values[: self.count], tensors)

        tvm_ffi.register_global_func(self.name, run, override=True)
        tvm_ffi.register_global_func("__tvm_set_device", lambda *_: None, override=True)
        self.stub(*(on_gpu(x) if isinstance(x, torch.Tensor) else x for x in arguments))


@contextlib.contextmanager
def tilelang_launches():
    with mock.patch.object(sys.modules["tilelang.jit"], "cached", Kernel), as_hopper():
        yield
