"""Holding configs to their structured configs, with errors of one line."""

import functools
import math
from typing import Any, get_args

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import ABOVE_ZERO, CHOICES, KernelConfig, Settings
from runner.errors import UsageError, suggestion, unknown
from runner.plan.trees import Tree, merge, plain
from runner.records.schema import blank

TARGETS = ("inputs", "reference", "oracle", "cost", "metrics", "check")
KINDS = {
    dict: "a mapping",
    list: "a list",
    str: "text",
    bool: "true or false",
    float: "a number",
    int: "a whole number",
}
COUNTS = {"gpus": ("all", 1), "compile_workers": ("auto", 0)}  # a word, or a number from this one


@functools.cache
def defaults(schema: type) -> Tree:
    return plain(OmegaConf.structured(schema))


@functools.cache
def _scratch(schema: type) -> DictConfig:
    """A node to try values on. That is a hundred times quicker than merging whole configs."""
    return OmegaConf.structured(schema)


def _typed(schema: type, key: str, value: Any, where: str = "") -> Any:
    """`value` as the type of that key."""
    *sections, name = key.split(".")
    schema = functools.reduce(lambda outer, section: outer.__annotations__[section], sections, schema)
    if isinstance(value, dict) and get_args(schema.__annotations__.get(name))[1:] == (Any,):
        return value  # nothing in it has a type, and wrapping it would take milliseconds for each case
    node = _scratch(schema)
    try:
        node[name] = value
    except (OmegaConfBaseException, TypeError) as error:
        raise UsageError(f"{where}{key}: {str(error).splitlines()[0]}") from None
    return value if isinstance(value, dict | list) or "${" in str(value) or value == "???" else node[name]


def complete(schema: type, node: Tree, where: str, base: Tree | None = None) -> Tree:
    """`node` over `base`, which is by default the schema's own values. An unknown key or a wrong type is refused."""
    completed = dict(base or defaults(schema))
    for key, value in node.items():
        if value is None or key == "name":
            continue
        if key not in completed:
            raise UsageError(f"{where}: unknown key '{key}'; {suggestion(str(key), completed)}")
        value = _typed(schema, key, value, f"{where}: ")
        both = isinstance(value, dict) and isinstance(completed[key], dict)
        completed[key] = merge(completed[key], value) if both else value
    return completed


def as_target(node: Any) -> Any:
    """A bare path is short for {_target_: path}."""
    return {"_target_": node} if isinstance(node, str) else node


def complete_kernel(node: Tree, where: str, base: Tree | None = None) -> Tree:
    kernel = complete(KernelConfig, node, where, base)
    for key in ("inputs", "reference", "shapes", "dtypes"):
        if not kernel[key]:
            raise UsageError(f"{where}: a kernel needs '{key}'")
    for key in TARGETS:
        kernel[key] = target = as_target(kernel[key])
        if target is not None and not (isinstance(target, dict) and isinstance(target.get("_target_"), str)):
            raise UsageError(f"{where}: {key} must name a function, as in my_module.{key}")
    kernel["backends"] = {name: as_target(entry) for name, entry in kernel["backends"].items()}
    for table in ("shapes", "backends", "recipes", "edges"):
        kernel[table] = {str(name): entry for name, entry in kernel[table].items()}
        for name, entry in kernel[table].items():
            if not isinstance(entry, dict | None):
                raise UsageError(f"{where}: {table}.{name} must be a mapping, not {entry!r}")
    kernel["default_shape"] = kernel["default_shape"] or next(iter(kernel["shapes"]))
    for key, names, table in (
        ("default_shape", [kernel["default_shape"]], "shapes"),
        ("baselines", kernel["baselines"], "backends"),
    ):
        for name in names:
            if name not in kernel[table]:
                raise UsageError(f"{where}: {key} names '{name}'; {suggestion(str(name), kernel[table])}")
    if not same_kind(kernel["tolerance"], 1.0) or kernel["tolerance"] < 0:
        raise UsageError(f"{where}: tolerance must be a number, 0 or more")
    if kernel["precision"] not in ("float32", "float64"):
        raise UsageError(f"{where}: precision must be float32 or float64")
    return kernel


def same_kind(value: Any, example: Any) -> bool:
    """For a kernel's own dimensions and options, whose types are those of their first values."""
    if isinstance(example, float):
        return type(value) in (int, float) and math.isfinite(value)
    return example is None or type(value) is type(example)


def check_dims(dims: Tree, example: Tree, where: str) -> None:
    """Dimensions have the names and kinds of those in the kernel's first shape."""
    for name, sample in example.items():
        if name not in dims:
            raise UsageError(f"{where}: dimension {name} is missing")
        value = dims[name]
        if type(sample) is int and (type(value) is not int or value < min(sample, 1)):
            raise UsageError(f"{where}: {name} must be a whole number from {min(sample, 1)}, not {value!r}")
        if not same_kind(value, sample) and "${" not in str(sample):
            raise UsageError(f"{where}: {name} must be {KINDS[type(sample)]}, not {value!r}")


def setting(key: str, value: Any) -> Any:
    """The value of a setting, as its type. An interpolation is left for when it has been resolved."""
    if isinstance(value, str) and "${" in value:
        return value
    value = _typed(Settings, key, value)
    if key in CHOICES and value not in CHOICES[key]:
        raise unknown(key, value, CHOICES[key])
    if key == "show" and (strays := [name for name in value if name not in blank()]):
        raise unknown("field", strays[0], blank())
    if key in COUNTS:
        word, least = COUNTS[key]
        if value != word and (type(value) is not int or value < least):
            raise UsageError(f"{key} must be a count or '{word}', not {value!r}")
    elif key == "sampling.min_samples" and value < 2:
        raise UsageError("sampling.min_samples must be 2 or more: an interval needs two samples")
    elif type(value) in (int, float) and not (0 < value < math.inf or (value == 0 and key not in ABOVE_ZERO)):
        raise UsageError(f"{key} must be {'above 0' if key in ABOVE_ZERO else '0 or more'}, not {value}")
    elif value in ("", "???"):
        raise UsageError(f"{key} has no value")
    return value
