"""A command line, and the configs that it names, as axes. Hydra composes the rest."""

from collections.abc import Sequence
from dataclasses import replace

from hydra.types import RunMode
from omegaconf import DictConfig

from runner.errors import UsageError, unknown
from runner.plan.catalog import GROUPS, NOTHING, Catalog
from runner.plan.overrides import Axis, as_axis, declared_axis, parse
from runner.plan.trees import Tree, leaves, merge, plain

TABLES = ("kernel.backends.", "kernel.shapes.", "kernel.recipes.", "kernel.edges.")
WHOLE = ("parts", "stacks")  # keys whose trees are not split into axes


def read_axes(catalog: Catalog, arguments: Sequence[str], multirun: bool) -> tuple[dict[str, Axis], DictConfig]:
    """The axes by key, and the config that Hydra composed around them, for its `hydra` node.

    The command line wins over `hydra.sweeper.params`, which wins over what the YAML files set.
    """
    overrides = [parse(text) for text in arguments]
    for override in overrides:
        if override.key_or_group == "hydra.searchpath" and isinstance(paths := override.value(), list):
            catalog.search(paths)
    typed: dict[str, Axis] = {}
    for_hydra: list[str] = []
    for override in overrides:
        axis, text = as_axis(override), str(override.input_line)
        is_group = catalog.is_other_group(text)
        if is_group or override.is_hydra_override():
            for_hydra.append(_for_hydra(catalog, axis, text, is_group))
        elif override.package is not None:
            raise UsageError(f"'{text}': {axis.key} cannot be moved to another package")
        elif axis.key in typed:
            raise UsageError(f"{axis.key} is given twice; write {axis.key}=a,b -m to sweep it")
        else:
            typed[axis.key] = replace(axis, typed=True)

    _check_plugin_keys(catalog, for_hydra)
    composed = catalog.compose(for_hydra)
    choices = dict(composed.hydra.runtime.choices)
    axes = {group: Axis(group, [choices[group]]) for group in GROUPS if choices.get(group)}
    # Compose again without those options, to see what the other files set.
    written = plain(catalog.compose(for_hydra + [f"{group}={NOTHING}" for group in axes]) if axes else composed)
    axes |= {key: Axis(key, [written.pop(key)]) for key in WHOLE if key in written}
    axes |= _set_in_yaml(catalog.defaults, written)
    for key, value in (plain(composed.hydra.sweeper).get("params") or {}).items():
        axis = declared_axis(key, value)
        axes[axis.key] = axis

    if multirun or composed.hydra.mode == RunMode.MULTIRUN:
        composed.hydra.mode = RunMode.MULTIRUN
    elif swept := [str(override.input_line) for override in overrides if override.is_sweep_override()]:
        raise UsageError(f"'{swept[0]}' is a sweep; add -m")
    else:
        composed.hydra.mode = RunMode.RUN
    own = [str(override.input_line) for override in overrides if override.key_or_group in typed]
    composed.hydra.overrides.task = own + list(plain(composed.hydra.overrides)["task"])
    for axis in typed.values():
        if axis.deletes and axis.values and (axis.key not in axes or axes[axis.key].values != axis.values):
            raise UsageError(f"cannot delete {axis.key}={axis.values[0]}: it is not set to that")
    return overridden(axes, typed), composed


def _for_hydra(catalog: Catalog, axis: Axis, text: str, is_group: bool) -> str:
    if axis.swept:
        raise UsageError(f"{axis.key} takes one value")
    if is_group and not axis.deletes:
        for name in axis.values[0] if isinstance(axis.values[0], list) else axis.values:
            if str(name) not in catalog.names(axis.key):
                raise unknown(axis.key, name, catalog.names(axis.key))
    if axis.key == "experiment" and axis.adds and "experiment" in catalog.compose([]).hydra.runtime.choices:
        return text.lstrip("+")  # many applications need the plus, so people type it
    return text


def _check_plugin_keys(catalog: Catalog, overrides: list[str]) -> None:
    """Hydra would refuse a mistyped key too, but with the advice to add it."""
    for plugin in ("launcher", "sweeper"):
        prefix = f"hydra.{plugin}."
        if keys := [text.partition("=")[0] for text in overrides if text.startswith(prefix)]:
            node = catalog.compose([text for text in overrides if prefix not in text]).hydra[plugin]
            known = [prefix + name for name in node]
            for key in (key for key in keys if ".".join(key.split(".")[:3]) not in known):
                if known == ["hydra.launcher._target_"]:
                    raise UsageError(f"{key} needs hydra/launcher=slurm, or another launcher")
                raise unknown("key", key, known)


def _set_in_yaml(defaults: Tree, composed: Tree) -> dict[str, Axis]:
    usual = dict(leaves(defaults))
    return {
        key: Axis(key, [value], adds=key.startswith(TABLES))
        for key, value in leaves(merge(composed, {"hydra": None}))
        if key != "hydra" and (key not in usual or usual[key] != value)
    }


def overridden(axes: dict[str, Axis], typed: dict[str, Axis]) -> dict[str, Axis]:
    """`~key` takes away what the YAML files set for that key and below it. Any other typed axis replaces theirs."""
    typed = dict(typed)
    for key, axis in typed.items():
        if axis.deletes:
            typed[key] = replace(axis, adds=axis.adds or (key in axes and axes[key].adds))
            axes = {other: axes[other] for other in axes if not other.startswith(f"{key}.") or axes[other].typed}
    return axes | typed


def trial_axes(axes: dict[str, Axis], overrides: Sequence[str]) -> dict[str, Axis]:
    """The axes of one trial of a search, which has given a value to each key that is swept."""
    chosen = [as_axis(parse(text)) for text in overrides]
    free = [axis for axis in chosen if axis.key not in axes or axes[axis.key].swept]
    return axes | {axis.key: replace(axis, swept=True, typed=True) for axis in free}
