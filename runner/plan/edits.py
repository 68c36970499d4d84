"""Axes inside a group, such as shape.kv_len or backend.block_m. Each applies only where its key exists."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from runner.errors import UsageError, suggestion
from runner.plan.catalog import GROUPS
from runner.plan.overrides import Axis, spell
from runner.plan.trees import Tree, has, leaves, merge, nest

# kernel.causal is short for kernel.options.causal, and so on.
SHORT = {"kernel": "options", "backend": "knobs", "recipe": "inputs"}


@dataclass(frozen=True)
class Choice:
    """One value from each axis that applies to a node."""

    tree: Tree  # to merge into the node
    values: Tree  # by full key
    overrides: list[str]  # to put on a command line
    swept: dict[str, list[Any]] = field(default_factory=dict)  # the knobs whose values are left to a search


class Edits:
    def __init__(self, axes: dict[str, Axis], searches: bool = False) -> None:
        """With `searches`, the swept knobs of a backend make no cases. They are the space of one."""
        self.searches = searches
        self.axes = [axis for key, axis in axes.items() if key.split(".")[0] in GROUPS and "." in key]
        self.used: set[str] = set()
        self.seen: dict[str, None] = {}

    def _applying(self, group: str, node: Tree) -> list[tuple[Axis, str]]:
        """The axes that change `node`, each with its path there."""
        short = f"{group}.{SHORT.get(group)}."
        self.seen |= {key.replace(short, f"{group}."): None for key, _ in leaves(node, f"{group}.")}
        found = [(axis, path) for axis in self.axes if (path := _path(axis, group, node))]
        self.used |= {axis.key for axis, _ in found}
        # A deleted knob is not passed. Anything else that is deleted keeps the value in the group's own file.
        passed = (
            [f"knobs.{name}" for name, value in node["knobs"].items() if value is not None]
            if group == "backend"
            else []
        )
        return [
            (replace(axis, values=[None]) if axis.deletes else axis, path)
            for axis, path in found
            if not axis.deletes or path in passed
        ]

    def _is_searched(self, axis: Axis, path: str) -> bool:
        return self.searches and axis.swept and axis.key.startswith("backend.") and path.startswith("knobs.")

    def count(self, group: str, node: Tree) -> int:
        return math.prod(len(pair[0].values) for pair in self._applying(group, node) if not self._is_searched(*pair))

    def choices(self, group: str, node: Tree) -> Iterator[Choice]:
        """Every combination of the axes that apply to `node`."""
        applying = self._applying(group, node)
        found = [pair for pair in applying if not self._is_searched(*pair)]
        swept = {path.removeprefix("knobs."): axis.values for axis, path in applying if self._is_searched(axis, path)}
        for values in itertools.product(*(axis.values for axis, _ in found)):
            chosen: list[tuple[tuple[Axis, str], Any]] = list(zip(found, values, strict=True))
            yield Choice(
                tree=merge(*(nest(path, value) for (_, path), value in chosen)),
                values={f"{group}.{path}": value for (_, path), value in chosen},
                overrides=[f"{'+' * axis.adds}{axis.key}={spell(value)}" for (axis, _), value in chosen],
                swept=swept,
            )

    def refuse_unused(self, has_impl: bool) -> None:
        for axis in self.axes:
            if axis.key not in self.used:
                if has_impl and axis.key.startswith("backend.") and not axis.deletes:
                    raise UsageError(f"unknown key '{axis.key}'; to pass it to impl, write +{axis.key}=…")
                group = axis.key.split(".")[0]
                hint = suggestion(axis.key, self.seen)
                if not hint.startswith("did"):
                    hint = suggestion(axis.key, (key for key in self.seen if key.startswith(group)))
                raise UsageError(f"unknown key '{axis.key}'; {hint}")


def _path(axis: Axis, group: str, node: Tree) -> str | None:
    head, _, key = axis.key.partition(".")
    if head != group:
        return None
    if group in SHORT and has(node[SHORT[group]], key):
        return f"{SHORT[group]}.{key}"
    if has(node, key) or (axis.adds and "." in key and key.split(".")[0] in node):
        return key
    return f"{SHORT[group]}.{key}" if axis.adds and group in SHORT else None
