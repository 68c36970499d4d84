"""A helper process that runs one of this package's modules and talks over a socket."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Helper:
    def __init__(self, module: str, environ: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        # -P keeps the working directory off the path, where a user's triton.py or wandb/ would hide the package.
        find_runner = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import runner; del sys.path[0]"
        start = f"{find_runner}; from {module} import main; main()"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", start, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[theirs.fileno()],
            env=os.environ | dict(environ or {}),
            start_new_session=True,
        )
        theirs.close()
        self._socket = ours
        self.connection = Connection(os.dup(ours.fileno()))

    def has_ended(self) -> bool:
        """A process's sockets close a moment before it can be waited for."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        return self.process.returncode is not None

    def last_words(self) -> str:
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else "it was killed"

    def close(self, patience: float) -> None:
        """Hang up, which tells it to finish, and end it if it takes too long. Safe from any thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self._socket.close()
