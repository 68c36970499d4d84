"""Axes to cases: kernel × shape × dtype × recipe × settings × backend, without the pairs that do not apply."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from runner.config import SWEEP_WIDE
from runner.errors import UsageError, suggestion, unknown
from runner.plan import schema
from runner.plan.case import Case
from runner.plan.catalog import GROUPS, Catalog
from runner.plan.edits import Choice, Edits
from runner.plan.kernel import SCHEMAS, Kernel
from runner.plan.overrides import Axis, refuse_too_many
from runner.plan.parts import breakdown, read_parts
from runner.plan.problems import problem_kernels
from runner.plan.replays import ReplayedKernel
from runner.plan.resolve import Pick, resolve_case
from runner.plan.trees import Tree, leaves, merge, nest
from runner.plan.tuning import knobs_to_search, tuning_settings, with_winners
from runner.records.captured import read_capture

SOURCES = ("impl", "problem", "inputs")  # paths that choose the backends, the kernels and the shapes
NO_BASELINE = (None, "none")
CHECK_SECONDS = 40  # for all the dtypes of one backend


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    settings: Tree  # those that hold for the whole sweep
    breakdown: Tree | None = None  # of an experiment with stacks


def expand(catalog: Catalog, axes: dict[str, Axis], task: str = "measure") -> Plan:
    """`task` is what is done with each case: `measure`, or the command `check`, `tune` or `profile`."""
    parts = read_parts(catalog, axes)
    expansions = [_Expansion(catalog, part.axes, task) for part in parts]
    refuse_too_many(sum(expansion.count() for expansion in expansions), "this command")
    kernels = [kernel for expansion in expansions for kernel in expansion.kernels]
    groups = itertools.count()
    planned = [(part, expansion.cases(kernels, groups)) for part, expansion in zip(parts, expansions, strict=True)]
    cases = {case.id: case for _, found in planned for case in found}
    for part, found in planned:
        if replaced := [case for case in found if cases[case.id].config != case.config]:
            how = "to run both, sweep the setting in which they differ"
            catalog.notices.append(f"a later part replaces {len(replaced)} of the cases of {part.name}; {how}")
    if not cases and not any(expansion.untunable for expansion in expansions):
        raise UsageError("no case: these kernels, shapes, dtypes and backends have no combination that applies")
    used = set().union(*(expansion.edits.used for expansion in expansions))
    for expansion in expansions:
        expansion.edits.used |= used
        expansion.edits.refuse_unused(bool(expansion.impls))
    if not cases:
        names = ", ".join(dict.fromkeys(name for expansion in expansions for name in expansion.untunable))
        sweep = f"{'+' * bool(expansions[0].impls)}backend.NAME=1,2,4"
        raise UsageError(f"nothing to tune: the space of {names} is empty; sweep a knob, as in {sweep}")
    wide = [axis for axis in expansions[0].settings if axis.key.split(".")[0] in SWEEP_WIDE]
    chosen = merge(catalog.defaults, *(nest(axis.key, schema.setting(axis.key, axis.values[0])) for axis in wide))
    catalog.notices[:] = dict.fromkeys(catalog.notices)
    return Plan(with_winners([*cases.values()]), {key: chosen[key] for key in SWEEP_WIDE}, breakdown(axes, planned))


class _Expansion:
    """Of one part."""

    def __init__(self, catalog: Catalog, axes: dict[str, Axis], task: str) -> None:
        self.catalog, self.task = catalog, task
        self.edits = Edits(axes, searches=task == "tune")
        self.axes = {key: axis for key, axis in axes.items() if not axis.deletes}
        if interval := next((key for key, axis in axes.items() if axis.continuous), None):
            raise UsageError(f"{interval}: interval() has no end of values; use range(), or hydra/sweeper=optuna")
        self.settings = [axis for key, axis in self.axes.items() if key.split(".")[0] not in GROUPS]
        self.case_settings = [axis for axis in self.settings if axis.key.split(".")[0] not in (*SWEEP_WIDE, *SOURCES)]
        self.impls = self._paths("impl")
        self.kernels = self._kernels()
        self.untunable: list[str] = []  # the backends that `tune` passes over
        self._check_settings([axis for key, axis in axes.items() if key.split(".")[0] not in GROUPS])

    def count(self) -> int:
        """How many cases there would be, without making any."""
        return math.prod(len(axis.values) for axis in self.case_settings) * sum(
            self.edits.count("kernel", kernel.written)
            * math.prod(sum(self.edits.count(g, node) for node in self._nodes(kernel, g).values()) for g in GROUPS[1:])
            for kernel in self.kernels
        )

    def cases(self, every_kernel: list[Kernel], groups: Iterator[int]) -> list[Case]:
        for axis in self.settings:
            for value in axis.values:
                schema.setting(axis.key, value)
        self._check_names(every_kernel)
        return [
            case
            for kernel in self.kernels
            for choice in self.edits.choices("kernel", kernel.written)
            for case in self._cases(kernel.edited(choice.tree), choice, groups)
        ]

    def _paths(self, key: str) -> list[str]:
        specs = [spec for spec in self.axes.get(key, Axis(key)).values if spec is not None]
        for spec in specs:
            if not isinstance(spec, str) or not spec:
                raise UsageError(f"{key} must be text, not {spec!r}" if spec else f"{key} has no value")
        return [spec.rstrip("/") or "/" for spec in specs]

    def _kernels(self) -> list[Kernel]:
        """Each with the first of its edits, which may have added a shape or a backend."""
        problems, captures = self._paths("problem"), self._paths("inputs")
        if self.task == "check" and (problems or captures):
            raise UsageError("check draws an operator's edges itself, so it takes kernel=, not problem= or inputs=")
        if problems and (captures or "kernel" in self.axes):
            raise UsageError(
                f"a problem has its own reference and inputs; leave out {'inputs' if captures else 'kernel'}="
            )
        written: list[Kernel]
        if problems:
            written = problem_kernels(self.catalog, problems, self.impls)
        elif captures:
            if size := next((key for key in self.axes if key.startswith("shape.")), None):
                raise UsageError(f"{size}: a captured call has its own sizes; leave out either that or inputs=")
            written = [
                ReplayedKernel(self.catalog, name, capture, {"inputs": spec} if len(captures) > 1 else {})
                for spec, capture in zip(captures, map(read_capture, captures), strict=True)
                for name in self._kernel_names()
            ]
        else:
            written = [Kernel(self.catalog, name) for name in self._kernel_names()]
        return [kernel.edited(next(self.edits.choices("kernel", kernel.written)).tree) for kernel in written]

    def _kernel_names(self) -> list[str]:
        known = self.catalog.names("kernel")
        axis = self.axes.get("kernel")
        if axis is None:
            for other in self.settings:
                if suggestion(other.key, ["kernel", "experiment", "problem"]).startswith("did"):
                    raise unknown("key", other.key, ["kernel", "experiment", "problem"])
            raise UsageError(f"name a kernel, as in kernel={known[0]}; `python -m runner list` shows them all")
        for name in axis.values:
            if str(name) not in known:
                raise unknown("kernel", name, known)
        if not axis.choose(known):
            raise UsageError(f"the kernel glob matches nothing; choose from {', '.join(known)}")
        return axis.choose(known)

    def _check_settings(self, axes: list[Axis]) -> None:
        known = [key for key, _ in leaves(self.catalog.defaults)]
        for axis in axes:
            if axis.key not in known and not (axis.deletes and axis.key in (*self.catalog.defaults, "parts", "stacks")):
                inner = [f"shape.{name}" for name in self.kernels[0].example_dims]
                inner += [f"kernel.{name}" for name in self.kernels[0].option_defaults]
                raise unknown("key", axis.key, [*GROUPS, "experiment", *known, *inner])
            if len(axis.values) > 1 and axis.key.split(".")[0] in SWEEP_WIDE:
                raise UsageError(f"{axis.key} holds for the whole sweep, so it takes one value")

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

    def _nodes(self, kernel: Kernel, group: str) -> dict[str, Tree]:
        if axis := self.axes.get(group):
            names = axis.choose(kernel.names(group))
        elif group == "backend" and self.impls:
            names = []
        elif self.task == "check" and group in ("shape", "dtype"):
            names = kernel.names(group)[: 1 if group == "shape" else None]
        else:
            names = kernel.default_names(group)
        nodes = {name: kernel.node(group, name) for name in names}
        return nodes | ({spec: kernel.impl(spec) for spec in self.impls} if group == "backend" else {})

    def _picks(self, kernel: Kernel, group: str) -> list[Pick]:
        return [
            Pick(name, _edited(group, node, choice), choice)
            for name, node in self._nodes(kernel, group).items()
            for choice in self.edits.choices(group, node)
        ]

    def _cases(self, kernel: Kernel, choice: Choice, groups: Iterator[int]) -> Iterator[Case]:
        own = Pick(kernel.name, kernel.operator, choice)
        shapes, dtypes, backends, recipes = (self._picks(kernel, group) for group in GROUPS[1:])
        if not kernel.names("backend") and not self.impls:
            raise UsageError(f"{kernel.where} has no backends; add one, or give impl=FILE.py:FUNCTION")
        peers = {name: {"name": name} | kernel.node("backend", name) for name in kernel.names("backend")}
        axes = self.case_settings
        usual = {key: value for key, value in self.catalog.defaults.items() if key not in (*SWEEP_WIDE, *SOURCES)}
        usual = kernel.usual(usual) | {"search_path": self.catalog.code_path}
        for shape, dtype, recipe, *values in itertools.product(shapes, dtypes, recipes, *(a.values for a in axes)):
            if "dtype" not in self.axes and kernel.own_dtype(shape.name) not in (None, dtype.name):
                continue
            chosen = {axis.key: schema.setting(axis.key, value) for axis, value in zip(axes, values, strict=True)}
            settings = merge(usual, *(nest(key, value) for key, value in chosen.items()))
            wanted = kernel.config["baselines"] if settings["baseline"] == "auto" else [settings["baseline"]]
            settings["baselines"] = [peers[name] for name in wanted if name in peers]
            self._refuse_misplaced(settings)
            if self.task == "check":
                space = self._space(kernel, choice) | {"budget": settings["budget"] or CHECK_SECONDS / len(dtypes)}
                settings |= {"task": "check", "timer": "none", "baselines": [], "space": space}
            elif self.task == "profile":  # the backends are shown side by side, so a baseline is there only if named
                settings |= {"task": "profile"} | ({"baselines": []} if settings["baseline"] == "auto" else {})
            typed = list(zip(axes, values, strict=True))
            group = next(groups)
            for backend in backends:
                picks = dict(zip(GROUPS, (own, shape, dtype, backend, recipe), strict=True))
                if its := self._for_tuning(backend, settings) if self.task == "tune" else settings:
                    yield resolve_case(kernel, picks, its, typed, group, is_impl=backend.name in self.impls)

    def _refuse_misplaced(self, settings: Tree) -> None:
        if settings["budget"] is not None and self.task not in ("check", "tune"):
            raise UsageError("budget is for the commands check and tune; a sweep has sampling.budget_s and timeout")
        if settings["tuned"] and self.task in ("check", "tune"):
            raise UsageError(f"{self.task} does not take tuned=; give it the knobs themselves, as in backend.NAME=4")
        if self.task == "tune" and settings["baseline"] != "auto":
            raise UsageError("tune compares with the backend's own defaults; for a baseline, sweep with tuned=DIR")
        if self.task == "profile" and settings["timer"] == "none":
            raise UsageError("profile explains the latency, so it cannot have timer=none")

    def _for_tuning(self, backend: Pick, settings: Tree) -> Tree | None:
        """The settings of its search, or None if it has nothing to search."""
        if not (knobs := knobs_to_search(backend.node, backend.choice)):
            self.untunable.append(backend.name)
            if "backend" in self.axes:
                self.catalog.notices.append(f"backend={backend.name} is dropped: it has no knob to tune")
            return None
        workers = self.axes.get("compile_workers", Axis("", [self.catalog.defaults["compile_workers"]])).values[0]
        return tuning_settings(settings, knobs, workers)

    def _space(self, kernel: Kernel, choice: Choice) -> Tree:
        """What `check` may vary: whatever the command has not fixed."""
        recipes = [] if "recipe" in self.axes else kernel.names("recipe")
        options = kernel.option_defaults.items()
        return {
            "options": {name: value for name, value in options if f"kernel.options.{name}" not in choice.values},
            "recipes": {name: kernel.node("recipe", name) for name in recipes},
            "edges": kernel.config["edges"],
        }


def _edited(group: str, node: Tree, choice: Choice) -> Tree:
    if group not in SCHEMAS:
        return merge(node, choice.tree)
    cleared = {key: schema.defaults(SCHEMAS[group]).get(key) for key, value in choice.tree.items() if value is None}
    return schema.complete(SCHEMAS[group], choice.tree, group, node) | cleared
