"""A search's processes: several that compile candidates side by side, and one judge that holds the oracle.

A crash or a hang costs one candidate. The compilers are paused while the judge takes samples.
"""

import math
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from runner.execute import processes
from runner.plan.trees import Tree
from runner.tuning.candidates import TIMING, compile_candidates, judge_candidates
from runner.tuning.journal import Fields, Knobs

LEAST_PATIENCE_S = 45
OVERTIME_S = 2  # that the judge may take to finish a candidate, once the search is over


class Unsolved(Exception):
    """The oracle failed, or the finals did, so that no candidate can be judged."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields


class _Member(processes.Fork):
    def __init__(self, serve: Callable[[Connection], None], is_busy: bool = False) -> None:
        super().__init__(serve)
        self.is_busy, self.since = is_busy, time.monotonic()
        self.knobs: Knobs | None = None

    def give(self, knobs: Knobs | None, request: Any) -> None:
        self.knobs, self.is_busy, self.since = knobs, True, time.monotonic()
        self.send(request)


class Crew:
    def __init__(self, config: Tree, stem: str, compilers: int) -> None:
        self._config, self._stem, self._size = config, stem, compilers
        self._judge: _Member | None = None
        self._compilers: list[_Member] = []
        self._compiled: list[Knobs] = []
        self._longest_s = 0.0  # that a candidate has taken, of those that ended well
        self.best_us = math.inf
        self.stragglers: list[Knobs] = []  # cut off by the deadline, after ten times as long as any other took

    def close(self) -> None:
        for member in self._members():
            self._dismiss(member)

    def _members(self) -> list[_Member]:
        return [*filter(None, [self._judge]), *self._compilers]

    def _dismiss(self, member: _Member) -> int:
        """Gives its wait status."""
        self._compilers = [other for other in self._compilers if other is not member]
        if member is self._judge:
            self._judge = None
            self._signal_compilers(signal.SIGCONT)
        return member.end()

    def _signal_compilers(self, number: signal.Signals) -> None:
        processes.signal_descendants(number, spare=[self._judge.pid] if self._judge else [])

    def _hire_judge(self) -> _Member:
        self._judge = self._judge or _Member(partial(judge_candidates, self._config, self._stem), is_busy=True)
        return self._judge

    def screen(self, ask: Callable[[], Knobs | None], deadline: float) -> Iterator[tuple[Knobs, Fields]]:
        """Each candidate that `ask` gives with its fields, as they finish, until the deadline."""
        while time.monotonic() < deadline:
            self._hand_out(ask)
            if not any(member.is_busy for member in self._members()):
                break
            yield from self._collect(deadline)
        for member in self._members():
            if member.is_busy and member.knobs and 0 < 10 * self._longest_s < time.monotonic() - member.since:
                self.stragglers.append(member.knobs)
        for member in self._compilers:
            self._dismiss(member)
        while (judge := self._judge) and judge.is_busy:
            if time.monotonic() > deadline + OVERTIME_S:
                self._dismiss(judge)
            else:
                yield from self._collect(deadline + OVERTIME_S)

    def _hand_out(self, ask: Callable[[], Knobs | None]) -> None:
        if not (judge := self._hire_judge()).is_busy:
            knobs = self._compiled.pop(0) if self._compiled else None if self._size else ask()
            if knobs is not None:
                judge.give(knobs, ("screen", knobs, self.best_us))
        # Candidates that wait for the judge were chosen on old knowledge, so there should be few.
        while len(self._compiled) < self._size > sum(member.is_busy for member in self._compilers):
            if (knobs := ask()) is None:
                break
            if all(member.is_busy for member in self._compilers):
                self._compilers.append(_Member(partial(compile_candidates, self._config)))
            next(member for member in self._compilers if not member.is_busy).give(knobs, knobs)

    def _collect(self, until: float) -> Iterator[tuple[Knobs, Fields]]:
        busy = [member for member in self._members() if member.is_busy]
        ready = wait([member.pipe for member in busy], min(1, max(until - time.monotonic(), 0)))
        for member in busy:
            is_judge, fields = member is self._judge, self._answer(member, member.pipe in ready)
            if fields is None:
                continue
            if member.knobs is None:  # the judge has solved the case, or has failed to
                if fields:
                    raise Unsolved(fields)
            elif is_judge or fields:
                if fields["status"] == "pass":
                    self.best_us = min(self.best_us, fields["latency_us"])
                yield member.knobs, fields
            else:
                self._compiled.append(member.knobs)

    def _is_overdue(self, member: _Member, seconds: float) -> bool:
        is_odd = member.knobs is not None and self._longest_s and seconds > max(LEAST_PATIENCE_S, 10 * self._longest_s)
        return seconds > self._config["space"]["timeout"] or bool(is_odd and not member.is_compiling())

    def _answer(self, member: _Member, has_spoken: bool) -> Any:
        """What a busy member has found, or None if it is still at work."""
        seconds = time.monotonic() - member.since
        phase = "reference" if member.knobs is None else "check" if member is self._judge else "setup"
        if not has_spoken:
            if not self._is_overdue(member, seconds):
                return None
            self._dismiss(member)
            return {"status": "timeout", "reason": f"{phase}: not done after {seconds:.0f} s", "phase": phase}
        try:
            message = member.pipe.recv()
        except (EOFError, OSError):
            cause = processes.cause_of_death(self._dismiss(member))
            return {"status": "crash", "reason": f"{phase}: {cause}", "phase": phase}
        if message == TIMING:
            self._signal_compilers(signal.SIGSTOP)
            member.send(None)
            return None
        (found, is_sound), member.is_busy = message, False
        if member.knobs is not None and (not found or found["status"] == "pass"):
            self._longest_s = max(self._longest_s, seconds)
        if member is self._judge:
            self._signal_compilers(signal.SIGCONT)
        if not is_sound:
            self._dismiss(member)
        return found

    def finals(self, finalists: list[Knobs]) -> list[Fields]:
        """The fields of each, from the judge alone."""
        if (judge := self._hire_judge()).is_busy and (failure := self._await(judge)):
            raise Unsolved(failure)
        judge.give(None, ("finals", finalists))
        if isinstance(found := self._await(judge), dict):
            raise Unsolved(found | {"phase": "finals", "reason": f"finals:{found['reason'].partition(':')[2]}"})
        return found

    def _await(self, member: _Member) -> Any:
        while (found := self._answer(member, member.pipe.poll(1))) is None:
            pass
        return found
