"""The tensors that a module holds, and which of another module's each one stands for."""

import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from runner.measure.calls import free_name

PARAMETER, BUFFER, ATTRIBUTE = "_parameters", "_buffers", "__dict__"  # where a module keeps each kind


class MismatchedWeights(ValueError):
    """The reference's state fits the module neither by name nor in order."""


@dataclass(eq=False)
class Held:
    """One tensor of a module. A tied weight has several names, and is kept in several places."""

    tensor: Tensor
    kind: str
    names: list[str] = field(default_factory=list)
    places: list[tuple[nn.Module, str, str]] = field(default_factory=list)  # a submodule, a kind and a key

    def __str__(self) -> str:
        return f"{self.names[0]} {list(self.tensor.shape)}"

    def get(self) -> Any:
        owner, kind, key = self.places[0]
        return getattr(owner, kind)[key]

    def put(self, tensor: Tensor) -> None:
        for owner, kind, key in self.places:
            getattr(owner, kind)[key] = tensor

    @property
    def is_idle_counter(self) -> bool:
        """Batch normalisation counts its calls, but with a momentum it never reads the count."""
        owner, _, key = self.places[0]
        return key == "num_batches_tracked" and getattr(owner, "momentum", None) is not None


State = dict[str, Held]


def state_of(module: nn.Module, taken: Collection[str] = ()) -> State:
    """Parameters, buffers and plain tensor attributes, in the order of their definition, under names not `taken`."""
    found: dict[int, Held] = {}
    for kind in (PARAMETER, BUFFER, ATTRIBUTE):
        for prefix, owner in module.named_modules(remove_duplicate=False):
            for key, tensor in getattr(owner, kind).items():
                if isinstance(tensor, Tensor):
                    held = found.setdefault(id(tensor), Held(tensor, kind))
                    held.names.append(f"{prefix}.{key}".lstrip(".").replace("_orig_mod.", ""))
                    held.places.append((owner, kind, key))
    state: State = {}
    for held in found.values():
        if nn.parameter.is_lazy(held.tensor):
            raise ValueError(f"{type(module).__name__}'s {held.names[0]} has no shape yet; call the module once first")
        state[free_name(held.names[0], [*taken, *state])] = held
    return state


def match(own: State, source: State, changed: Collection[str], who: str) -> dict[Held, str]:
    """For each of `own`, the name in `source` of the tensor to load. Raises MismatchedWeights.

    Every parameter on either side needs a partner, and so does each buffer that the reference changes. Other buffers
    may stay single: a fused kernel has no use for the reference's mask, and may keep tables of its own.
    """
    by_alias = {alias: name for name, held in source.items() for alias in held.names}
    pairs = {
        held: by_alias[alias]
        for held in own.values()
        for alias in held.names
        if alias in by_alias and source[by_alias[alias]].tensor.shape == held.tensor.shape
    }
    mine, theirs = _of_kind(own, PARAMETER), _of_kind(source, PARAMETER)
    if not (set(mine.values()) <= set(pairs) and set(theirs) <= set(pairs.values())):
        ordered = _in_order(mine, theirs, _evident(mine, theirs, pairs)) or _in_order(mine, theirs, {})
        if not ordered:
            misfit = _misfit(mine, theirs, pairs)
            raise MismatchedWeights(f"{who} cannot take the reference's weights, by name or in order: {misfit}")
        pairs = {held: name for held, name in pairs.items() if held.kind == ATTRIBUTE} | ordered
    pairs |= dict(_other_buffers(own, source, pairs))
    for name in changed:
        if name not in pairs.values():
            raise MismatchedWeights(f"{who} has no buffer for {source[name]}, which the reference updates")
    return pairs


def _evident(mine: State, theirs: State, by_name: dict[Held, str]) -> dict[Held, str]:
    """The pairs that need no order: those with the same random values, as from one seed, or else the same name.

    torch lists a module's own parameters before its children's, so replacing a child by bare parameters reorders them.
    """
    drawn = {mark: name for name, held in theirs.items() if (mark := _first_values(held.tensor))}
    pairs = {held: drawn.pop(mark) for held in mine.values() if (mark := _first_values(held.tensor)) in drawn}
    for held, name in by_name.items():
        is_position = any(part.isdigit() for part in name.split("."))  # in a Sequential, from which a layer may be gone
        if held.kind == PARAMETER and name in theirs and not (is_position or held in pairs or name in pairs.values()):
            pairs[held] = name
    return pairs


def _first_values(tensor: Tensor) -> tuple[Any, ...]:
    """Empty where they are all alike, as ones and zeros are, and so tell nothing."""
    values = () if tensor.is_meta else tuple(tensor.detach().flatten()[:8].tolist())
    return (tensor.shape, values) if len(set(values)) > 1 else ()


def _in_order(mine: State, theirs: State, pairs: dict[Held, str]) -> dict[Held, str] | None:
    """`pairs`, and the rest in order, if their shapes agree."""
    mine = {name: held for name, held in mine.items() if held not in pairs}
    theirs = {name: held for name, held in theirs.items() if name not in pairs.values()}
    return pairs | dict(zip(mine.values(), theirs, strict=True)) if _shapes(mine) == _shapes(theirs) else None


def _of_kind(state: State, kind: str) -> State:
    return {name: held for name, held in state.items() if held.kind == kind and not held.is_idle_counter}


def _shapes(state: State) -> list[tuple[int, ...]]:
    return [held.tensor.shape for held in state.values()]


def _other_buffers(own: State, source: State, pairs: dict[Held, str]) -> Iterator[tuple[Held, str]]:
    """Those with no partner yet: each with the next of the same name, or else all in order, if the shapes agree."""
    mine = {name: held for name, held in _of_kind(own, BUFFER).items() if held not in pairs}
    theirs = {name: held for name, held in _of_kind(source, BUFFER).items() if name not in pairs.values()}
    for key, held in list(mine.items()):
        for name, other in theirs.items():
            if (other.places[0][2], other.tensor.shape) == (held.places[0][2], held.tensor.shape):
                del mine[key], theirs[name]
                yield held, name
                break
    yield from (_in_order(mine, theirs, {}) or {}).items()


def _misfit(mine: State, theirs: State, pairs: dict[Held, str]) -> str:
    extra = next((held for held in mine.values() if held not in pairs), None)
    missing = next((held for name, held in theirs.items() if name not in pairs.values()), None)
    if len(mine) == len(theirs):
        unlike = zip(mine.values(), theirs.values(), strict=True)
        extra, missing = next((a, b) for a, b in unlike if a.tensor.shape != b.tensor.shape)
        return f"it has {extra} where the reference has {missing}"
    single = f"nothing takes the reference's {missing}" if missing else f"nothing fills its {extra}"
    return f"it has {len(mine)} parameters and the reference has {len(theirs)}; {single}"


class Snapshot:
    """A module as it is now. Unlike a deep copy, this works for one that holds extensions and compiled methods."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes = [(owner, dict(vars(owner))) for owner in module.modules()]
        self._state = state_of(module)

    def restore(self) -> None:
        for owner, attributes in self._attributes:
            vars(owner).clear()
            vars(owner).update(attributes)
        for held in self._state.values():  # TorchScript keeps them elsewhere
            held.put(held.tensor)

    def restore_to_copies(self) -> None:
        """Restore it, but with copies of its lists and dicts, so that a call cannot alter the snapshot."""
        self.restore()
        for owner, attributes in self._attributes:
            vars(owner).update({key: copy.copy(x) for key, x in attributes.items() if isinstance(x, dict | list | set)})
