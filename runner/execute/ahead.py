"""Compiling cases ahead of their turns, side by side, each in the process that will then measure it.

All of them are paused while a case has the device, from the end of its oracle to its last sample.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait

import psutil

from runner.execute.isolation import Task
from runner.execute.support import is_interpreted
from runner.plan.case import Case
from runner.plan.trees import Tree

HOST_BYTES = 3 * 2**30  # that one compiling process may need
CONTEXT_BYTES = 2**30  # of the GPU, for a process that has opened it
INPUT_COPIES = 3  # as drawn, as stored, and as the function sees them
GPU_SHARE = 0.45  # of its memory, for all that compile at once


def worker_count(wanted: int | str) -> int:
    if isinstance(wanted, int):
        return wanted
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, psutil.virtual_memory().available // HOST_BYTES, 16), 1)


def compilers_that_fit(wanted: int | str, facts: Tree, size: float | None) -> int:
    """How many processes may each hold a case's tensors, of `size` bytes, on the device that `facts` describes."""
    if facts.get("exclusive"):
        return 0
    room = GPU_SHARE * facts.get("gpu_bytes", psutil.virtual_memory().available)
    each = CONTEXT_BYTES * (facts["device"] == "cuda") + INPUT_COPIES * (size or 1)
    return min(worker_count(wanted), int(room // each))


def compiles_ahead(backend: Tree) -> bool:
    return bool(backend.get("compile_ahead")) and not is_interpreted(backend)


@dataclass
class Head:
    """A case's head start."""

    case: Case
    backends: list[Tree]  # its own, and its baseline
    task: Task

    def packages(self, compiled: bool) -> set[str]:
        return {name for node in self.backends if compiles_ahead(node) == compiled for name in node["requires"]}


class CompileAhead:
    def __init__(
        self, workers: int, gpu_bytes: float, backends: Callable[[Case], list[Tree]], start: Callable[[Case], Task]
    ) -> None:
        """`backends` gives those of a case that have anything to do ahead, and `start` begins that work."""
        self.workers, self.room, self._backends, self._start = workers, GPU_SHARE * gpu_bytes, backends, start
        self._heads: dict[str, Head] = {}

    def in_ready_order(self, cases: Sequence[Case], report: Callable[[list[Case]], None]) -> Iterator[Case]:
        """Each case once it can run without waiting for a compiler. `report` is told what is being waited for."""
        waiting = {case.id: case for case in cases}
        early = {case.id: found for case in cases if self.workers and (found := self._backends(case))}
        while waiting:
            self._listen(0)
            while early and self._has_room(case := waiting[next(iter(early))]):
                self._heads[case.id] = Head(case, early.pop(case.id), self._start(case))
            if name := next((name for name in waiting if name not in early and self._is_ready(name)), None):
                yield waiting.pop(name)
            else:
                report([head.case for head in self._busy()])
                self._listen(1)

    def _busy(self) -> list[Head]:
        return [head for head in self._heads.values() if head.task.is_busy]

    def _has_room(self, case: Case) -> bool:
        drawn = sum(other.size or 0 for other in [case, *(head.case for head in self._busy())])
        needed = CONTEXT_BYTES * (len(self._heads) + 1) + INPUT_COPIES * drawn
        return not self._heads or (len(self._heads) < self.workers and needed <= self.room)

    def _is_ready(self, name: str) -> bool:
        """A case that has yet to compile with some package could wait for a lock that a paused compiler holds."""
        if not (head := self._heads.get(name)):
            return True
        in_use = {package for other in self._busy() for package in other.packages(compiled=True)}
        needed = head.packages(compiled=False) | (head.packages(compiled=True) if head.task.outcome else set())
        return not head.task.is_busy and not needed & in_use

    def _listen(self, patience: float) -> None:
        while tasks := {head.task.connection: head.task for head in self._heads.values() if not head.task.outcome}:
            if not (ready := wait(list(tasks), patience)):
                return
            for connection in ready:
                tasks[connection].receive()  # type: ignore[index]
            patience = 0

    def take(self, case: Case) -> Task | None:
        """The process that waits to run this case, or has used up its time. After any other fault it starts anew."""
        head = self._heads.pop(case.id, None)
        if head and (head.task.outcome is None or head.task.outcome.kind == "timeout"):
            return head.task
        return None

    def pause(self) -> int:
        """Gives the number of processes that still have the device open."""
        tasks = [head.task for head in self._busy() if not head.task.is_paused]
        for task in tasks:
            task.order("pause")
        for task in tasks:
            while not (task.is_paused or task.outcome):
                task.receive()
        return sum(head.task.outcome is None for head in self._heads.values())

    def resume(self) -> None:
        for task in (head.task for head in self._heads.values() if head.task.is_paused):
            task.order("resume")
            task.is_paused = False

    def abandon(self) -> bool:
        """End every head start, to free its memory. Gives whether there was one."""
        heads, self._heads = self._heads, {}
        for head in heads.values():
            head.task.order("stop")
        for head in heads.values():
            while not head.task.outcome:
                head.task.receive()
        return bool(heads)
