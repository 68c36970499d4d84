"""Two sets of records, case by case: what became faster, slower, larger, less exact, or broke."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from runner.errors import UsageError
from runner.records.schema import FINE, NAMES, Record, title

DOUBTFUL = ("disturbed", "unsettled")
MEMORY_NOISE_MIB = 0.01
ERROR_NOISE = 1e-6  # fp32 sums in another order differ by this much


@dataclass(frozen=True)
class Thresholds:
    effect: float = 0.05  # the least change in latency that counts, as a fraction
    memory: float = 0.05
    error: float = 2.0  # a factor


@dataclass
class Change:
    old: Record | None
    new: Record | None
    verdict: str  # faster, slower, same or ambiguous; else what kept the times from being compared
    ratio: tuple[float, float, float] | None = None  # new latency over old, with its 95% interval
    regressions: list[str] = field(default_factory=list)

    @property
    def case(self) -> str:
        return title(self.new or self.old or {})


def _identity(record: Record, loose: bool) -> str:
    backend = "impl" if loose and record["impl"] else record["backend"]
    names = [backend if key == "backend" else record[key] for key in NAMES]
    return json.dumps(
        [names, record["dims"], record["options"], record["variant"], loose or record["seed"]], sort_keys=True
    )


def _pairs(old: Sequence[Record], new: Sequence[Record]) -> Iterator[tuple[Record | None, Record | None]]:
    """Exact matches first. What is left may differ in its seed or its impl's name, if only one record fits."""
    before, after = dict(enumerate(old)), dict(enumerate(new))
    partner: dict[int, Record] = {}
    for loose in (False, True):
        sides: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, records in enumerate((before, after)):
            for place, record in records.items():
                sides[_identity(record, loose)][side].append(place)
        for olds, news in sides.values():
            if not loose or len(olds) == len(news) == 1:
                for i, j in zip(olds, news, strict=False):
                    partner[j] = before.pop(i)
                    del after[j]
    yield from ((partner.get(place), record) for place, record in enumerate(new))
    yield from ((record, None) for record in before.values())


def _refuse_unlike(old: Record, new: Record) -> None:
    aspects: dict[str, Callable[[Record], object]] = {
        "devices": lambda record: record["env"].get("gpu") or record["env"].get("cpu"),
        "timers": lambda record: record["env"].get("timer"),
    }
    for name, of in aspects.items():
        if of(old) and of(new) and of(old) != of(new):
            raise UsageError(f"cannot compare across {name}: {title(new)} had {of(old)} before and {of(new)} now")


def _latency_ratio(old: Record, new: Record) -> tuple[float, float, float]:
    """The runs are independent, so their intervals add in quadrature."""
    halves = (math.log((r["latency_high"] or 1) / (r["latency_low"] or r["latency_high"] or 1)) / 2 for r in (old, new))
    value, factor = new["latency_us"] / old["latency_us"], math.exp(math.hypot(*halves))
    return value, value / factor, value * factor


def _verdict(ratio: tuple[float, float, float], effect: float, doubtful: tuple[bool, bool]) -> str:
    """A disturbed run can only have been slowed, so it proves nothing in that direction."""
    _, low, high = ratio
    if low > 1 + effect:
        return "ambiguous" if doubtful[1] and low < 2 else "slower"
    if high < 1 / (1 + effect):
        return "ambiguous" if doubtful[0] and high > 1 / 2 else "faster"
    return "same" if 1 / (1 + effect) <= low and high <= 1 + effect else "ambiguous"


def _judge(old: Record | None, new: Record | None, limits: Thresholds) -> Change:
    if new is None:
        return Change(old, new, "missing")
    if old is None:
        return Change(old, new, "new", regressions=[] if new["status"] in FINE else [f"new case is {new['status']}"])
    _refuse_unlike(old, new)
    if (old["status"], new["status"]) != ("pass", "pass"):
        if new["status"] == "pass":
            return Change(old, new, "fixed")
        broke = old["status"] == "pass" or (old["status"] in FINE and new["status"] not in FINE)
        return Change(old, new, new["status"], regressions=[f"{old['status']} → {new['status']}"] * broke)

    change = Change(old, new, "untimed")
    if old["latency_us"] and new["latency_us"]:
        change.ratio = _latency_ratio(old, new)
        was_doubtful, is_doubtful = (any(flag in r["flags"] for flag in DOUBTFUL) for r in (old, new))
        change.verdict = _verdict(change.ratio, limits.effect, (was_doubtful, is_doubtful))
        change.regressions += ["latency"] * (change.verdict == "slower")
    for key, label, factor, noise in (
        ("peak_mib", "memory {:.4g} → {:.4g} MiB", 1 + limits.memory, MEMORY_NOISE_MIB),
        ("rel_l2", "error {:.1e} → {:.1e}", limits.error, ERROR_NOISE),
    ):
        if None not in (old[key], new[key]) and new[key] > old[key] * factor + noise:
            change.regressions.append(label.format(old[key], new[key]))
    return change


def compare(old: Sequence[Record], new: Sequence[Record], limits: Thresholds) -> list[Change]:
    changes = [_judge(before, after, limits) for before, after in _pairs(old, new)]
    if not any(change.old and change.new for change in changes):
        raise UsageError("the two results have no case in common")
    return changes
