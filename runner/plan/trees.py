"""Nested dictionaries, never changed in place. They merge a hundred times faster than OmegaConf's nodes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import UsageError

Tree = dict[str, Any]


def plain(node: Any) -> Tree:
    tree: Any = OmegaConf.to_container(node)
    return tree


@contextlib.contextmanager
def resolving(where: str = "") -> Iterator[None]:
    """Inside, an interpolation that cannot be resolved is an error of one line."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise UsageError(f"{where}{error.full_key}: {str(error).splitlines()[0]}") from None


def merge(*trees: Tree | None) -> Tree:
    """Later trees win."""
    merged: Tree = {}
    for tree in trees:
        for key, value in (tree or {}).items():
            both = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge(merged[key], value) if both else value
    return merged


def nest(key: str, value: Any) -> Tree:
    """`a.b`, 1 → {a: {b: 1}}."""
    head, _, rest = key.partition(".")
    return {head: nest(rest, value) if rest else value}


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """{a: {b: 1}} → (`a.b`, 1)."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def has(tree: Any, key: str) -> bool:
    head, _, rest = key.partition(".")
    return isinstance(tree, dict) and head in tree and (not rest or has(tree[head], rest))
