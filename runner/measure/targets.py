"""From a case's config to callables: `_target_`s are instantiated here."""

import ast
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from runner.errors import suggestion
from runner.measure import extensions
from runner.measure.spec import Backend, Operator, Outputs, Values
from runner.plan import native
from runner.plan.problem_files import with_sizes
from runner.plan.schema import as_target
from runner.plan.trees import Tree


class MissingTarget(ImportError):
    """The named file, module or function does not exist."""


def extend_path(folders: Iterable[str]) -> None:
    sys.path.extend(folder for folder in folders if folder not in sys.path)


def _find_file(source: str) -> Path:
    path = next((found for folder in ("", *sys.path) if (found := Path(folder, source)).is_file()), None)
    if path is None:
        raise MissingTarget(f"no {'Python ' * source.endswith('.py')}file {source}")
    return path.resolve()


def load_file(source: str, sizes: Tree | None = None) -> ModuleType:
    """A Python file as a module, run once. `sizes` replace the module-level values of those names."""
    path, sizes = _find_file(source), sizes or {}
    name = path.stem
    while name in sys.modules or name in sys.stdlib_module_names or "." in name:
        loaded = getattr(sys.modules.get(name), "__dict__", {})
        if (loaded.get("__file__"), loaded.get("__sizes__", {})) == (str(path), sizes):
            return sys.modules[name]
        name = name.replace(".", "_") + "_"
    extend_path([str(path.parent)])  # for the file's own helpers
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    vars(module)["__sizes__"] = sizes
    # Cached bytecode goes by size and whole seconds, so it can hide a quick edit.
    exec(compile(with_sizes(ast.parse(path.read_bytes(), str(path)), sizes), str(path), "exec"), vars(module))
    return module


def _locate(target: str, sizes: Tree | None = None) -> Callable[..., Any]:
    """FILE.py:NAME, FILE.cu:NAME or MODULE:NAME."""
    source, _, names = target.rpartition(":")
    found: Any
    try:
        if source.endswith(native.SUFFIXES):
            found, names = extensions.build(_find_file(source), names), names.rpartition(".")[2]
        else:
            found = load_file(source, sizes) if source.endswith(".py") else importlib.import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            raise MissingTarget(f"no module named '{error.name}'") from None
        raise
    for name in names.split("."):
        if not hasattr(found, name):
            public = (other for other in dir(found) if not other.startswith("_"))
            raise MissingTarget(f"{source} has no '{name}'; {suggestion(name, public)}")
        found = getattr(found, name)
    if not callable(found):
        raise MissingTarget(f"{target} is not a function")
    return found


def load(node: Tree | str, sizes: Tree | None = None) -> Callable[..., Any]:
    """The function that a node names, with the node's other keys bound as keywords."""
    keywords = dict(as_target(node))
    target = keywords.pop("_target_")
    keywords.pop("_partial_", None)
    if ":" not in target:
        try:
            bound = instantiate({"_target_": target} | keywords, _partial_=True, _convert_="all")
        except InstantiationException:  # Hydra's message hides the cause, so meet it again
            _locate(":".join(target.rsplit(".", 1)) if "." in target else f"builtins:{target}")
            raise
        return bound if bound.keywords else bound.func
    function = _locate(target, sizes)
    return functools.partial(function, **instantiate(keywords, _convert_="all")) if keywords else function


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def call_with(function: Callable[..., Any], given: Tree, on_request: Tree) -> Any:
    """Pass what the signature names; `**kwargs` takes all of `given`."""
    named = parameters(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
    keywords = {name: value for name, value in given.items() if takes_all or name in named}
    return function(**keywords, **{name: value for name, value in on_request.items() if name in named})


def torch_dtype(name: str) -> torch.dtype:
    short = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
    dtype = getattr(torch, short.get(name, str(name).removeprefix("torch.")), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"'{name}' is not a torch dtype")
    return dtype


def dims_of(config: Tree) -> Tree:
    return {name: value for name, value in config["shape"].items() if name != "name"}


def cost_of(config: Tree) -> dict[str, float]:
    """FLOPs and bytes of one call, and whatever else the operator's `cost` reports."""
    kernel = config["kernel"]
    if kernel["cost"] is None:
        return {}
    if config["mode"] == "fwdbwd":  # an operator describes a forward and a backward, and a training step is both
        forward, backward = (cost_of(config | {"mode": mode}) for mode in ("fwd", "bwd"))
        return {key: forward[key] + backward[key] for key in ("flops", "bytes") if key in forward and key in backward}
    function = load(kernel["cost"])
    given = dims_of(config) | {"dtype": torch_dtype(config["dtype"]["torch"])}
    cost = call_with(function, given, kernel["options"] | {"mode": config["mode"]})
    cost = dict(cost) if isinstance(cost, Mapping) else dict(zip(("flops", "bytes"), cost, strict=True))
    describes_this_mode = config["mode"] == "fwd" or "mode" in parameters(function)
    return cost if describes_this_mode else {}


def _metrics(node: Tree | str | None, options: Tree) -> Callable[[Outputs, Values], Mapping[str, float]] | None:
    if not node:
        return None

    def call(outputs: Outputs, values: Values) -> Mapping[str, float]:
        given = values | outputs
        return call_with(load(node), given, {name: x for name, x in options.items() if name not in given})

    return call


def operator_of(config: Tree, device: torch.device, dims: Tree | None = None) -> Operator:
    kernel = config["kernel"]
    dtype = torch_dtype(config["dtype"]["torch"])
    maker = load(kernel["inputs"])
    given = (dims or dims_of(config)) | {"dtype": dtype, "device": device}
    with_recipe = functools.partial(maker, **config["recipe"]["inputs"])
    mode = "fwd" if config["mode"] == "fwd" else "bwd"  # a training step takes the inputs of a backward
    return Operator(
        make_inputs=functools.partial(call_with, with_recipe, given, kernel["options"] | {"mode": mode}),
        reference=load(kernel["reference"]),
        dtype=dtype,
        oracle=kernel["oracle"] and load(kernel["oracle"]),
        metrics=_metrics(kernel["metrics"], kernel["options"]),
        check=load(kernel["check"]) if kernel.get("check") else None,
        precision=torch_dtype(kernel["precision"]),
        # An option that the input maker takes is its to turn into inputs.
        options={name: value for name, value in kernel["options"].items() if name not in parameters(maker)},
        stages=kernel.get("stages", ()),  # a config that an earlier release froze for SLURM has none
        **{
            key: kernel[key]
            for key in ("tolerance", "positional", "constants", "inplace", "cast", "optional_outputs", "axes")
        },
    )


def backend_of(node: Tree) -> Backend:
    def load_backend() -> Callable[..., Any]:
        for name, value in node["environ"].items():
            os.environ.setdefault(name, str(value))
        return load(node["_target_"], node.get("sizes"))

    def late(key: str) -> Callable[[Any], Any] | None:
        adapter = functools.cache(lambda: load(node[key]))
        return (lambda value: adapter()(value)) if node.get(key) else None

    return Backend(
        name=node["name"],
        load=load_backend,
        knobs={name: value for name, value in node["knobs"].items() if value is not None},
        inplace=node["inplace"],
        cast=node["cast"],
        adapt_inputs=late("adapt_inputs"),
        adapt_outputs=late("adapt_outputs"),
        adapt_gradients=late("adapt_gradients"),
        metrics=_metrics(node.get("metrics"), {}),  # a config that an earlier release froze for SLURM has none
    )
