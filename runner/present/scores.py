"""A sweep in a line for each backend: the share of problems that it solves, or its total over a model's calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from runner.present import numbers
from runner.records.schema import Record, variant_words

KEPT = (
    "problem",
    "count",
    "status",
    "flags",
    "latency_us",
    "baseline",
    "baseline_latency_us",
    "speedup",
    "speedup_low",
)


def score_lines(records: Iterable[Record]) -> list[str]:
    """Empty unless there are records of problem files or of captured calls."""
    problems: dict[str, list[Record]] = defaultdict(list)
    calls: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record["problem"]:
            # A problem's sizes and seeds are further cases of that problem.
            variant = {key: value for key, value in record["variant"].items() if not key.startswith("shape.")}
            problems[_label(record | {"variant": variant, "seed": 0})].append({key: record[key] for key in KEPT})
        elif record["count"]:
            # In a record of `benchmark`, `kernel.NAME` is one of the call's own arguments.
            own = {f"kernel.{name}" for name in record["options"]}
            variant = {key: value for key, value in record["variant"].items() if key not in own}
            calls[f"{record['kernel']} {_label(record | {'variant': variant})}"].append(
                {key: record[key] for key in KEPT}
            )
    return [
        *(f"{label}: {', '.join(_shares(group))}" for label, group in problems.items()),
        *(
            f"{label}: {_total(group)}"
            for label, group in calls.items()
            if any(record["latency_us"] or record["status"] not in ("pass", "unsupported") for record in group)
        ),
    ]


def _label(record: Record) -> str:
    backend = record["backend"].rstrip("/").rpartition("/")[2]
    return " ".join([backend, record["dtype"], *variant_words(record)])


def _shares(records: list[Record]) -> Iterator[str]:
    """KernelBench's fast_p is the share of problems that are right, with a speed-up above p."""
    problems: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        problems[record["problem"]].append(record)
    right = [cases for cases in problems.values() if all(case["status"] == "pass" for case in cases)]

    def share(p: int, count: int) -> str:
        return f"fast_{p} {count / len(problems):.0%}"

    def above(p: int, key: str = "speedup") -> int:
        return sum(all((case[key] or 0) > p for case in cases) for cases in right)

    weak = sum(any("weak" in case["flags"] for case in cases) for cases in right)
    yield f"{len(right)} of {len(problems)} right ({share(0, len(right))}{f'; {weak} weak' * bool(weak)})"
    if too_large := sum(any(case["status"] == "oom" for case in cases) for cases in problems.values()):
        yield f"{too_large} out of memory (shape.NAME=… sets a smaller size)"
    compared = [case for cases in right for case in cases if case["speedup"]]
    if not right or any((case["speedup"], case["speedup_low"]) != (1, 1) for case in compared):
        baselines = " or ".join(dict.fromkeys(case["baseline"] for case in compared))
        doubtful = above(1) - above(1, "speedup_low")
        noise = f"; {doubtful} within noise" * bool(doubtful)
        yield f"{above(1)} also faster{f' than {baselines}' * bool(baselines)} ({share(1, above(1))}{noise})"
        yield f"{above(2)} over 2× ({share(2, above(2))})"


def _total(records: list[Record]) -> str:
    """Each distinct call's latency, times how often the model made it."""

    def weighted(key: str, among: list[Record]) -> Any:
        return sum(record["count"] * record[key] for record in among)

    timed = [record for record in records if record["status"] == "pass" and record["latency_us"]]
    calls = sum(record["count"] for record in records)
    if len(timed) < len(records):
        missing = calls - sum(record["count"] for record in timed)
        return f"no total, since {missing} of the {calls} captured calls have no time"
    total = weighted("latency_us", timed)
    line = f"{numbers.duration(total)} in total for the {calls} captured calls"
    if all(record["speedup"] for record in timed) and any(record["speedup"] != 1 for record in timed):
        baselines = " or ".join(dict.fromkeys(record["baseline"] for record in timed))
        line += f", {numbers.digits(weighted('baseline_latency_us', timed) / total)}× as fast as {baselines}"
    return line
