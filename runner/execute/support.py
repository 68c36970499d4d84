"""Whether a backend or a timer can run on a device, decided without importing either."""

import importlib.machinery
import importlib.util
import os
from collections.abc import Sequence
from functools import cache

from runner.errors import UsageError, unknown
from runner.plan.schema import CHOICES
from runner.plan.trees import Tree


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


def why_unsupported(backend: Tree, dtype: str | None, facts: Tree, search_path: Sequence[str] = ()) -> str | None:
    reasons = []
    if facts["device"] not in backend["devices"] and not is_interpreted(backend):
        hint = f" (or {backend['interpreter']}=1)" if backend["interpreter"] else ""
        reasons.append(f"needs a CUDA GPU{hint}" if facts["device"] == "cpu" else "needs device=cpu")
    elif sm := facts["sm"]:
        if sm < (backend["min_sm"] or sm):
            reasons.append(f"needs sm_{backend['min_sm']} or newer, and this GPU is sm_{sm}")
        if sm > (backend["max_sm"] or sm):
            reasons.append(f"needs sm_{backend['max_sm']} or older, and this GPU is sm_{sm}")
    if dtype and backend["dtypes"] and dtype not in backend["dtypes"]:
        reasons.append(f"takes {', '.join(backend['dtypes'])}, not {dtype}")
    if missing := [name for name in backend["requires"] if not _is_installed(name, tuple(search_path))]:
        reasons.append(f"{missing[0]} is not installed: {backend['install'] or f'pip install {missing[0]}'}")
    return "; ".join(reasons) or None


def choose_timer(name: str, device: str, mode: str) -> str:
    """`auto` goes by the device alone. No timer ever stands in for another."""
    if name not in CHOICES["timer"]:
        raise unknown("timer", name, CHOICES["timer"])
    if name == "auto":
        return "cupti" if device == "cuda" else "wall"
    if device != "cuda" and name not in ("wall", "none"):
        raise UsageError(f"timer={name} needs a CUDA device; on a CPU, ask for timer=wall")
    if name == "graph" and mode == "bwd":
        raise UsageError("timer=graph cannot time mode=bwd; ask for timer=cupti")
    return name
