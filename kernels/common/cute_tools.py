"""CuTe DSL functions, compiled for Hopper to an object file that is kept on disk."""

import ctypes
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cutlass
import torch
from cutlass import cute
from torch import Tensor

from runner.kernels.common import devices
from runner.kernels.common.disk_cache import cached
from runner.kernels.common.layouts import tma_strides

ELEMENTS = {torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}


def operand(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *tma_strides(x)


def current_stream(device: torch.device) -> ctypes.c_void_p:
    return ctypes.c_void_p(devices.current_stream(device))


def examples(*kinds: type) -> list[Any]:
    """For the compiler: a named tuple of each kind, a count of blocks and a stream."""
    tuples = [kind(*(member(0) for member in kind.__annotations__.values())) for kind in kinds]
    return [*tuples, cutlass.Int32(0), cute.runtime.make_fake_stream()]


def compile_for_hopper(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[bytes, str]:
    """The object file, whose function is named `launch`, and the kernels' PTX."""
    with tempfile.TemporaryDirectory() as folder:
        options = f"--enable-tvm-ffi --gpu-arch sm_90a --keep-ptx --dump-dir {folder}"
        cute.compile(function, *arguments, options=options).export_to_c(f"{folder}/launch.o", "launch")
        return Path(folder, "launch.o").read_bytes(), next(Path(folder).glob("*.ptx")).read_text()


def load(function: Callable[..., Any], constants: Sequence[Any], examples: Sequence[Any], *sources: Path) -> Any:
    """`function` with its leading, constant arguments fixed. The folders `sources` and sm90/ must hold all its code."""
    folders = *sources, Path(__file__).with_name("sm90")
    shared = Path(__file__), Path(__file__).with_name("softmax_limits.py")
    paths = [*shared, *(path for folder in folders for path in sorted(folder.glob("*.py")))]
    texts = [path.read_bytes() for path in paths]
    # The host code is built for this processor, and nodes of a cluster may share the cache.
    features = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)[:1]
    key = texts, constants, cutlass.__version__, str(cutlass.CUDA_VERSION), features
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        file.write(cached(key, ".o", lambda: compile_for_hopper(function, [*constants, *examples])[0]))
        file.flush()
        return cute.runtime.load_module(file.name, enable_tvm_ffi=True).launch
