"""Seeing, and changing, the torch functions that a reference calls."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]


class Watcher(TorchFunctionMode):
    """Inside it, `call` stands in for every torch function and tensor method."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(getattr(func, "__name__", ""), func, list(args), dict(kwargs or {}))

    def call(self, name: str, function: Function, args: list[Any], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError


@contextlib.contextmanager
def watched(*watchers: Watcher | None) -> Iterator[None]:
    """Compiled code runs eagerly inside, so that its operations can be seen."""
    with contextlib.ExitStack() as stack:
        if any(watchers) and "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for watcher in filter(None, watchers):
            stack.enter_context(watcher)
        yield


def argument(args: list[Any], keywords: dict[str, Any], place: int, name: str, default: Any = None) -> Any:
    return args[place] if place < len(args) else keywords.get(name, default)


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")
