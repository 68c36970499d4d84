"""Runs one task in a child, relays its messages, holds it to its time limit, and leaves none of its processes behind.

The child announces each phase and waits for an answer. In the foreground that answer is the parent's. A task that
starts in the background is answered at once, until it announces WAITING.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

from runner.errors import UsageError, one_line
from runner.execute import processes
from runner.execute.case_log import CappedLog
from runner.execute.tasks import OPENING, WAITING, perform

Message = tuple[str, Any]


def _child(request: dict[str, Any], pipe: Connection, output: int) -> NoReturn:
    def announce(phase: str) -> Any:
        pipe.send(("phase", phase))
        return pipe.recv()

    try:
        os.setsid()
        processes.follow_parent(signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with contextlib.suppress(OSError):  # if memory runs out, the kernel should pick this process
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.dup2(output, 1)
        os.dup2(output, 2)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        try:
            reply = "result", perform(request["task"], request["arguments"], announce)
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


class _Watch:
    def __init__(self, request: dict[str, Any], child: int, pipe: Connection, parent: Connection) -> None:
        self.timeout, self.child, self.pipe, self.parent = request["timeout"], child, pipe, parent
        self.in_background = request["task"] == "ahead"
        self.phase = OPENING
        self.spent = 0.0  # seconds, less those in which it was paused or waited for the parent
        self.is_waiting = self.is_paused = self.is_to_pause = False

    def until_done(self, output: int, log: CappedLog) -> Message:
        watched: list[Any] = [self.pipe, self.parent, output]
        last = time.monotonic()
        while self.spent < self.timeout:
            ready = wait(watched, 0.05 if self.pipe in watched else 0.002)
            now = time.monotonic()
            self.spent, last = self.spent + (now - last) * (not (self.is_paused or self.is_waiting)), now
            if output in ready:
                log.write(data := os.read(output, 2**16))
                if not data:
                    watched.remove(output)
            if self.parent in ready:
                self._obey(*self.parent.recv())
            if self.pipe in ready:
                try:
                    kind, value = self.pipe.recv()
                except (EOFError, OSError):
                    watched.remove(self.pipe)
                    continue
                if kind != "phase":
                    return kind, value
                self._relay(value)
            elif (ended := os.waitpid(self.child, os.WNOHANG))[0]:
                has_replied = self.pipe in watched and self.pipe.poll() and ended[1] == 0
                return self.pipe.recv() if has_replied else ("crash", processes.cause_of_death(ended[1]))
            if self.is_to_pause and self.phase != OPENING:
                processes.signal_descendants(signal.SIGSTOP)
                self.is_to_pause, self.is_paused = False, True
                self.parent.send(("paused", None))
        os.kill(self.child, signal.SIGUSR1)  # it writes where it is stuck to its log
        ends = time.monotonic() + 0.1
        while output in watched and wait([output], max(ends - time.monotonic(), 0)) and time.monotonic() < ends:
            log.write(os.read(output, 2**16))
        return "timeout", f"not done after {self.timeout:g} s"

    def _relay(self, phase: str) -> None:
        self.phase = phase
        self.parent.send(("phase", (phase, self.spent)))
        if self.in_background and phase != WAITING:
            self._obey("answer", None)
        else:
            self.in_background, self.is_waiting = False, True

    def _obey(self, order: str, value: Any) -> None:
        if order == "answer":
            self.is_waiting = False
            with contextlib.suppress(OSError):  # its death shows next
                self.pipe.send(value)
        elif order == "pause":
            self.is_to_pause = True
        elif order == "resume":
            processes.signal_descendants(signal.SIGCONT)
            self.is_paused = False
        else:
            raise EOFError


def supervise(request: dict[str, Any], parent: Connection) -> NoReturn:
    try:
        processes.adopt_orphans()
        processes.follow_parent(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        ours, theirs = Pipe()
        output, writer = os.pipe()
        if (child := os.fork()) == 0:
            parent.close()
            ours.close()
            _child(request, theirs, writer)
        theirs.close()
        os.close(writer)
        log = CappedLog(request["log"])
        try:
            reply = _Watch(request, child, ours, parent).until_done(output, log)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            processes.end_children()
            while wait([output], 0) and (data := os.read(output, 2**16)):
                log.write(data)
            log.close()
        parent.send(reply)
    finally:
        os._exit(0)
