"""Axes to cases: kernel × shape × dtype × recipe × settings × backend, without the pairs that do not apply."""

import itertools
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import UsageError, suggestion, unknown
from runner.plan import schema
from runner.plan.axes import Axis, spell
from runner.plan.case import Case, digest, slug
from runner.plan.catalog import GROUPS, Catalog
from runner.plan.edits import Choice, Edits
from runner.plan.impl import impl_backend
from runner.plan.kernel import Kernel
from runner.plan.parts import breakdown, read_parts
from runner.plan.trees import Tree, leaves, merge, nest

SWEEP_WIDE = ("out", "resume", "dry_run", "show", "in_process", "gpus", "wandb")
NO_BASELINE = (None, "none")


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    settings: Tree  # those that hold for the whole sweep
    notices: list[str]
    breakdown: Tree | None = None  # of an experiment with stacks


@dataclass(frozen=True)
class Pick:
    """One option of a group, with its edits applied."""

    name: str
    node: Tree
    choice: Choice


def expand(catalog: Catalog, axes: dict[str, Axis]) -> Plan:
    parts = read_parts(catalog, axes, SWEEP_WIDE)
    expansions = [_Expansion(catalog, part.axes) for part in parts]
    kernels = [kernel for expansion in expansions for kernel, _ in expansion.kernels]
    groups = itertools.count()
    planned = [(part, expansion.cases(kernels, groups)) for part, expansion in zip(parts, expansions, strict=True)]
    cases = {case.id: case for _, found in planned for case in found}
    if not cases:
        raise UsageError("no case: these kernels, shapes, dtypes and backends have no combination that applies")
    used = set().union(*(expansion.edits.used for expansion in expansions))
    for expansion in expansions:
        expansion.edits.used |= used
        expansion.edits.refuse_unused(bool(expansion.impls))
    chosen = merge(catalog.defaults, *(nest(axis.key, axis.values[0]) for axis in expansions[0].settings))
    catalog.notices[:] = dict.fromkeys(catalog.notices)
    settings = {key: chosen[key] for key in SWEEP_WIDE}
    return Plan(list(cases.values()), settings, catalog.notices, breakdown(axes, planned))


class _Expansion:
    """Of one part."""

    def __init__(self, catalog: Catalog, axes: dict[str, Axis]) -> None:
        self.catalog, self.axes = catalog, axes
        self.edits = Edits(axes)
        self.settings = [axis for key, axis in axes.items() if key.split(".")[0] not in GROUPS]
        self.impls = [spec for spec in axes.get("impl", Axis("impl")).values if spec is not None]
        self.impl_backend = cache(impl_backend)
        self.search_path = [str(folder) for folder in (*catalog.config_dirs, Path.cwd())]
        self.kernels = list(self._kernels())

    def cases(self, every_kernel: list[Kernel], groups: Iterator[int]) -> list[Case]:
        self._check_settings(self.kernels[0][0])
        self._check_names(every_kernel)
        return [case for kernel, choice in self.kernels for case in self._cases(kernel, choice, groups)]

    def _kernels(self) -> Iterator[tuple[Kernel, Choice]]:
        known = self.catalog.names("kernel")
        axis = self.axes.get("kernel")
        if axis is None:
            for other in self.settings:
                if suggestion(other.key, ["kernel", "experiment"]).startswith("did"):
                    raise unknown("key", other.key, ["kernel", "experiment"])
            raise UsageError(f"name a kernel, as in kernel={known[0]}; `python -m runner list` shows them all")
        for name in axis.values:
            if str(name) not in known:
                raise unknown("kernel", name, known)
        if not axis.choose(known):
            raise UsageError(f"the kernel glob matches nothing; choose from {', '.join(known)}")
        for name in axis.choose(known):
            for choice in self.edits.choices("kernel", Kernel(self.catalog, name).config):
                kernel = Kernel(self.catalog, name, choice.tree)
                for option, value in kernel.config["options"].items():
                    default = kernel.option_defaults.get(option)
                    if not schema.same_kind(value, default):
                        raise UsageError(f"kernel.{option} must be {schema.KINDS[type(default)]}, not {value!r}")
                yield kernel, choice

    def _check_settings(self, kernel: Kernel) -> None:
        known = [key for key, _ in leaves(self.catalog.defaults)]
        for axis in self.settings:
            if axis.key not in known:
                inner = [f"shape.{name}" for name in kernel.example_dims]
                inner += [f"kernel.{name}" for name in kernel.option_defaults]
                raise unknown("key", axis.key, [*GROUPS, "experiment", *known, *inner])
            if len(axis.values) > 1 and axis.key.split(".")[0] in SWEEP_WIDE:
                raise UsageError(f"{axis.key} holds for the whole sweep, so it takes one value")
            for value in axis.values:
                schema.check_setting(axis.key, value, self.catalog.defaults)

    def _check_names(self, kernels: list[Kernel]) -> None:
        """Every name that was typed applies to one of the kernels, or at least exists."""
        for group in GROUPS[1:]:
            if (axis := self.axes.get(group)) is None:
                continue
            applicable = [name for kernel in kernels for name in kernel.names(group)]
            if axis.glob is not None and group == "shape":
                for name in axis.choose(self.catalog.names(group)):
                    self.catalog.option(group, name)  # a broken file is reported, not passed over
            if axis.glob is not None and not axis.choose(applicable):
                raise UsageError(f"the {group} glob matches nothing; {suggestion('', applicable)}")
            for name in (str(value) for value in axis.values if str(value) not in applicable):
                if name not in self.catalog.names(group):
                    raise unknown(group, name, applicable)
                why = f"{kernels[0].name} has no {group} '{name}'; {suggestion('', applicable)}"
                why = kernels[0].misfit(name) if group == "shape" else why
                if not axis.choose(applicable):
                    raise UsageError(why)
                self.catalog.notices.append(f"{group}={name} is dropped: {why}")
        backends = [name for kernel in kernels for name in kernel.names("backend")]
        for name in self.axes.get("baseline", Axis("baseline")).values:
            if name not in (*NO_BASELINE, "auto", *backends):
                raise unknown("baseline", name, [*backends, "auto", "none"])

    def _picks(self, kernel: Kernel, group: str) -> list[Pick]:
        axis = self.axes.get(group)
        names = axis.choose(kernel.names(group)) if axis else kernel.default_names(group)
        if group == "backend" and self.impls and not axis:
            names = []
        nodes = {name: kernel.node(group, name) for name in names}
        if group == "backend":
            nodes |= {spec: self.impl_backend(spec) for spec in self.impls}
        return [
            Pick(name, _edited(group, node, choice), choice)
            for name, node in nodes.items()
            for choice in self.edits.choices(group, node)
        ]

    def _cases(self, kernel: Kernel, choice: Choice, groups: Iterator[int]) -> Iterator[Case]:
        own = Pick(kernel.name, kernel.operator, choice)
        shapes, dtypes, backends, recipes = (self._picks(kernel, group) for group in GROUPS[1:])
        if not kernel.names("backend") and not self.impls:
            raise UsageError(f"{kernel.where} has no backends; add one, or give impl=FILE.py:FUNCTION")
        peers = {name: {"name": name} | kernel.node("backend", name) for name in kernel.names("backend")}
        axes = [axis for axis in self.settings if axis.key.split(".")[0] not in (*SWEEP_WIDE, "impl")]
        usual = {key: value for key, value in self.catalog.defaults.items() if key not in (*SWEEP_WIDE, "impl")}
        for shape, dtype, recipe, *values in itertools.product(shapes, dtypes, recipes, *(a.values for a in axes)):
            chosen = {axis.key: value for axis, value in zip(axes, values, strict=True)}
            settings = merge(usual, *(nest(key, value) for key, value in chosen.items()))
            baseline = settings["baseline"]
            wanted = kernel.config["baselines"] if baseline == "auto" else [baseline]
            settings["baselines"] = [peers[name] for name in wanted if name in peers]
            group = next(groups)
            for backend in backends:
                picks = dict(zip(GROUPS, (own, shape, dtype, backend, recipe), strict=True))
                yield self._case(kernel, picks, settings, chosen, group)

    def _case(self, kernel: Kernel, picks: dict[str, Pick], settings: Tree, chosen: Tree, group: int) -> Case:
        config = {key: {"name": pick.name} | pick.node for key, pick in picks.items()} | settings
        config = _resolve(config, kernel.name)
        config["search_path"] = self.search_path
        dims = {name: value for name, value in config["shape"].items() if name != "name"}
        schema.check_dims(
            dims,
            kernel.example_dims,
            self.catalog.where("shape", picks["shape"].name) if not picks["shape"].choice.values else "shape",
        )
        # Options at their defaults are not passed.
        config["kernel"]["options"] = {
            name: value
            for name, value in config["kernel"]["options"].items()
            if name not in kernel.option_defaults or value != kernel.option_defaults[name]
        }
        config["kernel"]["first_shape"] = kernel.example_dims

        edited = {key: value for pick in picks.values() for key, value in pick.choice.values.items()}
        swept = {key: value for key, value in chosen.items() if self.axes[key].swept and key not in ("mode", "seed")}
        is_impl = picks["backend"].name in self.impls
        head: Tree = {key: pick.name for key, pick in picks.items()} | {
            "mode": config["mode"],
            "seed": config["seed"],
            "variant": {
                key: value for key, value in (edited | swept).items() if not key.startswith("kernel.backends.")
            },
        }
        name = f"{slug(*(head[key] for key in GROUPS[:4]))}-{digest(head)[:8]}"
        head |= {
            "dims": dims,
            "options": config["kernel"]["options"],
            "knobs": {key: value for key, value in config["backend"]["knobs"].items() if value is not None},
            "impl": config["backend"]["_target_"] if is_impl else None,
        }
        head["command"] = self._command(picks, chosen, head["impl"])
        return Case(name, group, config, head)

    def _command(self, picks: dict[str, Pick], chosen: Tree, impl: str | None) -> str:
        words = []
        for key, pick in picks.items():
            if key == "backend" and impl:
                words.append(f"impl={spell(impl)}")
            elif (key, pick.name) != ("recipe", "usual"):
                words.append(f"{key}={spell(pick.name)}")
            words += pick.choice.overrides
        words += [f"{key}={spell(value)}" for key, value in chosen.items()]
        for folder in self.catalog.config_dirs:
            words += ["--config-dir", str(folder)]
        return shlex.join(["python", "-m", "runner", *words])


def _edited(group: str, node: Tree, choice: Choice) -> Tree:
    defaults = {"backend": schema.BACKEND, "recipe": schema.RECIPE, "dtype": schema.DTYPE}.get(group)
    edited = merge(node, choice.tree)
    return schema.complete(defaults, edited, group) if defaults and choice.tree else edited


def _resolve(config: Tree, kernel: str) -> Tree:
    """Fill in ${…} interpolations. Most cases have none, and OmegaConf takes milliseconds."""
    live = {key: node for key, node in config.items() if "${" in json.dumps(node)}
    if not live:
        return config
    try:
        context = {key: node for key, node in config.items() if key in live or f"${{{key}" in json.dumps(live)}
        resolved: Any = OmegaConf.to_container(OmegaConf.create(context), resolve=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"kernel={kernel}: {error.full_key}: {str(error).splitlines()[0]}") from None
    return config | resolved
