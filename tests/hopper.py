"""Compiling Triton kernels for sm_90a on a machine with no GPU."""

import contextlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
from harness import ROOT, environment

SHARED_MEMORY = 227 * 1024


@contextlib.contextmanager
def compiling_for_hopper():
    """Inside, a launch compiles its kernel, adds it to the list that this gives, and runs nothing."""
    import triton
    from triton.backends.compiler import GPUTarget

    compiled = []
    driver = SimpleNamespace(
        get_current_device=lambda: "sm_90a",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    launch = triton.JITFunction.run

    def compile_only(self, *args, warmup, **keywords):
        compiled.append(launch(self, *args, warmup=True, **keywords))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch("torch.Tensor.is_cuda", True),
        mock.patch("torch.cuda.device", contextlib.nullcontext),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
    ):
        yield compiled


def interpret(script):
    """Triton chooses its interpreter as it is imported, so that needs a process of its own."""
    import triton

    if triton.__version__.startswith("3.6") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter needs NumPy before 2.4")
    command = [sys.executable, str(ROOT / "tests" / script)]
    done = subprocess.run(command, env=environment(TRITON_INTERPRET="1"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def assemble(ptx):
    """ptxas's report of registers, spills and multiplies that it could not overlap."""
    from triton.backends.nvidia.compiler import get_ptxas

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(90).path, "-v", "-arch=sm_90a", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr
