"""`impl=`: a user's function as a backend."""

import os
import re
import symtable
import tokenize
from collections.abc import Sequence
from pathlib import Path

from runner.config import BackendConfig
from runner.errors import UsageError, suggestion
from runner.plan import native, schema
from runner.plan.trees import Tree


def impl_backend(spec: str) -> Tree:
    """A file is checked here, without running it. A module is checked where torch is loaded."""
    node = schema.defaults(BackendConfig)
    source, _, function = spec.rpartition(":")
    if not source or not re.fullmatch(r"[\w.]+", function):
        raise UsageError(f"impl={spec}: expected FILE.py:FUNCTION or MODULE:FUNCTION")
    if source.endswith((".py", *native.SUFFIXES)) or os.sep in source:
        path = Path(source).expanduser().resolve()
        _check_file(path, function)
        source, node = str(path), node | ({"devices": ["cuda"]} if path.suffix == ".cu" else {})
    return node | {"_target_": f"{source}:{function}"}


def _check_file(path: Path, function: str) -> None:
    is_native = path.suffix in native.SUFFIXES
    if not path.is_file() or not (is_native or path.suffix == ".py"):
        neighbours = sorted(other.name for other in path.parent.glob(f"*{path.suffix if is_native else '.py'}"))
        raise UsageError(f"impl: no {'Python ' * (not is_native)}file {path}; {suggestion(path.name, neighbours)}")
    if is_native:
        native.check_native(path, function)
    elif lacking(path, [name := function.split(".")[0]]):
        raise UsageError(f"impl: {path.name} has no '{name}'; {suggestion(name, _read(path)[1])}")


def _read(path: Path) -> tuple[str, list[str]]:
    """A Python file's text, and the names at its top level."""
    try:
        with tokenize.open(path) as file:
            text = file.read()
        return text, list(symtable.symtable(text, str(path), "exec").get_identifiers())
    except SyntaxError as error:
        raise UsageError(f"{path}:{error.lineno or 1}: SyntaxError: {error.msg}") from None
    except (ValueError, OSError) as error:
        raise UsageError(f"{path}: {error}") from None


def lacking(path: Path, wanted: Sequence[str]) -> list[str]:
    """Those of the names that a Python file surely does not define."""
    text, names = _read(path)
    makes_names = re.search(r"import \*|globals\(\)|__getattr__|setattr\(|exec\(", text)
    return [name for name in wanted if name not in names and not makes_names]
