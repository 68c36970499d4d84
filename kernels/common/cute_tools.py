"""CuTe DSL functions, compiled for Hopper to an object file that is kept on disk."""

import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cutlass
from cutlass import cute

from runner.kernels.common.disk_cache import cached


def compile_for_hopper(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[bytes, str]:
    """The object file, whose function is named `launch`, and the kernels' PTX."""
    with tempfile.TemporaryDirectory() as folder:
        options = f"--enable-tvm-ffi --gpu-arch sm_90a --keep-ptx --dump-dir {folder}"
        cute.compile(function, *arguments, options=options).export_to_c(f"{folder}/launch.o", "launch")
        return Path(folder, "launch.o").read_bytes(), next(Path(folder).glob("*.ptx")).read_text()


def load(function: Callable[..., Any], constants: Sequence[Any], examples: Sequence[Any], sources: Path) -> Any:
    """`function` with its leading, constant arguments fixed. `sources` is the folder that holds all its code."""
    texts = [path.read_bytes() for path in (Path(__file__), *sorted(sources.glob("*.py")))]
    # The host code is built for this processor, and nodes of a cluster may share the cache.
    features = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)[:1]
    key = texts, constants, cutlass.__version__, str(cutlass.CUDA_VERSION), features
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        file.write(cached(key, ".o", lambda: compile_for_hopper(function, [*constants, *examples])[0]))
        file.flush()
        return cute.runtime.load_module(file.name, enable_tvm_ffi=True).launch
