"""torch's profiler, without the lines that it writes to stderr each time it starts and stops."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from torch.autograd import profiler

CHATTER = (b"USDT:", b"STAGE:")


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """Kineto writes to the file descriptor, and reads its log level only once. Its real warnings are passed on."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not line.startswith(CHATTER))


@contextlib.contextmanager
def profiled(**options: Any) -> Iterator[Any]:
    """A session of `torch.autograd.profiler.profile`. Its events are in `kineto_results` once it has ended."""
    with _without_chatter():
        session = profiler.profile(use_kineto=True, **options).__enter__()
    try:
        yield session
    finally:
        with _without_chatter():
            session.__exit__(None, None, None)
