"""From a failing edge to the smallest shape, and the fewest other changes, that still fail."""

import time

from runner.edges.attempt import Finding, Request
from runner.edges.changes import Changes, sizes_of
from runner.edges.workers import Workers

LADDER = (*range(1, 9), *(2**power + extra for power in range(3, 24) for extra in (1, 2**power)))  # 9, 16, 17, 32, …


class Shrinker:
    def __init__(self, workers: Workers, failure: Finding, seconds: float) -> None:
        self.workers, self.failure = workers, failure
        self.deadline = time.monotonic() + seconds
        self._tried: list[Changes] = []
        self.is_complete = False

    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def run(self) -> Finding:
        """One dimension may hold another up, so they are gone through until none shrinks."""
        for key in [key for key in self.failure.changes if not key.startswith("shape.")]:
            self._take_first([{other: x for other, x in self.failure.changes.items() if other != key}])
        before = None
        while before != self.failure.changes:
            before = self.failure.changes
            for name in sizes_of(self.workers.config):
                self._shrink(name)
        self.is_complete = self.has_time()
        return self.failure

    def _size(self, name: str) -> int:
        return self.failure.changes.get(f"shape.{name}", self.workers.config["shape"][name])

    def _shrink(self, name: str) -> None:
        def at(size: int) -> Changes:
            return self.failure.changes | {f"shape.{name}": size}

        self._take_first([at(size) for size in LADDER if size < self._size(name)])
        passes = max((size for size in LADDER if size < self._size(name)), default=self._size(name))
        while self._size(name) - passes > 1:
            middle = (passes + self._size(name)) // 2
            passes = passes if self._take_first([at(middle)]) else middle

    def _take_first(self, candidates: list[Changes]) -> bool:
        """Go on from the first candidate that fails in the same way, if any does."""
        candidates = [changes for changes in candidates if changes not in self._tried]
        failing: dict[int, Finding] = {}
        requests = [Request([changes], may_be_large=True) for changes in candidates] if self.has_time() else []
        for number, finding in self.workers.run(requests, lambda: self.has_time() and not failing):
            self._tried.append(candidates[number])
            if finding.status == self.failure.status and finding.fields.get("phase") != "reference":
                failing[number] = finding
        self.failure = failing[min(failing)] if failing else self.failure
        return bool(failing)
