"""An experiment's `parts`, which are sweeps run as one, and its `stacks`, which add up the parts' times."""

import fnmatch
from dataclasses import dataclass
from typing import Any

from runner.config import SWEEP_WIDE, StackConfig
from runner.errors import UsageError, unknown
from runner.plan import schema
from runner.plan.axes import overridden
from runner.plan.case import Case
from runner.plan.catalog import GROUPS, Catalog
from runner.plan.overrides import Axis, declared_axis
from runner.plan.trees import Tree


@dataclass(frozen=True)
class Part:
    name: str
    axes: dict[str, Axis]
    times: int = 1  # how often it counts in a stack


def _entries(axes: dict[str, Axis], key: str) -> dict[str, Tree]:
    entries: Any = axes[key].values[0] if key in axes and not axes[key].deletes else {}
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise UsageError(f"{key} must give a mapping for each name")
    return {str(name): entry for name, entry in entries.items()}


def _part(name: str, entry: Tree) -> Part:
    times = entry.get("times", 1)
    if type(times) is not int or times < 1:
        raise UsageError(f"parts.{name}: times must be a whole number from 1, not {times!r}")
    axes = [declared_axis(str(key), value) for key, value in entry.items() if key != "times"]
    for axis in axes:
        if axis.key.split(".")[0] in SWEEP_WIDE:
            raise UsageError(f"parts.{name}: {axis.key} holds for the whole sweep, so it belongs outside the parts")
    return Part(name, {axis.key: axis for axis in axes}, times)


def read_parts(catalog: Catalog, axes: dict[str, Axis]) -> list[Part]:
    """Each part with all its axes; a sweep that has no parts is one.

    A kernel, shape, dtype, backend or recipe on the command line keeps the parts that list it. If none does, it
    replaces what they list, as any other typed key does.
    """
    shared = {key: axis for key, axis in axes.items() if key not in ("parts", "stacks")}
    parts = [_part(name, entry) for name, entry in _entries(axes, "parts").items()] or [Part("", {})]
    typed = {key: axis for key, axis in shared.items() if axis.typed}
    for group in (group for group in GROUPS if group in typed and not typed[group].deletes):
        wanted = list(dict.fromkeys(typed[group].choose([*catalog.names(group), *map(str, typed[group].values)])))
        kept = {part.name: part.axes[group].choose(wanted) for part in parts if group in part.axes}
        listed = {name for names in kept.values() for name in names}
        if listed and (typed[group].glob or listed == set(wanted)):
            del typed[group]
            parts = [part for part in parts if kept.get(part.name, True)]
            for part in (part for part in parts if part.name in kept):
                part.axes[group] = Axis(group, kept[part.name], swept=True)
    return [Part(part.name, overridden(shared | part.axes, typed), part.times) for part in parts]


def breakdown(axes: dict[str, Axis], planned: list[tuple[Part, list[Case]]]) -> Tree | None:
    """What a folder must remember to show the stacks: which cases can fill each part of each."""
    stacks = {
        name: schema.complete(StackConfig, entry, f"stacks.{name}") for name, entry in _entries(axes, "stacks").items()
    }
    if not stacks:
        return None
    known = list(_entries(axes, "parts"))
    if not known:
        raise UsageError("stacks add up parts, and there are none")
    for stack in stacks.values():
        for pattern in stack["without"]:
            if not fnmatch.filter(known, str(pattern)):
                raise unknown("part", pattern, known)

    def matches(name: str, patterns: list[Any]) -> bool:
        return any(fnmatch.fnmatch(name, str(pattern)) for pattern in patterns)

    parts = []
    for part, cases in planned:
        if len({case.group for case in cases}) > len({case.head["shape"] for case in cases}):
            return None  # cases that differ in more than backend and knobs are not alternatives
        candidates = {
            name: [case.id for case in cases if matches(case.head["backend"], stack["backends"])]
            for name, stack in stacks.items()
            if not matches(part.name, stack["without"])
        }
        parts.append({"name": part.name, "times": part.times, "cases": candidates})
    return {"stacks": list(stacks), "parts": parts}
