"""`impl=FILE.cu:FUNCTION`: a CUDA or C++ function of torch tensors, built by `torch.utils.cpp_extension`."""

import fcntl
import functools
import hashlib
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from runner.measure.spec import MeasurementError
from runner.plan.native import defines_module, missing_compiler, parameters_of
from runner.records import provenance

OPTIMISE = "-O3"
# As nvcc and then as gcc and clang write it.
DIAGNOSTIC = re.compile(
    r"^(?P<file>[^\n]+?)(?:\((?P<nvcc>\d+)\)|:(?P<gcc>\d+)(?::\d+)?): "
    r"(?:fatal |catastrophic )?error[^:\n]*: (?P<text>.*)",
    re.MULTILINE,
)


class BuildError(MeasurementError):
    """The compiler refused the file. The message has the first error's file and line."""


def _sources(path: Path, seen: set[Path]) -> Iterator[Path]:
    """The file, and those that it includes in quotes."""
    if path not in seen and path.is_file():
        seen.add(path)
        yield path
        for name in re.findall(r'^\s*#\s*include\s*"([^"]+)"', _text(path), re.MULTILINE):
            yield from _sources((path.parent / name).resolve(), seen)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def binding(path: Path, function: str) -> str:
    """The source that is compiled. It includes the file, so that errors keep their own file and line."""
    sources = list(_sources(path, set()))
    for source in sources:
        provenance.depends_on(source)
    contents = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    lines = [f"// {contents}", f'#include "{path}"']  # ninja goes by times, which a quick edit can leave as they were
    if not defines_module(text := _text(path)):
        named = parameters_of(text, function) or []
        arguments = "".join(f', pybind11::arg("{name}"){f" = {value}" * bool(value)}' for name, value in named)
        definition = f'm.def("{function}", &{function.replace(".", "::")}{arguments});'
        lines += [
            "#include <torch/csrc/utils/pybind.h>",
            f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ {definition} }}",
        ]
    return "\n".join(lines) + "\n"


def cuda_flags() -> list[str]:
    """For the current GPU alone, with the instructions that only its own architecture has, such as `wgmma`."""
    flags = [OPTIMISE, "-lineinfo"]
    if not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        major, minor = torch.cuda.get_device_capability()
        arch = f"{major}{minor}{'a' * (major >= 9)}"
        flags.append(f"-gencode=arch=compute_{arch},code=sm_{arch}")
    return flags


@functools.cache
def build(path: Path, function: str) -> ModuleType:
    """The built module. It is cached on disk, and only an edit, another torch or another GPU builds it again."""
    from torch.utils import cpp_extension  # late, because it imports setuptools

    if reason := missing_compiler(path):
        raise BuildError(reason)
    on_gpu = path.suffix == ".cu"
    flags = cuda_flags() if on_gpu else []
    key = hashlib.sha256(repr((path, function, flags, torch.__version__, sysconfig.get_config_var("SOABI"))).encode())
    name = f"impl_{key.hexdigest()[:16]}"
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root(), "runner", name)
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # ninja, if the environment is not activated
    with (folder / "build.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "lock").unlink(
            missing_ok=True
        )  # torch's own outlives a killed build, and would be waited on for ever
        source, text = folder / f"binding{'.cu' if on_gpu else '.cpp'}", binding(path, function)
        if not source.exists() or source.read_text() != text:
            source.write_text(text)
        try:
            return cpp_extension.load(name, [str(source)], [OPTIMISE], flags, build_directory=str(folder))
        except (RuntimeError, ImportError, OSError) as error:
            raise BuildError(first_error(str(error), path, source)) from error


def first_error(output: str, path: Path, generated: Path) -> str:
    """One line of a failed build's output. The case's log has all of it."""
    errors = list(DIAGNOSTIC.finditer(output))
    if not errors:
        lines = [line for line in output.splitlines() if re.search(r"error|fatal|undefined", line, re.IGNORECASE)]
        return f"{path}: cannot be built: {(lines or output.splitlines())[-1].strip()[:300]}"
    error = errors[0]
    if Path(error["file"]) == generated:
        return f"{path}: cannot bind the function to Python: {error['text']}"
    place = f"{error['file']}:{error['nvcc'] or error['gcc']}"
    # An error inside a library's header is the fault of the line that used it.
    cause = re.search(rf"{re.escape(str(path))}[(:](\d+)", output)
    if cause and not Path(error["file"]).is_relative_to(path.parent):
        place = f"{path}:{cause[1]}: in {Path(place).name}"
    return f"{place}: error: {error['text']}"
