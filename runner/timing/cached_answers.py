"""A cache keyed on the inputs' contents gives right answers, so only the clock can find it out."""

from collections.abc import Iterator

from runner.checking.subject import Subject
from runner.measure.spec import Wrong
from runner.timing.timers import Wall

# Which call of each pair goes first. The order has no period, so a stall every few calls cannot keep step with it.
UNSEEN_FIRST = (False, True, True, False, True, False, False, True)


def refuse_cached_answers(subject: Subject, wall: Wall) -> None:
    for seen, unseen in _pairs(subject, wall):
        if unseen < 2 * seen + 200:
            return
    wrong = Wrong(f"takes {unseen / seen:.0f} times as long on values that it has not seen before (is it cached?)")
    wrong.culprit = subject.backend
    raise wrong


def _pairs(subject: Subject, wall: Wall) -> Iterator[tuple[float, float]]:
    """Microseconds on values that have been seen, and on new ones. The first pair is cheap, and clears most."""
    yield wall.time(subject.stage(0)), wall.time(subject.stage_unseen(0))
    for number, first in enumerate(UNSEEN_FIRST, start=1):
        times = {is_unseen: _controlled(subject, wall, number, is_unseen) for is_unseen in (first, not first)}
        yield times[False], times[True]


def _controlled(subject: Subject, wall: Wall, number: int, is_unseen: bool) -> float:
    """Both kinds of call come after the same work, so that they differ in their values alone."""
    for index in (0, 1):  # which also refills a cache that holds no more than these two
        wall.time(subject.stage(index))
    unseen = subject.stage_unseen(number)  # drawing takes long enough for threads to sleep and caches to cool
    return wall.time(unseen if is_unseen else subject.stage(0))
