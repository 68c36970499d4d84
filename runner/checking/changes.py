"""Other values for an input, made from those that it has and as like them as can be."""

from collections.abc import Callable

import torch
from torch import Tensor

from runner.checking.inputs import distinct, is_float
from runner.measure.spec import Values

Change = Callable[[Tensor], Tensor]


def changed(values: Values, names: list[str], change: Change) -> Values:
    """An expanded input stays expanded."""
    return values | {name: change(distinct(values[name])).expand(values[name].shape) for name in names}


def _numbers(x: Tensor) -> Tensor:
    """A form of any real tensor that can be compared and indexed."""
    return x.float() if x.is_floating_point() and x.itemsize == 1 else x if x.is_floating_point() else x.long()


def value_range(x: Tensor) -> tuple[float, float]:
    low, high = torch.aminmax(x if is_float(x) or x.dtype in (torch.uint8, torch.int32) else _numbers(x))
    return low.item(), high.item()


def is_offsets(x: Tensor) -> bool:
    """Integers in rising order may be the borders of sequences, which must stay in order. 0, 1, 2, … are indices."""
    if x.is_floating_point() or x.dtype == torch.bool or x.ndim != 1:
        return False
    steps = _numbers(x).diff()
    return bool((steps >= 0).all()) and not (x[0] == 0 and bool((steps == 1).all()))


def rolled(x: Tensor, shift: int = 1) -> Tensor:
    """Whole rows move along the first axis that has several, so each stays valid."""
    axis = next((axis for axis, size in enumerate(x.shape) if size > 1), None)
    if axis is None or is_offsets(x):
        return x
    shift = 1 + (shift - 1) % (x.shape[axis] - 1)
    return torch.cat([x.narrow(axis, shift, x.shape[axis] - shift), x.narrow(axis, 0, shift)], axis)


def resampled(x: Tensor) -> Tensor:
    """Elements drawn from its own, with replacement. Offsets stay in order, between the same ends."""
    picked = _numbers(x).flatten()[torch.randint(x.numel(), x.shape, device=x.device)]
    if is_offsets(x):
        picked = picked.sort().values
        picked[0], picked[-1] = x[0], x[-1]
    return picked.to(x.dtype)


def uneven(x: Tensor) -> Tensor:
    """For an input whose elements are all equal: a float keeps its sign, and an integer never grows."""
    chance = torch.rand(x.shape, device=x.device)
    if x.is_floating_point():
        return torch.where(x.float() == 0, chance / 2, x.float() * (1 - chance / 2)).to(x.dtype)
    if x.dtype == torch.bool:
        return x ^ (chance < 0.25)
    wide = x.long()
    return torch.where((chance < 0.25) & (wide > 0), wide // 2, wide).to(x.dtype)


def with_random_signs(x: Tensor) -> Tensor:
    return torch.where(torch.rand(x.shape, device=x.device) < 0.5, -x, x)


def downhill(x: Tensor, slope: Tensor) -> Tensor:
    """A long step against a loss's gradient. Logits then favour their labels, as those of a trained model do."""
    step = 8 * x.float().square().mean().sqrt() * slope / slope.abs().max().clamp(min=1e-30)
    low, high = value_range(x)
    moved = x - distinct(step, like=x)
    return (moved if low < 0 < high else moved.clamp(low, high)).to(x.dtype)
