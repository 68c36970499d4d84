"""What a result depends on: source files, installed packages and the commit."""

import functools
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from runner.plan.case import digest

PACKAGE = Path(__file__).parents[1]
INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
NATIVE = (".cu", ".cuh", ".cpp", ".cc", ".h", ".hpp")
NOTABLE = re.compile(
    r"kernel_runner|triton|tilelang|mamba_ssm|flash.*|nvidia_cutlass_dsl|fastvideo_kernel|quack_kernels"
)


def file_digest(path: str | Path) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    except OSError:
        return None


@functools.cache
def harness_digest() -> str:
    """The code that takes every measurement."""
    files = (path for folder in ("measure", "checking", "timing") for path in sorted(PACKAGE.glob(f"{folder}/**/*.py")))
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


def loaded_sources() -> dict[str, str | None]:
    """Digests of the loaded files that no package version stands for, and of native sources beside them."""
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
    return {str(file): found for file in sorted(files) if (found := file_digest(file))}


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
