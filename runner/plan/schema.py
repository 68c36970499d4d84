"""The keys that kernels, backends, recipes and settings may have, with their defaults and checks."""

import math
from typing import Any

from runner.errors import UsageError, suggestion, unknown
from runner.plan.trees import Tree, leaves, merge
from runner.records.schema import blank

KERNEL: Tree = {
    "description": "",
    "inputs": None,
    "reference": None,
    "oracle": None,
    "cost": None,
    "metrics": None,
    "precision": "float64",
    "tolerance": 1.0,
    "options": {},
    "positional": None,
    "constants": [],
    "inplace": [],
    "cast": {},
    "optional_outputs": [],
    "axes": [],
    "stages": [],
    "default_shape": None,
    "shapes": {},
    "dtypes": ["bf16", "fp16", "fp32"],
    "recipes": {},
    "backends": {},
    "baselines": [],
}
BACKEND: Tree = {
    "_target_": None,
    "knobs": {},
    "requires": [],
    "install": None,
    "devices": ["cuda", "cpu"],
    "min_sm": None,
    "max_sm": None,
    "dtypes": None,
    "interpreter": None,
    "environ": {},
    "inplace": [],
    "cast": {},
    "adapt_inputs": None,
    "adapt_outputs": None,
    "metrics": None,
    "flags": [],
}
RECIPE: Tree = {"inputs": {}, "scale": 1.0, "random_signs": False, "layout": None}
DTYPE: Tree = {"torch": None}

TARGETS = ("inputs", "reference", "oracle", "cost", "metrics")
CHOICES = {
    "device": ("auto", "cuda", "cpu"),
    "mode": ("fwd", "bwd"),
    "timer": ("auto", "cupti", "events", "graph", "wall", "none"),
    "wandb.mode": ("auto", "online", "offline", "disabled"),
}
MAY_BE_ZERO = ("seed", "sampling.warmup_s", "sampling.budget_s", "sampling.precision")
KINDS = {
    dict: "a mapping",
    list: "a list",
    str: "text",
    bool: "true or false",
    float: "a number",
    int: "a whole number",
}


def same_kind(value: Any, example: Any) -> bool:
    if isinstance(example, float):
        return type(value) in (int, float) and math.isfinite(value)
    return example is None or type(value) is type(example)


def complete(defaults: Tree, node: Tree, where: str) -> Tree:
    """`node` with the defaults filled in. An unknown key or a value of the wrong kind is refused."""
    node = {key: value for key, value in node.items() if value is not None and key != "name"}
    for key, value in node.items():
        if key not in defaults:
            raise UsageError(f"{where}: unknown key '{key}'; {suggestion(str(key), defaults)}")
        if not same_kind(value, defaults[key]):
            raise UsageError(f"{where}: {key} must be {KINDS[type(defaults[key])]}, not {value!r}")
    return merge(defaults, node)


def as_target(node: Any) -> Any:
    """A bare path is short for {_target_: path}."""
    return {"_target_": node} if isinstance(node, str) else node


def complete_kernel(node: Tree, where: str) -> Tree:
    kernel = complete(KERNEL, node, where)
    for key in ("inputs", "reference", "shapes", "dtypes"):
        if not kernel[key]:
            raise UsageError(f"{where}: a kernel needs '{key}'")
    for key in TARGETS:
        kernel[key] = target = as_target(kernel[key])
        if target is not None and not (isinstance(target, dict) and isinstance(target.get("_target_"), str)):
            raise UsageError(f"{where}: {key} must name a function, as in my_module.{key}")
    kernel["backends"] = {name: as_target(entry) for name, entry in kernel["backends"].items()}
    for table in ("shapes", "backends", "recipes"):
        kernel[table] = {str(name): entry for name, entry in kernel[table].items()}
        for name, entry in kernel[table].items():
            if not isinstance(entry, dict | None):
                raise UsageError(f"{where}: {table}.{name} must be a mapping, not {entry!r}")
    kernel["default_shape"] = str(kernel["default_shape"] or next(iter(kernel["shapes"])))
    for key, names, table in (
        ("default_shape", [kernel["default_shape"]], "shapes"),
        ("baselines", kernel["baselines"], "backends"),
    ):
        for name in names:
            if name not in kernel[table]:
                raise UsageError(f"{where}: {key} names '{name}'; {suggestion(str(name), kernel[table])}")
    if kernel["tolerance"] <= 0 or kernel["precision"] not in ("float32", "float64"):
        raise UsageError(f"{where}: tolerance must be above 0, and precision float32 or float64")
    return kernel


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


def check_setting(key: str, value: Any, defaults: Tree) -> None:
    default = dict(leaves(defaults))[key]
    if key in CHOICES:
        if value not in CHOICES[key]:
            raise unknown(key, value, CHOICES[key])
    elif key == "show" and isinstance(value, list):
        for name in value:
            if name not in blank():
                raise unknown("field", name, blank())
    elif key == "gpus":
        if value != "all" and (type(value) is not int or value < 1):
            raise UsageError(f"gpus must be a count or 'all', not {value!r}")
    elif default is None or key == "baseline":
        if not isinstance(value, str | None) or value == "":
            raise UsageError(f"{key} must be text, not {value!r}")
    else:
        example = 1.0 if key == "timeout" else default
        if not same_kind(value, example):
            raise UsageError(f"{key} must be {KINDS[type(example)]}, not {value!r}")
        if type(example) in (int, float) and (value < 0 or (value == 0 and key not in MAY_BE_ZERO)):
            raise UsageError(f"{key} must be {'0 or more' if key in MAY_BE_ZERO else 'above 0'}, not {value}")
        if key == "sampling.min_samples" and value < 2:
            raise UsageError("sampling.min_samples must be 2 or more: an interval needs two samples")
