"""CuTe DSL's kernels: their own host code runs, linked to a stand-in for CUDA, and the emulator does the rest."""

import contextlib
import ctypes
import functools
import hashlib
import os
import pickle
import struct
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import tvm_ffi

from emulator import TensorMap, launch
from emulator.launchers import as_hopper
from emulator.ptx import parse
from runner.execute.device import locked
from runner.kernels.common import cute_tools

STREAM = 0x5EA
CLUSTER_SIZE = 4  # among a launch's attributes
LINKED = {}
Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))


def decode(data):
    """The 128 bytes that describe a tensor of 16-bit elements to TMA."""
    start, flags, *strides, high = struct.unpack_from("QI4II", data)
    rank, sizes, box = (flags >> 4 & 7) + 1, struct.unpack_from("5I", data, 32), data[55:60]
    strides = [2, *((low | (high >> 4 * axis & 15) << 32) << 4 for axis, low in enumerate(strides))]
    sizes, box = (tuple(n + 1 for n in x[:rank]) for x in (sizes, box))
    return TensorMap(start, sizes, tuple(strides[:rank]), box, 16 << (flags >> 13 & 3))


def _place(frame):
    return SimpleNamespace(filename=frame.f_code.co_filename, lineno=1, function="", code_context=None)


def compiled(function, constants, examples):
    """The object file and the PTX. All the processes of one run of the tests share them."""
    key = hashlib.sha256(repr((function.__module__, constants)).encode()).hexdigest()
    path = Path(os.environ["RUNNER_TEST_BUILDS"], key)
    with locked(path):
        if not path.stat().st_size:
            with mock.patch("inspect.getframeinfo", _place):  # a quarter of the time goes on labelling operations
                path.write_bytes(pickle.dumps(cute_tools.compile_for_hopper(function, [*constants, *examples])))
        return pickle.loads(path.read_bytes())


def _link(code, ptx):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "launch.o").write_bytes(code)
        sources = ["launch.o", Path(__file__).with_name("cuda_runtime.c"), tvm_ffi.libinfo.find_libtvm_ffi()]
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", "launch.so", *sources], cwd=folder, check=True
        )
        return ctypes.CDLL(f"{folder}/launch.so"), ptx


class Launches:
    """The host code is given bare addresses. A kernel may touch each tensor whose address has been asked for."""

    def __init__(self):
        self.tensors, self.seen, self.loads = [], [], 0

    def data_ptr(self, tensor):
        self.tensors.append(tensor)
        return torch._C.TensorBase.data_ptr(tensor)

    def load(self, function, constants, examples, *sources):
        if (key := (function, *constants)) not in LINKED:
            LINKED[key] = _link(*compiled(function, [*constants], examples))
        library, ptx = LINKED[key]
        host = tvm_ffi.Function.__from_extern_c__(ctypes.cast(library["__tvm_ffi_launch"], ctypes.c_void_p).value)
        self.loads += 1

        def call(*arguments):
            pending = []

            @Callback
            def record(config, name, pointers):
                *dims, shared_bytes, stream, attributes, count = struct.unpack("6IQPPI", ctypes.string_at(config, 52))
                settings = dict(struct.iter_unpack("I4xI60x", ctypes.string_at(attributes, 72 * count)))
                kernel = parse(ptx)[name.decode()]
                sizes = (kernel.variables[parameter].size for parameter in kernel.parameters)
                values = [ctypes.string_at(pointers[index], size) for index, size in enumerate(sizes)]
                self.seen.append(SimpleNamespace(grid=dims[:3], stream=stream, ptx=ptx))
                pending.append((name.decode(), dims[:3], dims[3], shared_bytes, values, settings.get(CLUSTER_SIZE, 1)))
                return 0

            ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value
            host(*arguments)
            for *shape, values, cluster_size in pending:
                decoded = [decode(x) if len(x) == 128 else x for x in values]
                launch(ptx, *shape, decoded, list(self.tensors), cluster_size)

        return call


@contextlib.contextmanager
def cute_launches(*modules, processors=4):
    """For modules that keep what they load in `_compiled`."""
    launches = Launches()
    with (
        mock.patch.object(torch.Tensor, "data_ptr", lambda tensor: launches.data_ptr(tensor)),
        as_hopper(processors),
        mock.patch.object(cute_tools, "load", launches.load),
        mock.patch("torch.cuda.current_stream", return_value=SimpleNamespace(cuda_stream=STREAM)),
        contextlib.ExitStack() as patches,
    ):
        for module in modules:
            patches.enter_context(mock.patch.object(module, "_compiled", functools.cache(module._compiled.__wrapped__)))
        yield launches
