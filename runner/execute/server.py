"""The fork server. It imports torch once, never touches CUDA, and forks a child for each task.

It has a session of its own, so it outlives a killed parent for just long enough to end the child's processes.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

from runner.errors import UsageError, one_line
from runner.execute.tasks import perform

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _child(request: dict[str, Any], pipe: Connection) -> NoReturn:
    try:
        os.setsid()
        _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with contextlib.suppress(OSError):  # if memory runs out, the kernel should pick this process
            Path("/proc/self/oom_score_adj").write_text("1000")
        with contextlib.suppress(OSError):
            log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.dup2(log, 1)
            os.dup2(log, 2)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        try:
            reply = (
                "result",
                perform(request["task"], request["arguments"], lambda name: pipe.send(("phase", name))),
            )
        except UsageError as error:
            reply = "usage", str(error)
        except SystemExit as error:
            traceback.print_exc()
            reply = "crash", f"called exit({error.code!r}) before it was done"
        except BaseException as error:
            traceback.print_exc()
            reply = "error", one_line(error)
        pipe.send(reply)
    finally:
        os._exit(0)


def _end_descendants(child: int) -> None:
    """The child's process group, then whatever left that group and was handed to this process."""
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    while True:
        try:
            orphans = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        except OSError:
            orphans = []
        for orphan in map(int, orphans):
            with contextlib.suppress(OSError):
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)
        if not orphans:
            return


def _death(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code == -signal.SIGKILL:
        return "killed by SIGKILL (out of host memory?)"
    return (
        f"killed by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with code {code} before it was done"
    )


def _supervise(child: int, pipe: Connection, parent: Connection, timeout: float) -> tuple[str, Any]:
    deadline = time.monotonic() + timeout
    watched = [pipe, parent]
    while time.monotonic() < deadline:
        ready = wait(watched, 0.05 if pipe in watched else 0.002)
        if parent in ready:  # it says nothing during a task, so it has gone
            raise EOFError
        if pipe in ready:
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                watched.remove(pipe)
                continue
            if message[0] != "phase":
                return message
            parent.send(message)
            continue
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return pipe.recv() if pipe in watched and pipe.poll() and status == 0 else ("crash", _death(status))
    os.kill(child, signal.SIGUSR1)  # it writes where it is stuck to its log
    time.sleep(0.1)
    return "timeout", f"not done after {timeout:g} s"


def serve(parent: Connection) -> None:
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # SLURM's warning is meant for the parent
    for name in ("job", "preflight"):
        importlib.import_module(f"runner.measure.{name}")
    gc.freeze()  # a collection in a child would otherwise copy every page that holds an object
    while True:
        request = parent.recv()
        if request["task"] == "case" and request["arguments"]["config"]["mode"] == "bwd":
            importlib.import_module("torch.fx.experimental.symbolic_shapes")  # autograd's first use: seconds
        ours, theirs = Pipe(duplex=False)
        child = os.fork()
        if child == 0:
            parent.close()
            ours.close()
            _child(request, theirs)
        theirs.close()
        try:
            reply = _supervise(child, ours, parent, request["timeout"])
        finally:
            with contextlib.suppress(OSError):
                if os.waitpid(child, os.WNOHANG)[0] == 0:
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)
            _end_descendants(child)
            ours.close()
        parent.send(reply)


def main() -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        connection = Connection(int(sys.argv[1]))
        os.set_inheritable(connection.fileno(), False)
        serve(connection)
    os._exit(0)  # unloading torch takes a good part of a second
