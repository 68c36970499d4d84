"""`impl=`: a user's function as a backend."""

import os
import re
import symtable
import tokenize
from pathlib import Path

from runner.config import BackendConfig
from runner.errors import UsageError, suggestion
from runner.plan import schema
from runner.plan.trees import Tree


def impl_backend(spec: str) -> Tree:
    """A file is checked here, without running it. A module is checked where torch is loaded."""
    source, _, function = spec.rpartition(":")
    if not source or not re.fullmatch(r"[\w.]+", function):
        raise UsageError(f"impl={spec}: expected FILE.py:FUNCTION or MODULE:FUNCTION")
    if source.endswith(".py") or os.sep in source:
        path = Path(source).expanduser().resolve()
        _check_file(path, function.split(".")[0])
        source = str(path)
    return schema.defaults(BackendConfig) | {"_target_": f"{source}:{function}"}


def _check_file(path: Path, function: str) -> None:
    if not path.is_file() or path.suffix != ".py":
        neighbours = sorted(other.name for other in path.parent.glob("*.py"))
        raise UsageError(f"impl: no Python file {path}; {suggestion(path.name, neighbours)}")
    try:
        with tokenize.open(path) as file:
            text = file.read()
        names = list(symtable.symtable(text, str(path), "exec").get_identifiers())
    except SyntaxError as error:
        raise UsageError(f"{path}:{error.lineno or 1}: SyntaxError: {error.msg}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
    makes_names = re.search(r"import \*|globals\(\)|__getattr__|setattr\(|exec\(", text)
    if function not in names and not makes_names:
        raise UsageError(f"impl: {path.name} has no '{function}'; {suggestion(function, names)}")
