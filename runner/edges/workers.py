"""Running edges side by side in forked processes, so that they compile at once and a crash costs one edge."""

import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection, wait

import torch

from runner.edges.attempt import SKIPPED, Finding, Request, attempt
from runner.edges.changes import Changes, words
from runner.execute.processes import Fork, cause_of_death
from runner.measure.device import cap_host_memory, choose_device, is_sound
from runner.plan.trees import Tree
from runner.records.provenance import loaded_sources

MOST_WORKERS = 8  # on a GPU, each has a context of its own
LEAST_PATIENCE_S = 45


def _serve(config: Tree, pipe: Connection, started: float) -> None:
    torch.set_num_threads(1)
    if config["device"] == "cpu":
        cap_host_memory()
    while True:
        finding = attempt(config, pipe.recv(), lambda changes, phase: pipe.send((changes, phase)))
        finding = replace(finding, fields=finding.fields | {"sources": loaded_sources(started)})
        pipe.send((finding, is_sound(choose_device(config["device"]))))


class _Worker(Fork):
    def __init__(self, config: Tree, started: float) -> None:
        super().__init__(lambda pipe: _serve(config, pipe, started))
        self.number, self.since = -1, 0.0
        self.changes: Changes = {}
        self.phase = "start"

    def give(self, number: int, request: Request) -> None:
        self.number, self.since, self.changes, self.phase = number, time.monotonic(), request.alternatives[0], "start"
        self.send(request)


class Workers:
    """Without isolation, or once CUDA has started here, the edges run one by one in this process."""

    def __init__(self, config: Tree, announce: Callable[[str], None], isolated: bool) -> None:
        self.config, self.announce, self.started = config, announce, time.time()
        self.forks = isolated and not torch.cuda.is_initialized()
        self.count = min(len(os.sched_getaffinity(0)), MOST_WORKERS) if self.forks else 1
        self.sources: dict[str, str | None] = {}
        self._patience = math.inf  # the first edge has the whole case's time limit, and sets that of the others
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []

    def close(self) -> None:
        """The next edge starts in a process that has run no other."""
        for worker in (*self._idle, *self._busy):
            worker.end()
        self._idle, self._busy = [], []

    def run(self, requests: list[Request], may_start: Callable[[], bool]) -> Iterator[tuple[int, Finding]]:
        """Each request's number with its finding, as they finish. After the first, `may_start` decides on each."""
        waiting = list(enumerate(requests))[::-1]
        while waiting or self._busy:
            if waiting and len(waiting) < len(requests) and not may_start():
                waiting.clear()
            elif waiting and not self.forks:
                number, request = waiting.pop()
                yield number, attempt(self.config, request, lambda changes, _: self._announce(changes))
            elif waiting and len(self._busy) < self.count:
                self._busy.append(self._idle.pop() if self._idle else _Worker(self.config, self.started))
                self._busy[-1].give(*waiting.pop())
            else:
                yield from self._collect()

    def _announce(self, changes: Changes) -> None:
        self.announce(f"edge {' '.join(words(self.config, changes)) or 'as given'}")

    def _collect(self) -> Iterator[tuple[int, Finding]]:
        ready = wait([worker.pipe for worker in self._busy], 1)
        if not ready:
            self._announce(self._busy[0].changes)
        for worker in list(self._busy):
            seconds = time.monotonic() - worker.since
            if worker.pipe in ready:
                finding = self._receive(worker)
            elif seconds > self._patience * (10 if worker.is_compiling() else 1):
                worker.end()
                finding = self._lost(worker, "timeout", f"not done after {seconds:.0f} s")
            else:
                continue
            if finding:
                self._busy.remove(worker)
                if worker.number == 0 and math.isinf(self._patience):
                    self._patience = min(max(LEAST_PATIENCE_S, 10 * seconds), self.config["timeout"] / 2)
                self.sources |= finding.fields.pop("sources", {})
                yield worker.number, finding

    def _receive(self, worker: _Worker) -> Finding | None:
        try:
            first, second = worker.pipe.recv()
        except (EOFError, OSError):
            return self._lost(worker, "crash", cause_of_death(os.waitpid(worker.pid, 0)[1]))
        if not isinstance(first, Finding):
            worker.changes, worker.phase = first, second
            return None
        if second:
            self._idle.append(worker)
        else:
            worker.end()
        return first

    def _lost(self, worker: _Worker, status: str, reason: str) -> Finding:
        status = SKIPPED if worker.phase == "reference" and worker.changes else status
        return Finding(status, f"{worker.phase}: {reason}", worker.changes, {"phase": worker.phase})
