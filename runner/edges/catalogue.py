"""The edges of an operator, the most telling first: those that its YAML declares, and those that any operator has."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from runner.edges.changes import Changes, sizes_of
from runner.errors import UsageError, suggestion
from runner.execute.support import is_interpreted
from runner.measure.targets import torch_dtype
from runner.plan.trees import Tree, leaves

AS_GIVEN = "as given"
SMALL_BYTES = 2**21  # a larger case is cut down to this before anything else is changed
MOST_BYTES = 2**23  # no dimension grows a case beyond this
# Of each tuple, the first size that is small enough is used. 127 and 129 are either side of every tile up to 128.
SIZES = ((129, 33, 17), (1,), (127, 31, 15), (7,), (128, 32, 16), (4099, 1031, 257))
FEW = 8  # a dimension no larger than this, such as a batch, is seldom tiled
MULTIPLES = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Edge:
    """It runs with the first of its alternatives that the operator allows. With no name, that one's words name it."""

    name: str
    alternatives: list[Changes]
    is_declared: bool = False


def edges_of(config: Tree, size: float | None) -> list[Edge]:
    """`size` is the bytes of the case's tensors, if they are known."""
    given = sizes_of(config)
    sizes, size = _cut_down(given, size or 4 * math.prod(given.values()))
    smaller = {f"shape.{name}": value for name, value in sizes.items() if value != given[name]}
    growth = 4.0 if is_interpreted(config["backend"]) else max(MOST_BYTES / size, 2.0)
    by_size = [
        {
            name: _resized(sizes, name, choices if tier == 0 or sizes[name] > FEW else choices[:1], growth)
            for name in sizes
        }
        for tier, choices in enumerate(SIZES)
    ]
    # The dimensions that an operator fixes or wants a multiple of are found by leaving out each, and then each pair.
    spared = [names for count in range(3) for names in itertools.combinations(sizes, count) if len(sizes) - count > 1]
    switches = [{f"kernel.{name}": not x} for name, x in config["space"]["options"].items() if isinstance(x, bool)]
    edges = [
        *_declared(config),
        *_gradients(config),
        *_values(config),
        *_options(config),
        *(Edge("", alternatives) for tier in by_size[:2] for alternatives in tier.values()),
        Edge("dimensions at 1 together", [{f"shape.{name}": 1 for name in sizes if name not in x} for x in spared]),
        *(Edge("", alternatives) for tier in by_size[2:] for alternatives in tier.values()),
        *(
            Edge("", [x | switch for x in by_size[0][name]])
            for switch in switches
            for name in sizes
            if sizes[name] > FEW
        ),
    ]
    found = [Edge(AS_GIVEN, [{}])]
    for edge in edges:
        alternatives = [smaller | changes for changes in edge.alternatives] + edge.alternatives[: bool(smaller)]
        if alternatives and (edge.name or alternatives[0] not in (other.alternatives[0] for other in found)):
            found.append(Edge(edge.name, alternatives, edge.is_declared))
    return found


def _cut_down(sizes: dict[str, int], size: float) -> tuple[dict[str, int], float]:
    while size > SMALL_BYTES and sizes and sizes[largest := max(sizes, key=sizes.__getitem__)] > 128:
        sizes, size = sizes | {largest: sizes[largest] // 2}, size / 2
    return sizes, size


def _resized(sizes: dict[str, int], name: str, choices: tuple[int, ...], growth: float) -> list[Changes]:
    """A dimension at a new size. An operator may tie it to another, or want a multiple, so those come next."""
    old, alternatives = sizes[name], []
    for new in (new for new in choices if new <= growth * old):
        if new == old:
            break
        others = {other: size for other, size in sizes.items() if other != name and size > 1}
        rounding = math.floor if new % 16 == 15 else math.ceil
        alternatives += [
            {name: new},
            *({name: new, other: 1} for other, size in others.items() if old % size == 0),
            *({name: new, other: new} for other, size in others.items() if old and size % old == 0),
            *({name: near} for step in MULTIPLES if (near := step * rounding(new / step)) not in (0, new, old)),
        ]
    return [{f"shape.{key}": value for key, value in changes.items()} for changes in alternatives]


def _values(config: Tree) -> Iterator[Edge]:
    """An operator that drops or replaces the recipe `large` or `signed` does not have its values changed that way."""
    recipes = config["space"]["recipes"]
    yield Edge("odd addresses", [{"recipe.offset": 1}])
    if recipes.get("large", {}).get("scale", 1) != 1:
        is_half = torch_dtype(config["dtype"]["torch"]) == torch.float16  # whose range ends at 65504
        yield Edge("very small values", [{"recipe.scale": scale} for scale in (2.0**-10, 2.0**-6)])
        if config["mode"] == "fwd":  # behind a saturated softmax, even a right gradient is mostly rounding error
            yield Edge("very large values", [{"recipe.scale": scale} for scale in (128.0, 32.0, 16.0)[is_half:]])
    if recipes.get("signed", {}).get("random_signs"):
        yield Edge("negative values", [{"recipe.negative": True}])
    yield from (Edge("", [{"recipe": name}]) for name in recipes if name != config["recipe"]["name"])


def _gradients(config: Tree) -> Iterator[Edge]:
    if config["mode"] != "fwd":
        yield Edge("an expanded upstream gradient", [{"recipe.upstream": "expanded"}])
        yield Edge("an upstream gradient with padded rows", [{"recipe.upstream": "padded"}])
        yield Edge("an upstream gradient with no unit stride", [{"recipe.upstream": "interleaved"}])
        yield Edge("two forwards before a backward", [{"recipe.forwards": 2}])


def _options(config: Tree) -> Iterator[Edge]:
    """The choices of an option that is text cannot be guessed. The YAML's own edges name them."""
    for name, value in config["space"]["options"].items():
        others: list[Any] = []
        if isinstance(value, bool):
            others = [not value]
        elif isinstance(value, int):
            others = [2 * value + 1, value + 1, value - 1]
        elif isinstance(value, float):
            others = [0.25 if abs(value) < 0.01 else value / 2]  # a small epsilon must grow before it shows
        yield Edge("", [{f"kernel.{name}": other} for other in others])


def _declared(config: Tree) -> Iterator[Edge]:
    """An edge that sets what the command has fixed is left out, and so is one that names the other mode."""
    space, kernel = config["space"], config["kernel"]
    typed = [word.lstrip("+").partition("=")[0].replace(".options.", ".") for word in space["command"]]
    known = [
        *(f"shape.{name}" for name in config["shape"] if name != "name"),
        *(f"kernel.{name}" for name in space["options"]),
    ]
    for name, node in space["edges"].items():
        where = f"kernel={kernel['name']}: edges.{name}"
        changes = {key.replace(".options.", ".").replace(".inputs.", "."): x for key, x in leaves(node or {})}
        mode = changes.pop("mode", None)
        if mode not in (None, "fwd", "bwd"):
            raise UsageError(f"{where}: mode must be fwd or bwd, not {mode!r}")
        if mode and (mode == "fwd") != (config["mode"] == "fwd"):
            continue
        if any(key.startswith("kernel.") and key in typed for key in changes):
            continue
        if "capture" in config["shape"] or ("recipe" in changes and not space["recipes"]):
            continue
        for key in changes:
            if key not in known and key.partition(".")[0] != "recipe":
                raise UsageError(f"{where}: unknown key '{key}'; {suggestion(key, known)}")
        if "recipe" in changes and (recipe := str(changes["recipe"])) not in space["recipes"]:
            raise UsageError(f"{where}: unknown recipe '{recipe}'; {suggestion(recipe, space['recipes'])}")
        yield Edge(str(name), [changes] * bool(changes), is_declared=True)
