"""What can be told of a CUDA or C++ file without compiling it."""

import os
import re
import shutil
from pathlib import Path

from runner.errors import UsageError, suggestion

SUFFIXES = (".cu", ".cpp", ".cc")


def _without_comments(text: str) -> str:
    return re.sub(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', lambda found: found[1] or " ", text, flags=re.DOTALL)


def defines_module(text: str) -> bool:
    """Whether the file binds its functions to Python by itself."""
    return "PYBIND11_MODULE" in _without_comments(text)


def parameters_of(text: str, function: str) -> list[tuple[str, str]] | None:
    """Each parameter's name and default, so that options and knobs can go by keyword. None if that is not plain."""
    name = re.escape(function.rpartition(".")[2])
    found = re.search(rf"[\w>&*]\s+{name}\s*\(((?:[^(){{}};]|\([^()]*\))*)\)\s*\{{", _without_comments(text))
    if not found:
        return None
    listed = found[1]
    while (simpler := re.sub(r"<[^<>=]*>", " ", listed)) != listed:  # the commas of a template separate nothing
        listed = simpler
    parameters = [re.fullmatch(r"[^=]*[\s&*](\w+)\s*(?:=\s*(.*\S)\s*)?", part, re.DOTALL) for part in listed.split(",")]
    if not all(parameters):
        return None
    return [(parameter[1], parameter[2] or "") for parameter in parameters if parameter]


def check_native(path: Path, function: str) -> None:
    """Refuse a file that lacks the function, or that nothing here could compile."""
    text = _without_comments(path.read_text(encoding="utf-8-sig", errors="replace"))
    if not re.search(rf"\b{re.escape(function.rpartition('.')[2])}\b|#\s*include\s*\"", text):
        defined = re.findall(r"Tensor\b[^;(){}]*?(\w+)\s*\([^;{}]*\)\s*\{", text)
        raise UsageError(f"impl: {path.name} has no '{function}'; {suggestion(function, defined)}")


def missing_compiler(path: Path) -> str | None:
    """Why the file cannot be built on this machine. The search is `torch.utils.cpp_extension`'s."""
    if path.suffix == ".cu":
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        if home and not Path(home, "bin", "nvcc").exists():
            return f"{path}: building it needs nvcc, and there is none in {Path(home, 'bin')}; correct CUDA_HOME"
        if not (home or shutil.which("nvcc") or Path("/usr/local/cuda/bin/nvcc").exists()):
            return f"{path}: building it needs nvcc, which is not on PATH; install the CUDA toolkit, or set CUDA_HOME"
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler.split()[0]):
        return f"{path}: building it needs a C++ compiler, and {compiler} is not on PATH; install one, or set CXX"
    return None
