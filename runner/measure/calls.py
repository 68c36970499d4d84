"""Any Python call as named inputs, which is what the checks work on, and those inputs as a call again."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from runner.measure.spec import Values
from runner.measure.targets import parameters

Thunk = Callable[[], Any]
Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def free_name(name: str, taken: Iterable[str]) -> str:
    """A name for an input. It does not start with an underscore, which would keep the input from the function."""
    name, taken = name.lstrip("_") or "input", set(taken)
    while name in taken:
        name += "_"
    return name


def positional_names(function: Callable[..., Any]) -> list[str]:
    """Of a function, or of a module's `forward`."""
    function = getattr(function, "_orig_mod", function)  # what torch.compile has wrapped
    named = parameters(function.forward if isinstance(function, nn.Module) else function)
    return [name for name, parameter in named.items() if parameter.kind < parameter.VAR_POSITIONAL]


def _holds_no_tensor(node: Any) -> bool:
    return not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(node))


class Signature:
    """Which named input goes where in a call. A tensor in a list or a dict is an input too, such as `state.0`."""

    def __init__(self, function: Callable[..., Any], example: Arguments) -> None:
        positional = positional_names(function)
        found, self._structure = self._flatten(example)
        self.names: list[str] = []
        for (_, argument, *inner), _ in found:
            key = _key(argument)
            if isinstance(key, int):
                key = positional[key] if key < len(positional) else f"input{key}"
            self.names.append(free_name(".".join([key, *(str(_key(step)) for step in inner)]), self.names))

    @staticmethod
    def _flatten(arguments: Arguments) -> tuple[list[Any], Any]:
        top = list(arguments[0]), dict(arguments[1])
        return pytree.tree_flatten_with_path(
            top, lambda node: not any(node is part for part in (top, *top)) and _holds_no_tensor(node)
        )

    def values(self, arguments: Arguments) -> Values:
        found, structure = self._flatten(arguments)
        if structure != self._structure:
            raise ValueError("the input maker must give the same arguments, with other values, at every call")
        return dict(zip(self.names, (leaf for _, leaf in found), strict=True))

    def arguments(self, values: Values) -> Arguments:
        return pytree.tree_unflatten([values[name] for name in self.names], self._structure)


def _key(step: Any) -> Any:
    """Of a step in a path through a list, a dict or a named tuple."""
    return next(getattr(step, field) for field in ("idx", "key", "name") if hasattr(step, field))


@dataclass(frozen=True)
class Adapted:
    """A function of named inputs. `stage` does all the work of adapting, so that only the function itself is timed."""

    function: Callable[..., Any]
    signature: Signature
    state: Collection[str]  # the inputs that are a module's state, and no arguments
    scratch: Collection[str]  # the inputs of which it gets copies, which it may overwrite
    load: Callable[[Values, Thunk], Thunk] | None  # given the inputs and the call, puts the state in place
    _copies: Values = field(default_factory=dict)

    def _copy(self, name: str, x: Tensor) -> Tensor:
        """At the same address every time, for the sake of a captured graph."""
        if x.requires_grad:
            with torch.enable_grad():
                return x.clone()
        if name not in self._copies or self._copies[name].dtype != x.dtype:
            self._copies[name] = torch.empty_like(x)
        return self._copies[name].copy_(x)

    def stage(self, /, **values: Any) -> Thunk:
        values |= {name: self._copy(name, values[name]) for name in self.scratch}
        args, keywords = self.signature.arguments(values)
        knobs = {name: x for name, x in values.items() if name not in self.signature.names and name not in self.state}
        call = partial(self.function, *args, **keywords, **knobs)
        return self.load(values, call) if self.load else call

    def __call__(self, /, **values: Any) -> Any:
        result = self.stage(**values)()
        is_set_up = callable(result)  # it has returned the function to measure
        return replace(self, function=result) if is_set_up else result


def bind(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Thunk:
    """As `functools.partial`, but an adapted function does its adapting now."""
    if isinstance(function, partial) and isinstance(function.func, Adapted):
        return function.func.stage(**function.keywords | keywords)
    return function.stage(**keywords) if isinstance(function, Adapted) else partial(function, *args, **keywords)
