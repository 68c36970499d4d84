"""Names for a case that was made in Python, where no config gives any."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from runner.measure.arguments import Given
from runner.measure.spec import Conditions, Values
from runner.plan.case import slug
from runner.records.provenance import digest
from runner.records.schema import Record

PLAIN = (bool, int, float, str)


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    if hasattr(function, "_orig_mod"):
        return f"compiled {name_of(function._orig_mod)}"
    return str(getattr(function, "__name__", type(function).__name__))


def names_of(functions: Sequence[Callable[..., Any]]) -> list[str]:
    """Those that nothing else tells apart are numbered."""
    keys = [(name_of(function), _knobs(function)) for function in functions]
    return [key[0] + f"#{keys[: place + 1].count(key)}" * (keys.count(key) > 1) for place, key in enumerate(keys)]


def _knobs(function: Callable[..., Any]) -> Values:
    return _plain(function.keywords) if isinstance(function, functools.partial) else {}


def _plain(values: Values) -> Values:
    """The values that a record can hold as they are."""
    return {name: value for name, value in values.items() if type(value) in PLAIN}


def _identity(function: Callable[..., Any] | None) -> list[Any]:
    """What tells apart two functions of one name: a module's sizes, a lambda's code, a closure's numbers."""
    if isinstance(function, functools.partial):
        return [_identity(function.func), [x for x in function.args if type(x) in PLAIN]]
    if isinstance(function, torch.nn.Module):
        return [repr(function), function.training]
    if not inspect.isfunction(function):
        return []
    code = function.__code__
    captured = [*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())]
    body = [code.co_code.hex(), *code.co_names, *code.co_consts] if code.co_name == "<lambda>" else []
    return [x for x in (*captured, *body) if type(x) in PLAIN]


def head_of(
    name: str | None,
    reference: Callable[..., Any],
    label: str,
    function: Callable[..., Any],
    given: Given,
    conditions: Conditions,
) -> Record:
    """The fields that say which case it is. The shape reads as `128x64,64`, and a dimension as `x_0`."""
    sizes = ["x".join(map(str, x.shape)) or "1" for x in given.tensors.values()]
    options, knobs = _plain(given.example), _knobs(function)
    head: Record = {
        "kernel": name or name_of(reference),
        "shape": ",".join(sizes[:4]) + ",…" * (len(sizes) > 4),
        "dims": dims_of(given.example),
        "dtype": str(given.dtype).removeprefix("torch."),
        "backend": label,
        "mode": conditions.mode,
        "seed": conditions.seed,
        "options": options,
        "knobs": knobs,
        "variant": {f"kernel.{key}": x for key, x in options.items()}
        | {f"backend.{key}": x for key, x in knobs.items()},
    }
    forms = [(x.dtype, x.device, x.stride(), x.storage_offset()) for x in given.tensors.values()]
    others = [x for x in given.example.values() if isinstance(x, list | tuple | torch.dtype)]
    unique = digest([head, forms, others, _identity(reference), _identity(function)])[:8]
    return head | {"id": f"{slug(head['kernel'], head['shape'], head['dtype'], label)}-{unique}"}


def dims_of(values: Values) -> dict[str, int]:
    tensors = {name.replace(".", "_"): x for name, x in values.items() if isinstance(x, torch.Tensor)}
    return {f"{name}_{axis}": size for name, x in tensors.items() for axis, size in enumerate(x.shape)}
