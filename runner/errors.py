"""Errors that reach the user as a line or two, not as a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """A bad command or config. The exit code is 2."""


class RunError(Exception):
    """The command was sound but could not finish. The exit code is 1."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """The nearest known name as a question, or else the list of them."""
    names = list(dict.fromkeys(known))
    leaf = name.rpartition(".")[2]
    close = [other for other in names if other.rpartition(".")[2] == leaf]
    close = close or [other for other in names if sorted(other) == sorted(name.lower())]  # letters swapped
    close = close or difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.6)
    if close:
        return f"did you mean {close[0]}?"
    if not names:
        return "there is none to choose from"
    return f"choose from {', '.join(names[:16])}{', …' if len(names) > 16 else ''}"


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    return UsageError(f"unknown {kind} '{name}'; {suggestion(str(name), known)}")


def one_line(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__
