"""A captured call as the inputs of an operator."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from runner.checking.given import varied
from runner.checking.inputs import write
from runner.measure import targets
from runner.measure.calls import Arguments
from runner.measure.spec import Operator, Values, is_private
from runner.plan.trees import Tree
from runner.records.captured import CONTAINERS, Capture, check_values, main_dtype, read_capture


def rebuild(capture: Capture, index: int, device: torch.device, dtype: torch.dtype | None = None) -> Arguments:
    """That call's arguments, laid out as they were. With `dtype`, those of the call's main dtype are cast to it."""
    check_values(capture, index)  # again, since it may have changed while the case waited
    call = capture.calls[index]
    stored = load_file(capture.values_file(index)) if call["sha256"] else {}
    generator = torch.Generator(device).manual_seed(index)
    main, tensors = main_dtype(call), []
    for place, form in enumerate(call["tensors"]):
        own = dtype if dtype and form["dtype"] == main else targets.torch_dtype(form["dtype"])
        span = 1 + sum((size - 1) * stride for size, stride in zip(form["shape"], form["strides"], strict=True))
        memory = torch.zeros(form["offset"] + max(span, 0), dtype=own, device=device)
        tensors.append(tensor := memory.as_strided(form["shape"], form["strides"], form["offset"]))
        write(tensor, stored[str(place)] if form["stored"] else _lookalike(form, tensor, generator))

    def decoded(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in CONTAINERS:
            return CONTAINERS[kind](map(decoded, content))
        if kind == "dict":
            return {key: decoded(inner) for key, inner in content.items()}
        if kind == "object":
            raise NotImplementedError(f"the captured call passes a {content}, which a capture cannot store")
        readers: dict[str, Callable[[Any], Any]] = {
            "dtype": targets.torch_dtype,
            "float": float,
            "tensor": tensors.__getitem__,
            "device": lambda _: device,
        }
        return readers[kind](content)

    return [decoded(node) for node in call["args"]], {key: decoded(node) for key, node in call["kwargs"].items()}


def _lookalike(form: Tree, like: Tensor, generator: torch.Generator) -> Tensor:
    """Random values within the range of those that were not stored."""
    if like.is_floating_point() or like.is_complex():
        normal = torch.randn(like.shape, device=like.device, generator=generator)
        return normal.mul_(form["std"]).add_(form["mean"]).clamp_(form["min"], form["max"])
    return torch.randint(int(form["min"]), int(form["max"]) + 1, like.shape, device=like.device, generator=generator)


def remarks(capture: Capture, index: int) -> list[str]:
    missing = sum(not form["stored"] for form in capture.calls[index]["tensors"])
    return [f"the capture had no room for {missing} of these tensors, so their values are random"] * bool(missing)


class Replay:
    """`operator` draws the call's values. `config` has its options, and its sizes if `sized`."""

    def __init__(self, config: Tree, device: torch.device) -> None:
        kernel, shape = config["kernel"], config["shape"]
        capture = read_capture(shape["capture"])
        self.notes = remarks(capture, shape["call"])
        args, kwargs = rebuild(capture, shape["call"], device, targets.torch_dtype(config["dtype"]["torch"]))
        if translator := kernel["replay"].get(capture.function.rpartition(".")[2]):
            args, kwargs = [], targets.load(translator)(*args, **kwargs)
        self.values, options, positional = _bound(config, capture.function, args, kwargs)
        config = config | {"kernel": kernel | {"options": options | kernel["options"]}}
        dims = _sizes(config, self.values)
        self.sized = dims is not None
        self.config = config | {"shape": {"name": shape["name"]} | (dims or kernel["first_shape"])}
        declared = targets.operator_of(self.config, device)
        self.operator: Operator = dataclasses.replace(
            declared,
            make_inputs=varied(self.values),
            positional=positional if declared.positional is None else declared.positional,
            options={name: x for name, x in self.config["kernel"]["options"].items() if name not in self.values},
            constants=[name for name in declared.constants if name in self.values],
            metrics=None,  # they may need inputs that only the operator's own maker draws
        )


def _bound(config: Tree, function: str, args: Any, kwargs: Any) -> tuple[Values, Values, list[str]]:
    """The inputs and the options under the reference's names for them, and the inputs that go by position."""
    kernel = config["kernel"]
    signature = inspect.signature(targets.load(kernel["reference"]))
    try:
        bound = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        cause = f"a call of {function} does not fit the reference of {kernel['name']} ({error})"
        raise NotImplementedError(f"{cause}; the kernel's `replay` key can translate it") from None
    values: Values = {}
    options: Values = {}
    positional: list[str] = []
    for name, value in bound.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            values |= (rest := {f"{name}{place}": x for place, x in enumerate(value)})
            positional += rest
        elif parameter.kind is parameter.VAR_KEYWORD:
            values |= value
        elif parameter.default is parameter.empty or isinstance(value, Tensor):
            values[name] = value
            in_turn = list(signature.parameters).index(name) == len(positional)
            positional += [name] * (in_turn and parameter.kind is not parameter.KEYWORD_ONLY)
        elif value != parameter.default:  # as elsewhere, an option at its default is not passed
            (options if isinstance(value, bool | int | float | str | None) else values)[name] = value
    return values, options, positional


def _sizes(config: Tree, values: Values) -> Tree | None:
    """The operator's dimensions at which it would itself draw tensors of these shapes, if they can be told.

    Each dimension is doubled in turn, without memory. An axis that grows with that one alone gives its size.
    """
    first = config["kernel"]["first_shape"]
    wanted = {(name, axis): n for name, x in values.items() if isinstance(x, Tensor) for axis, n in enumerate(x.shape)}

    def axes(dims: Tree) -> dict[tuple[str, int], int]:
        with torch.device("meta"):
            made = targets.operator_of(config, torch.device("meta"), dims).make_inputs()
        named = made.items() if isinstance(made, dict) else zip(values, made, strict=False)
        tensors = {name: x for name, x in named if isinstance(x, Tensor) and not is_private(name)}
        return {(name, axis): n for name, x in tensors.items() for axis, n in enumerate(x.shape)}

    try:
        base, dims = axes(first), {}
        doubled = {name: axes(first | {name: 2 * size}) for name, size in first.items()}
        for axis, size in base.items():
            if len(movers := [name for name in first if doubled[name][axis] != size]) == 1:
                name, growth = movers[0], doubled[movers[0]][axis] - size
                dims[name] = first[name] + (wanted[axis] - size) * first[name] // growth
        return {name: dims[name] for name in first} if axes(dims) == wanted else None
    except Exception:  # a dimension that is no size, or a maker that needs real values
        return None
