"""Drawing inputs, and holding them in guarded buffers whose values can be swapped."""

import shlex
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from runner.checking.poison import POISON
from runner.measure.spec import Conditions, Operator, Values
from runner.measure.targets import parameters, torch_dtype

GUARD = 512  # bytes of poison on each side of an input; it keeps the allocator's alignment
UPSTREAM = "upstream gradient of "  # and an output's name: such an input goes to the backward


def is_float(value: Any) -> bool:
    """8-bit floats are quantised data: they are neither scaled nor differentiated."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1


def named_inputs(operator: Operator) -> Values:
    """What the input maker gives. A list takes the names of the reference's parameters."""
    made = operator.make_inputs()
    if isinstance(made, Mapping):
        return dict(made)
    made = made if isinstance(made, tuple | list) else [made]
    named = [name for name, p in parameters(operator.reference or dict).items() if p.kind < p.VAR_POSITIONAL]
    return {named[i] if i < len(named) else f"input{i}": value for i, value in enumerate(made)}


def draw(operator: Operator, conditions: Conditions, index: int, cast: Mapping[str, str]) -> Values:
    """The index-th set of inputs for this seed, rounded to the dtype contract."""
    torch.manual_seed((conditions.seed * 1009 + index) % 2**63)
    values, recipe = named_inputs(operator), conditions.recipe
    for name, value in values.items():
        if isinstance(value, Tensor):
            values[name] = value = value.detach().to(conditions.device)
        if not is_float(value):
            continue
        if recipe.scale != 1 and name not in operator.no_gradient:
            value = value * recipe.scale
        if recipe.random_signs and name not in operator.no_gradient:
            value = torch.where(torch.rand(value.shape, device=value.device) < 0.5, -value, value)
        if recipe.negative and name not in operator.no_gradient and (value > 0).any() and (value < 0).any():
            value = -value.abs()
        if name in cast:
            value = value.to(operator.dtype if cast[name] == "case" else torch_dtype(cast[name]))
        values[name] = value
    return values


def _strides(x: Tensor, layout: str | None) -> tuple[int, ...]:
    if layout in (None, "expanded") or x.ndim == 0:
        return x.stride()
    if layout not in ("padded", "interleaved"):
        raise ValueError(f"unknown layout '{layout}'; choose padded or interleaved")
    inner = 2 if layout == "interleaved" or x.ndim == 1 else 1
    step, outer = x.shape[-1] * inner + 16, []
    for size in x.shape[:-1]:  # the first axis varies fastest, which is the reverse of the usual order
        outer.append(step)
        step *= size
    return (*outer, inner)


def distinct(x: Tensor, like: Tensor | None = None) -> Tensor:
    """`x` without the repeats along the axes on which it, or `like`, is expanded."""
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in (x if like is None else like).stride())]


def write(target: Tensor, value: Tensor) -> None:
    """copy_, but also into an expanded tensor."""
    distinct(target).copy_(distinct(value, like=target))


class Slot:
    """One input's memory layout, with an image of those bytes, guards included, for each draw."""

    def __init__(self, example: Tensor, layout: str | None, offset: int = 0) -> None:
        """The example's address keeps its misalignment, and moves by `offset` elements more."""
        self.shape, self.dtype, self.strides = example.shape, example.dtype, _strides(example, layout)
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        self.start = (GUARD + example.data_ptr() % (256 if example.is_cuda else 64)) // example.itemsize + offset
        self.size = GUARD + -(-(self.start + max(span, 0)) * example.itemsize // 8) * 8
        self.images: list[Tensor] = []

    def add(self, value: Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise ValueError("the input maker must give the same shapes and dtypes at every call")
        image = torch.full((self.size,), POISON, dtype=torch.uint8, device=value.device).view(torch.int64)
        write(self.view(image), value)
        self.images.append(image)

    def view(self, memory: Tensor) -> Tensor:
        """A tensor on that memory, with a version counter of its own."""
        empty = torch.empty(0, dtype=self.dtype, device=memory.device)
        return empty.set_(memory.untyped_storage(), self.start, self.shape, self.strides)


class Buffers:
    """The tensors that a function is called with. Loading a draw changes their values and nothing else."""

    def __init__(self, slots: dict[str, Slot], others: list[Values]) -> None:
        self.slots, self.others = slots, others
        self.memory = {name: torch.empty_like(slot.images[0]) for name, slot in slots.items()}
        self.tensors = {name: slot.view(self.memory[name]) for name, slot in slots.items()}

    def load(self, index: int) -> Values:
        for name, slot in self.slots.items():
            self.memory[name].copy_(slot.images[index])
            if self._reshaped(name):
                self.tensors[name] = slot.view(self.memory[name])
        return {name: self.tensors.get(name, value) for name, value in self.others[index].items()}

    def _reshaped(self, name: str) -> bool:
        tensor, slot = self.tensors[name], self.slots[name]
        moved = tensor.numel() > 0 and tensor.data_ptr() != self.memory[name].data_ptr() + slot.start * tensor.itemsize
        return moved or (tensor.shape, tensor.stride()) != (slot.shape, slot.strides)

    def damage(self, index: int, inplace: set[str]) -> str | None:
        """What has happened to the inputs since that draw was loaded, other than declared writes."""
        changed = []
        for name, slot in self.slots.items():
            if self._reshaped(name):
                return f"changed the shape, strides or storage of its input {name}"
            if torch.equal(self.memory[name], slot.images[index]):
                continue
            rest = self.memory[name].clone()
            write(slot.view(rest), slot.view(slot.images[index]))
            if not torch.equal(rest, slot.images[index]):
                return f"wrote outside the elements of its input {name}"
            changed.append(name)
        words = {name: "upstream" if name.startswith(UPSTREAM) else name for name in changed}
        if undeclared := [name for name in changed if name not in inplace and words[name] not in inplace]:
            names = list(dict.fromkeys(words.values()))
            override = shlex.quote(f"+backend.inplace=[{','.join(names)}]")
            return f"changed its input {undeclared[0]} (if it should, add {override} or, in Python, inplace={names})"
        return None
