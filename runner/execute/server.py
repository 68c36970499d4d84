"""The fork server. It imports torch once, never touches CUDA, and forks a supervisor for each task.

It has a session of its own, so it outlives a killed parent for just long enough to end the tasks' processes.
"""

import contextlib
import gc
import importlib
import os
import signal
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from runner.execute import processes
from runner.execute.supervisor import supervise
from runner.execute.tasks import slow_imports


def _serve(control: Connection, supervisors: set[int]) -> None:
    gc.disable()  # importing torch makes many objects and little garbage
    for name in ("job", "preflight", "ahead"):
        importlib.import_module(f"runner.measure.{name}")
    gc.freeze()
    gc.enable()
    while True:
        if control.poll(0.05):
            with Connection(recv_handle(control)) as parent, contextlib.suppress(EOFError, ConnectionError):
                request = parent.recv()
                for name in slow_imports(request["arguments"].get("config")):
                    importlib.import_module(name)
                gc.freeze()  # a collection in a child would otherwise copy every page that holds an object
                if (supervisor := os.fork()) == 0:
                    control.close()
                    supervise(request, parent)
                supervisors.add(supervisor)
        for supervisor in list(supervisors):
            ended, status = os.waitpid(supervisor, os.WNOHANG)
            if ended:
                supervisors.remove(supervisor)
            if status:  # it was killed, so its task's processes have been handed to this one
                processes.end_children(spare=supervisors)


def main() -> None:
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # SLURM's warning is meant for the parent
    control = Connection(int(sys.argv[1]))
    os.set_inheritable(control.fileno(), False)
    with contextlib.suppress(EOFError, ConnectionError, SystemExit):
        _serve(control, set())
    processes.end_children()
    os._exit(0)  # unloading torch takes a good part of a second
