"""An edge differs from its case by some overrides. They give both its config and the command that repeats it."""

import shlex
from typing import Any

from runner.plan.overrides import spell
from runner.plan.trees import Tree, merge

Changes = dict[str, Any]  # by key, as on a command line: shape.DIM, kernel.OPTION, recipe, recipe.KEY


def within(changes: Changes, group: str) -> Tree:
    return {key.partition(".")[2]: value for key, value in changes.items() if key.startswith(f"{group}.")}


def sizes_of(config: Tree) -> dict[str, int]:
    """The dimensions that are whole numbers. A captured call has none that can be changed."""
    shape = {} if "capture" in config["shape"] else config["shape"]
    return {name: value for name, value in shape.items() if type(value) is int and name != "name"}


def applied(config: Tree, changes: Changes) -> Tree:
    """The config of the plain run that `command` gives."""
    space, recipe = config["space"], config["recipe"]
    if "recipe" in changes:
        usual = space["recipes"].get(recipe["name"], recipe)
        typed = {key: value for key, value in recipe.items() if usual.get(key, value) != value}
        recipe = merge(space["recipes"][changes["recipe"]], typed, {"name": changes["recipe"]})
    for key, value in within(changes, "recipe").items():
        recipe = merge(recipe, {key: value} if key in config["recipe"] else {"inputs": {key: value}})
    options = config["kernel"]["options"] | within(changes, "kernel")
    passed = {name: x for name, x in options.items() if name not in space["options"] or x != space["options"][name]}
    return config | {
        "recipe": recipe,
        "shape": config["shape"] | within(changes, "shape"),
        "kernel": config["kernel"] | {"options": passed},
    }


def words(config: Tree, changes: Changes) -> list[str]:
    """The changes as overrides, without those that change nothing."""
    sizes = {f"shape.{name}": value for name, value in sizes_of(config).items()}
    if within(changes, "shape") and "${" in str(config["kernel"]["first_shape"]):
        changes, sizes = sizes | changes, {}  # a dimension that is defined by another must not follow it
    recipe = config["space"]["recipes"].get(changes.get("recipe"), config["recipe"])
    known = {*config["recipe"], *recipe["inputs"]}
    return [
        f"{'+' * (key.startswith('recipe.') and key.removeprefix('recipe.') not in known)}{key}={spell(value)}"
        for key, value in changes.items()
        if key not in sizes or sizes[key] != value
    ]


def command(config: Tree, changes: Changes) -> str:
    def key_of(word: str) -> str:
        return word.lstrip("+").partition("=")[0]

    added = words(config, changes)
    kept = [word for word in config["space"]["command"] if key_of(word) not in map(key_of, added)]
    place = kept.index("--config-dir") if "--config-dir" in kept else len(kept)
    return shlex.join([*kept[:place], *added, *kept[place:]])
