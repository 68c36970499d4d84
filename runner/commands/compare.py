"""`compare OLD NEW`: the regression gate."""

from collections import Counter

from runner.commands.parser import Parser
from runner.errors import UsageError
from runner.present import numbers
from runner.present.markdown import markdown_table
from runner.present.table import aligned
from runner.records.folder import read_records
from runner.records.gate import Change, Thresholds, compare

HEADER = ("case", "verdict", "old", "new", "change (95%)", "regression")


def main(arguments: list[str]) -> int:
    parser = Parser("compare", "Compare two sweeps case by case. Exits with 1 on a regression.")
    parser.add_argument("old", metavar="OLD", help="a sweep's folder, or its results.jsonl")
    parser.add_argument("new", metavar="NEW")
    usual = Thresholds()
    parser.add_argument(
        "--min-effect",
        type=float,
        default=100 * usual.effect,
        metavar="PERCENT",
        help="the least change in latency that counts (%(default)g)",
    )
    parser.add_argument(
        "--memory-effect",
        type=float,
        default=100 * usual.memory,
        metavar="PERCENT",
        help="the least growth in peak memory that counts (%(default)g)",
    )
    parser.add_argument(
        "--error-factor",
        type=float,
        default=usual.error,
        metavar="FACTOR",
        help="the least growth in rel_l2 that counts (%(default)g)",
    )
    parser.add_argument("--strict", action="store_true", help="also fail on a missing or ambiguous case")
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    options = parser.read(arguments)
    if not (options.min_effect >= 0 and options.memory_effect >= 0 and options.error_factor >= 1):
        raise UsageError("the effects must be 0 or more, and the error factor 1 or more")

    limits = Thresholds(options.min_effect / 100, options.memory_effect / 100, options.error_factor)
    old, new = (list(read_records(path)) for path in (options.old, options.new))
    if not (old and new):
        raise UsageError(f"no records in {options.new if old else options.old}")
    changes = compare(old, new, limits)
    for change in changes:
        if options.strict and change.verdict in ("missing", "ambiguous"):
            change.regressions.append(change.verdict)
    failures = sum(bool(change.regressions) for change in changes)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(c.verdict for c in changes).most_common())
    conclusion = f"{failures} of {len(changes)} cases regressed" if failures else "No regression"
    rows = [_row(change) for change in changes if change.regressions or change.verdict != "unsupported"]
    if options.markdown:
        print(
            f"**{conclusion}.** {counts}.\n\n{markdown_table(HEADER, sorted(rows, key=lambda row: not row[-1]))}",
            end="",
        )
    else:
        print("\n".join(aligned([HEADER, *rows], len(HEADER))))
        print(f"\n{conclusion}. {counts}.")
    return int(failures > 0)


def _row(change: Change) -> tuple[str, ...]:
    old, new = (numbers.duration(record["latency_us"]) if record else "" for record in (change.old, change.new))
    shift = "{:+.1%} ({:+.1%} to {:+.1%})".format(*(x - 1 for x in change.ratio)) if change.ratio else ""
    return change.case, change.verdict, old, new, shift, "; ".join(change.regressions)
