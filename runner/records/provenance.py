"""What a result depends on: source files, installed packages and the commit."""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[1]
INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
MEASURING = ("measure", "checking", "timing", "edges", "tuning", "profiling")
NATIVE = (".cu", ".cuh", ".cpp", ".cc", ".h", ".hpp")
NOTABLE = re.compile(
    r"kernel_runner|triton|tilelang|mamba_ssm|flash.*|nvidia_cutlass_dsl|fastvideo_kernel|quack_kernels"
)
TRITON_HELPERS = ("cuda_utils.", "__triton_launcher.")  # modules that Triton builds into its cache on first use
CHANGED = "changed while the case ran"  # in place of a digest, which no file has
_dependencies: dict[str, str | None] = {}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_digest(path: str | Path) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return None


@functools.cache
def harness_digest() -> str:
    """The code that takes every measurement."""
    files = (path for folder in MEASURING for path in sorted(PACKAGE.glob(f"{folder}/**/*.py")))
    return digest([file_digest(path) for path in files])


@functools.cache
def packages() -> dict[str, str]:
    """Name and version of everything importable, from folder names alone: reading metadata takes far longer."""
    found: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in os.listdir(folder):
            if match := re.fullmatch(r"(.+?)-(.+)\.dist-info", entry):
                found.setdefault(match[1].lower(), match[2])
    return found


def notable_versions() -> dict[str, str]:
    return {name: version for name, version in sorted(packages().items()) if NOTABLE.fullmatch(name)}


def depends_on(path: str | Path) -> None:
    """Call this before reading a file that is no Python module, so that an edit to it reruns the case."""
    _dependencies.setdefault(os.path.abspath(path), file_digest(path))


def loaded_sources(since: float) -> dict[str, str | None]:
    """Digests of the loaded files that no package version stands for, and of native sources beside them.

    A file written after `since`, when this process began, may no longer hold what was loaded.
    """
    files = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not os.path.isabs(file):
            continue
        top = name.partition(".")[0]
        ours = name.startswith(("runner.kernels.", "runner.references."))
        if ours or not (
            top in ("runner", "__main__", "__mp_main__") or file.startswith(INSTALLED) or _is_distributed(file)
        ):
            files.add(Path(file))
    for folder in {file.parent for file in files if file.parent.is_dir()}:
        files.update(path for path in folder.iterdir() if path.suffix in NATIVE)
    return {str(file): _digest_as_of(file, since) for file in sorted(files) if file.exists()} | _dependencies


def are_unchanged(sources: dict[str, str | None]) -> bool:
    """Whether the files of `loaded_sources` still have those digests. A compiler's cache may come and go."""
    written = (path for path in sources if not Path(path).name.startswith(TRITON_HELPERS))
    return all(file_digest(path) == sources[path] for path in written)


def _digest_as_of(file: Path, since: float) -> str | None:
    found = file_digest(file)
    return CHANGED if file.stat().st_ctime >= since else found


def _is_distributed(file: str) -> bool:
    return "-packages/" in file or "/torchinductor_" in file or file.startswith(_install_folders())


@functools.cache
def _install_folders() -> tuple[str, ...]:
    """Folders on the path that pip has installed into, as with --target."""
    folders = (folder for folder in sys.path if os.path.isdir(folder))
    return tuple(f"{folder}/" for folder in folders if any(e.endswith(".dist-info") for e in os.listdir(folder)))


def commit() -> dict[str, str | bool | None]:
    """Of the repository around the working directory."""

    def git(*arguments: str) -> str | None:
        try:
            return subprocess.run(
                ["git", *arguments], capture_output=True, text=True, check=True, timeout=10
            ).stdout.strip()
        except (OSError, subprocess.SubprocessError):
            return None

    head = git("rev-parse", "HEAD")
    return {
        "commit": head,
        "dirty": bool(git("status", "--porcelain", "--untracked-files=no")) if head else None,
    }
