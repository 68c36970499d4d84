"""Compiled kernels, kept between processes."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path


def cached(key: object, suffix: str, build: Callable[[], bytes]) -> bytes:
    """The `repr` of `key` must hold everything that the result depends on."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:24] + suffix
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernel-runner", name)
    if path.exists():
        return path.read_bytes()
    built = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(built)
        partial.replace(path)
    except OSError:  # without a cache, the next process compiles again
        pass
    return built
