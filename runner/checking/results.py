"""A function's result, which may nest tensors, numbers and None, as one flat set of named leaves."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.measure.spec import Outputs, Values, Wrong


def _children(node: Any) -> dict[Any, Any] | None:
    """A container's items by key, field or position. None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, tuple | list):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def name_outputs(result: Any) -> Values:
    """The top level of a result by name: a dict's keys, or out, or out0, out1, …"""
    children = _children(result)
    if children is None:
        return {} if result is None else {"out": result}
    return {f"out{key}" if isinstance(key, int) else str(key): child for key, child in children.items()}


def leaves(named: Values) -> Values:
    """Everything inside, under names such as out1.0 and state.keys."""
    found: Values = {}
    for name, node in named.items():
        children = _children(node)
        if isinstance(node, tuple):  # a named tuple and a plain one are the same result
            children = dict(enumerate(node))
        found |= {name: node} if children is None else leaves({f"{name}.{key}": x for key, x in children.items()})
    return found


def is_numeric(leaf: Any) -> bool:
    """Whether the leaf is a number or a NumPy array, either of which is judged as a tensor."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, numbers.Complex)


def as_tensor(leaf: Any, real: torch.dtype) -> Tensor:
    """A numeric leaf as a tensor. A Python float has no dtype of its own, and gets `real`."""
    if isinstance(leaf, np.ndarray | np.generic):
        return torch.from_numpy(np.array(leaf))
    return torch.tensor(leaf, dtype=real if isinstance(leaf, float) else None)


def split(found: Values, real: torch.dtype) -> tuple[Outputs, Values]:
    """The leaves that are compared as tensors, and the rest (None, text, dtypes), which must simply be equal."""
    converted = {name: as_tensor(leaf, real) if is_numeric(leaf) else leaf for name, leaf in found.items()}
    tensors = {name: leaf for name, leaf in converted.items() if isinstance(leaf, Tensor)}
    return tensors, {name: leaf for name, leaf in converted.items() if name not in tensors}


def matched(result: Any, names: list[str], wanted: list[str], literals: Values, optional: Sequence[str]) -> Values:
    """A function's leaves under the reference's names. Raises Wrong unless the result has the reference's form.

    `names` is the top level of the reference's result, `wanted` its tensors and numbers, and `literals` the rest.
    """
    named = name_outputs(result)
    if isinstance(result, tuple | list) or _children(result) is None:
        if len(named) > len(names):
            raise Wrong(f"returns {len(named)} outputs, expected {len(names)}: {', '.join(names)}")
        named = dict(zip(names, named.values(), strict=False))
    found = {name: leaf for name, leaf in leaves(named).items() if leaf is not None}
    if strays := [name for name in found if name not in wanted and name not in literals]:
        raise Wrong(f"returns an output '{strays[0]}', expected {', '.join([*wanted, *literals])}")
    for name, literal in literals.items():
        leaf = found.get(name)
        is_opaque = type(leaf).__eq__ is object.__eq__ and not isinstance(leaf, torch.dtype | Enum)
        if type(leaf) is not type(literal) or not (is_opaque or leaf == literal):
            raise Wrong(f"{name} is {'a tensor' if isinstance(leaf, Tensor) else repr(leaf)}, expected {literal!r}")
    for name in wanted:
        if name not in found and name not in optional:
            raise Wrong(f"does not return {name}")
    return {name: found[name] for name in wanted if name in found}
