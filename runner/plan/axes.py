"""Hydra overrides, and an experiment's settings, as axes: a key with the values that it takes."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hydra._internal.grammar.grammar_functions import Glob
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig

from runner.errors import UsageError, unknown
from runner.plan.catalog import GROUPS, NOTHING, Catalog, plain
from runner.plan.trees import Tree, leaves, merge

TABLES = ("kernel.backends.", "kernel.shapes.", "kernel.recipes.")


@dataclass(frozen=True)
class Axis:
    key: str
    values: list[Any] = field(default_factory=list)
    glob: Glob | None = None
    adds: bool = False  # written with +, so the key need not exist yet
    swept: bool = False
    typed: bool = False  # on the command line

    def choose(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that this axis asks for."""
        if self.glob is None:
            return [str(value) for value in self.values if str(value) in names]
        include, exclude = self.glob.include, self.glob.exclude
        return [
            name
            for name in names
            if any(fnmatch.fnmatch(name, pattern) for pattern in include)
            and not any(fnmatch.fnmatch(name, pattern) for pattern in exclude)
        ]


def spell(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{spell(item)}' for key, item in value.items())}}}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, str) and not _reads_as_itself(value):
        return QuotedString(value, Quote.double).with_quotes()
    return str(value)


def _reads_as_itself(text: str) -> bool:
    if not text or not all(c.isascii() and (c.isalnum() or c in "_-./:") for c in text):
        return False
    try:
        float(text)
    except ValueError:
        return text.lower() not in ("null", "true", "false")
    return False


def _parse(text: str) -> Override:
    key, equals, value = text.partition("=")
    if key.startswith("~"):
        raise UsageError(f"'{text}': keys cannot be deleted; leave the override out")
    if not equals:
        raise UsageError(f"expected key=value, got '{text}'")
    is_path = key == "out" or (key == "impl" and "," not in value)
    if is_path and value[:1] not in "'\"" and value != "null":
        text = f"{key}={QuotedString(value, Quote.double).with_quotes()}"
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        raise UsageError(f"cannot read '{text}': {str(error).splitlines()[0]}") from None


def _axis(override: Override) -> Axis:
    key, adds = override.key_or_group, override.is_add() or override.is_force_add()
    value: Any = override.value()
    if override.value_type == ValueType.GLOB_CHOICE_SWEEP:
        if key not in GROUPS:
            raise UsageError(f"glob() works on {', '.join(GROUPS)}, not on {key}")
        return Axis(key, glob=value, swept=True)
    if override.is_interval_sweep():
        raise UsageError(f"{key}: interval() has no end of values; use range() or a list")
    if not override.is_sweep_override():
        return Axis(key, [value], adds=adds)
    values: list[Any] = []
    for item in map(Override._convert_value, override.sweep_iterator()):  # type: ignore[arg-type]
        if item not in values:
            values.append(item)
    if not values:
        raise UsageError(f"'{override.input_line}' has no values")
    return Axis(key, values, adds=adds, swept=True)


def declared_axis(key: str, value: Any) -> Axis:
    """From YAML, where a list is a sweep, and so is text in Hydra's sweep syntax."""
    text = ",".join(map(spell, value)) if isinstance(value, list) else value if isinstance(value, str) else spell(value)
    return _axis(_parse(f"{key}={text}"))


def read_axes(catalog: Catalog, arguments: Sequence[str], multirun: bool) -> tuple[dict[str, Axis], DictConfig]:
    """The axes by key, and the config that Hydra composed around them (for its `hydra` node).

    The command line wins over `hydra.sweeper.params`, which wins over what the YAML files set.
    """
    typed: dict[str, Axis] = {}
    for_hydra: list[str] = []
    for text in arguments:
        override = _parse(text)
        axis = _axis(override)
        if axis.swept and not multirun:
            raise UsageError(f"'{text}' is a sweep; add -m")
        if axis.key in typed:
            raise UsageError(f"{axis.key} is given twice; write {axis.key}=a,b -m to sweep it")
        is_group = axis.key not in GROUPS and catalog.loader.repository.group_exists(axis.key)
        if not (is_group or override.is_hydra_override()):
            typed[axis.key] = replace(axis, typed=True)
            continue
        if axis.swept:
            raise UsageError(f"{axis.key} takes one value")
        if is_group and str(axis.values[0]) not in catalog.names(axis.key):
            raise unknown(axis.key, axis.values[0], catalog.names(axis.key))
        for_hydra.append(text.lstrip("+") if axis.key == "experiment" else text)

    _check_launcher_keys(catalog, for_hydra)
    composed = catalog.compose(for_hydra)
    choices = composed.hydra.runtime.choices
    axes = {group: Axis(group, [choices[group]]) for group in GROUPS if choices.get(group)}
    if axes:  # compose again without those options, to see what the experiment itself sets
        composed = catalog.compose(for_hydra + [f"{group}={NOTHING}" for group in axes])
    written = plain(composed)
    axes |= {key: Axis(key, [written.pop(key)]) for key in ("parts", "stacks") if key in written}
    axes |= _set_in_yaml(catalog.defaults, written)
    for key, value in (plain(composed.hydra.sweeper).get("params") or {}).items():
        axis = declared_axis(key, value)
        axes[axis.key] = axis
    for key in ("hydra.sweep.dir", "hydra.run.dir"):
        if any(text.startswith(f"{key}=") for text in for_hydra):
            axes["out"] = Axis("out", [str(composed.hydra[key.split(".")[1]].dir)])
    return axes | typed, composed


def _check_launcher_keys(catalog: Catalog, overrides: list[str]) -> None:
    if keys := [text.partition("=")[0] for text in overrides if text.startswith("hydra.launcher.")]:
        hydra = catalog.compose([text for text in overrides if "hydra.launcher." not in text]).hydra
        if hydra.runtime.choices["hydra/launcher"] == "basic":
            raise UsageError(f"{keys[0]} needs hydra/launcher=slurm")
        known = [f"hydra.launcher.{name}" for name in hydra.launcher]
        for key in keys:
            if ".".join(key.split(".")[:3]) not in known:
                raise unknown("key", key, known)


def _set_in_yaml(defaults: Tree, composed: Tree) -> dict[str, Axis]:
    usual = dict(leaves(defaults))
    return {
        key: Axis(key, [value], adds=key.startswith(TABLES))
        for key, value in leaves(merge(composed, {"hydra": None}))
        if key != "hydra" and (key not in usual or usual[key] != value)
    }
