"""The arguments that a Python caller gave, or that their own function draws."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from runner.checking.given import varied
from runner.checking.inputs import is_float
from runner.errors import suggestion
from runner.measure.calls import Arguments, Signature, positional_names
from runner.measure.spec import Values


class Given:
    """`example` is one set of the arguments, by name, and `draw()` gives further sets."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        maker: Callable[[], Any] | None = None,
    ) -> None:
        """`function` lends its parameters' names. `maker`, if there is one, stands in for `args`."""
        if maker and args:
            raise ValueError("give the arguments themselves or inputs=, not both")
        self._function, self._kwargs, self._maker = function, kwargs, maker
        first = self._made() if maker else (args, kwargs)
        self.signature = Signature(function, first)
        self.example = self.signature.values(first)
        self.draw: Callable[[], Values] = (
            (lambda: self.signature.values(self._made())) if maker else varied(self.example)
        )
        self.tensors = {name: x for name, x in self.example.items() if isinstance(x, Tensor)}
        if not self.tensors:
            raise ValueError("pass the function's tensors as inputs, so that their values can be varied and checked")
        tensors = list(self.tensors.values())
        self.device = next((x for x in tensors if not x.is_cpu), tensors[0]).device
        self.dtype = next(filter(is_float, tensors), tensors[0]).dtype

    def _made(self) -> Arguments:
        """A maker returns a list of arguments, a single one, or a dict of them by name."""
        assert self._maker
        made = self._maker()
        if not isinstance(made, Mapping):
            return made if isinstance(made, tuple | list) else [made], self._kwargs
        named, args = dict(made), []
        for name in positional_names(self._function):  # by position, since a kernel may have other names for them
            if name not in named:
                break
            args.append(named.pop(name))
        return args, named | dict(self._kwargs)

    def tensors_named(self, names: Sequence[str]) -> list[str]:
        """Those tensors, and the ones inside the lists or dicts of those names."""
        found = []
        for name in [names] if isinstance(names, str) else names:
            inside = [other for other in self.tensors if f"{other}.".startswith(f"{name}.")]
            if not inside:
                raise ValueError(f"there is no tensor argument '{name}'; {suggestion(name, self.tensors)}")
            found += inside
        return found
