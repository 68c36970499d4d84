"""Files in KernelBench's format, read without running them."""

import ast
import builtins
import contextlib
from pathlib import Path
from typing import Any

from runner.plan.trees import Tree

DEFINES = ("Model", "get_inputs", "get_init_inputs")
ARITHMETIC = (ast.Constant, ast.Name, ast.Tuple, ast.List, ast.BinOp, ast.UnaryOp, ast.Call, ast.Subscript, ast.Starred)
FUNCTIONS = {name: getattr(builtins, name) for name in ("int", "float", "round", "min", "max", "len", "tuple", "list")}


def _assigned(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) or statement.value is None:
        return []
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def with_sizes(tree: ast.Module, sizes: Tree) -> ast.Module:
    """The module, with each of `sizes` set straight after the file sets it, so that sizes derived from it follow."""
    body = []
    for statement in tree.body:
        body.append(statement)
        for name in (name for name in _assigned(statement) if name in sizes):
            value = repr(sizes[name])
            value = f"tuple({value}) if isinstance({name}, tuple) else {value}" if value.startswith("[") else value
            body += ast.increment_lineno(ast.parse(f"{name} = {value}"), statement.lineno - 1).body
    return ast.Module(body, [])


def _is_size(value: Any) -> bool:
    return all(map(_is_size, value)) if isinstance(value, tuple | list) else isinstance(value, int | float)


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple | list) else value


def sizes_of(path: Path, overrides: Tree | None = None) -> Tree:
    """The module-level numbers, and lists of numbers, that plain arithmetic gives."""
    found: Tree = {}
    for statement in ast.parse(path.read_bytes(), str(path)).body:
        if not (names := _assigned(statement)):
            continue
        if all(isinstance(node, ARITHMETIC) for node in ast.walk(statement) if isinstance(node, ast.expr)):
            with contextlib.suppress(Exception):  # it uses a name that is no size
                code = compile(ast.Module([statement], []), str(path), "exec")
                exec(code, {"__builtins__": FUNCTIONS}, found)
        found |= {name: value for name, value in (overrides or {}).items() if name in names}
    return {name: _as_lists(value) for name, value in found.items() if _is_size(value) and not name.startswith("_")}
