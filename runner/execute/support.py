"""Whether a backend or a timer can run on a device, decided without importing either."""

import importlib.machinery
import importlib.util
import os
from collections.abc import Iterator, Sequence
from functools import cache

from runner.errors import UsageError, unknown
from runner.plan.schema import CHOICES
from runner.plan.trees import Tree

COMPILE_WITH_NVCC = {"tilelang": "TileLang", "flashinfer": "FlashInfer"}
FIRST_SM_WITH_FP8 = 89


@cache
def _is_installed(module: str, search_path: tuple[str, ...]) -> bool:
    top, *inner = module.split(".")
    spec = importlib.util.find_spec(top) or importlib.machinery.PathFinder.find_spec(top, list(search_path))
    for name in inner:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
    return spec is not None


def is_interpreted(backend: Tree) -> bool:
    return os.environ.get(backend["interpreter"] or "", "0").lower() in ("1", "true", "on", "yes")


def _device_faults(backend: Tree, dtype: str | None, facts: Tree) -> Iterator[str]:
    if facts["device"] not in backend["devices"] and not is_interpreted(backend):
        hint = f" (or {backend['interpreter']}=1)" if backend["interpreter"] else ""
        yield f"needs a CUDA GPU{hint}" if facts["device"] == "cpu" else "needs device=cpu"
    elif facts["device"] == "cuda" and facts.get("hip"):  # ROCm reports capabilities too, and 9.x is no Hopper there
        if backend["min_sm"] or backend["max_sm"]:
            yield f"needs an NVIDIA GPU, and this is an AMD one under ROCm {facts['hip']}"
    elif sm := facts["sm"]:
        if sm < (backend["min_sm"] or sm):
            yield f"needs sm_{backend['min_sm']} or newer, and this GPU is sm_{sm}"
        elif dtype == "fp8" and sm < FIRST_SM_WITH_FP8 and "triton" in backend["requires"]:
            yield f"Triton's fp8 needs sm_{FIRST_SM_WITH_FP8} or newer, and this GPU is sm_{sm}"
        if sm > (backend["max_sm"] or sm):
            yield f"needs sm_{backend['max_sm']} or older, and this GPU is sm_{sm}"


def _missing_software(backend: Tree, facts: Tree, search_path: tuple[str, ...]) -> Iterator[str]:
    compilers = [COMPILE_WITH_NVCC[name] for name in backend["requires"] if name in COMPILE_WITH_NVCC]
    if missing := [name for name in backend["requires"] if not _is_installed(name, search_path)]:
        yield f"{missing[0]} is not installed: {backend['install'] or f'pip install {missing[0]}'}"
    elif compilers and facts["device"] == "cuda" and not facts.get("nvcc", True):
        yield f"{compilers[0]} compiles with nvcc, and there is none: install the CUDA toolkit, or set CUDA_HOME"


def why_unsupported(backend: Tree, dtype: str | None, facts: Tree, search_path: Sequence[str] = ()) -> str | None:
    """Every reason why this backend cannot run on the device that `facts` describes, or None if it can."""
    if backend.get("missing"):
        return backend["missing"]
    reasons = list(_device_faults(backend, dtype, facts))
    if dtype and backend["dtypes"] and dtype not in backend["dtypes"]:
        reasons.append(f"takes {', '.join(backend['dtypes'])}, not {dtype}")
    reasons += _missing_software(backend, facts, tuple(search_path))
    return "; ".join(reasons) or None


def choose_timer(name: str, device: str, mode: str) -> str:
    """`auto` goes by the device alone. No timer ever stands in for another."""
    if name not in CHOICES["timer"]:
        raise unknown("timer", name, CHOICES["timer"])
    if name == "auto":
        return "cupti" if device == "cuda" else "wall"
    if device != "cuda" and name not in ("wall", "none"):
        raise UsageError(f"timer={name} needs a CUDA device; on a CPU, ask for timer=wall")
    if name in ("graph", "sustained") and mode == "bwd":
        raise UsageError(f"timer={name} cannot time mode=bwd; ask for timer=cupti, or for mode=fwdbwd")
    return name
