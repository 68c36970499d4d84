"""One option of each group, and the settings, as a resolved case."""

import json
import pickle
import shlex
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from runner.plan import schema
from runner.plan.case import Case, slug
from runner.plan.catalog import GROUPS, Catalog
from runner.plan.edits import Choice
from runner.plan.kernel import Kernel
from runner.plan.overrides import Axis, spell
from runner.plan.trees import Tree, leaves, merge, nest, resolving
from runner.records.provenance import digest


@dataclass(frozen=True)
class Pick:
    """One option of a group, with its edits applied."""

    name: str
    node: Tree
    choice: Choice


def resolve_case(
    kernel: Kernel, picks: dict[str, Pick], settings: Tree, chosen: list[tuple[Axis, Any]], group: int, is_impl: bool
) -> Case:
    """`chosen` holds the settings that differ from the defaults, as they were written."""
    config = _interpolated({key: {"name": pick.name} | pick.node for key, pick in picks.items()} | settings)
    for axis, value in chosen:
        if "${" in str(value):
            config = merge(config, nest(axis.key, schema.setting(axis.key, dict(leaves(config))[axis.key])))
    identity, described = kernel.settle(config, picks["shape"].choice.tree)
    # Options at their defaults are not passed.
    options = {
        name: value
        for name, value in config["kernel"]["options"].items()
        if name not in kernel.option_defaults or value != kernel.option_defaults[name]
    }
    config["kernel"] |= {"options": options, "first_shape": kernel.example_dims}

    variant = kernel.variant | {key: value for pick in picks.values() for key, value in pick.choice.values.items()}
    variant |= {axis.key: value for axis, value in chosen if axis.swept and axis.key not in ("mode", "seed")}
    head: Tree = {key: pick.name for key, pick in picks.items()} | {
        "mode": config["mode"],
        "seed": config["seed"],
        "variant": {key: value for key, value in variant.items() if not key.startswith("kernel.backends.")},
    }
    task = [config["task"]] if "task" in config else []
    head |= identity | ({"task": task[0]} if task else {})
    name = f"{slug(*(head[key] for key in GROUPS[:4]))}-{digest(head)[:8]}"

    impl = config["backend"]["_target_"] if is_impl else None
    overrides = _overrides(kernel, picks, chosen, impl)
    words = [*overrides, *_search_words(kernel.catalog)]
    if "space" in config:
        plain_run = ["python", "-m", "runner", *(word for word in words if not word.startswith("budget="))]
        config["space"] = config["space"] | {"command": plain_run}
        words = with_knobs(words, config["backend"], picks["backend"].choice.swept)
    head |= described | {
        "options": options,
        "knobs": {key: value for key, value in config["backend"]["knobs"].items() if value is not None},
        "impl": impl,
        "command": shlex.join(["python", "-m", "runner", *task, *words]),
    }
    return Case(name, group, config, head, overrides=overrides)


def with_knobs(words: list[str], backend: Tree, knobs: dict[str, list[Any]]) -> list[str]:
    """A command's words, with those values for each of the knobs."""
    added = [
        f"{'+' * (name not in backend['knobs'])}backend.{name}={','.join(map(spell, values))}"
        for name, values in knobs.items()
    ]
    place = words.index("--config-dir") if "--config-dir" in words else len(words)
    return [*words[:place], *added, *words[place:]]


def _overrides(kernel: Kernel, picks: dict[str, Pick], chosen: list[tuple[Axis, Any]], impl: str | None) -> list[str]:
    words = []
    for key, pick in picks.items():
        if key == "kernel":
            words += kernel.words
        elif key == "backend" and impl:
            words.append(f"impl={spell(impl)}")
        elif (key, pick.name) != ("recipe", "usual"):
            words.append(f"{key}={spell(pick.name)}")
        words += pick.choice.overrides
    return words + [f"{axis.key}={spell(value)}" for axis, value in chosen]


def _search_words(catalog: Catalog) -> list[str]:
    words = [word for folder in catalog.config_dirs for word in ("--config-dir", str(folder))]
    extra = [f"file://{folder}" for folder in catalog.searchpath]
    return [f"hydra.searchpath={spell(extra)}"] * bool(extra) + words


def _interpolated(config: Tree) -> Tree:
    """Fill in ${…}. Most cases have none, and OmegaConf takes milliseconds."""
    if b"${" not in pickle.dumps(config):  # the quickest search through all of its text
        return config
    live = {key: node for key, node in config.items() if key != "search_path" and "${" in json.dumps(node)}
    context = {key: node for key, node in config.items() if key in live or f"${{{key}" in json.dumps(live)}
    with resolving(f"kernel={config['kernel']['name']}: "):
        resolved: Any = OmegaConf.to_container(OmegaConf.create(context), resolve=True)
    return config | resolved
