"""torch's profiler, without the lines that it writes to stderr each time it starts and stops."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from torch.autograd import profiler

CHATTER = re.compile(rb"^(USDT|STAGE):|Memory block of unknown size was allocated")


@contextlib.contextmanager
def without_chatter() -> Iterator[None]:
    """Kineto writes to the file descriptor, and reads its log level only once. Its real warnings are passed on."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not CHATTER.search(line))


@contextlib.contextmanager
def profiled(**options: Any) -> Iterator[Any]:
    """A session of `torch.autograd.profiler.profile`. Its events are in `kineto_results` once it has ended."""
    with without_chatter():
        session = profiler.profile(use_kineto=True, **options).__enter__()
    try:
        yield session
    finally:
        with without_chatter():
            session.__exit__(None, None, None)
