"""The operations of a reference whose results jump: selections such as top-k, and thresholds such as rounding."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from runner.checking.accuracy import rounding_unit
from runner.checking.watching import argument

ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "signbit", "bucketize", "histc", "floor_divide"}
COMPARISONS = {"gt", "lt", "ge", "le", "greater", "less", "greater_equal", "less_equal"}
EQUALITIES = {"eq", "ne"}
CASTS = {"to", "type", "type_as", "long", "int", "short", "char", "byte"}
# Their results are continuous, but their gradients jump.
KINKS = {
    *("relu", "relu6", "leaky_relu", "prelu", "selu", "hardtanh", "hardswish", "hardsigmoid", "softshrink"),
    *("abs", "clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "amax", "amin", "l1_loss"),
    *(f"{kind}max_pool{axes}d" for kind in ("", "adaptive_") for axes in (1, 2, 3)),
}


def bare(name: str) -> str:
    """The name that a function shares with its in-place and operator forms."""
    return {"floordiv": "floor_divide"}.get(name.strip("_"), name.strip("_"))


@dataclass(frozen=True)
class Noise:
    """How far rounding can move an operand: in proportion to each value, or to the size of its row."""

    relative: float = 0.0
    absolute: float = 0.0
    proportional: float = math.inf  # a second bound, which holds where nothing cancels
    floor: float = 0.0

    @classmethod
    def between(cls, plain: Tensor, oracle: Tensor, unit: float, tolerance: float) -> "Noise":
        """From the plain reference's own error. `unit` is the least rounding unit to allow for."""
        unit = max(unit, rounding_unit(plain.dtype))
        floor = rounding_unit(torch.promote_types(plain.dtype, torch.float32))
        oracle = oracle.detach().double()
        error, size = (plain.double() - oracle).abs().nan_to_num(0, 0, 0), oracle.abs()
        ratio = float((error / size).nan_to_num(0, math.inf).max())
        rest = float(((error - 2 * unit * size) / _row_size(oracle)).nan_to_num(0, 0, 0).max())
        proportional = max(1.5 * ratio, 2 * unit) if ratio <= 64 * unit else math.inf
        return cls(*(tolerance * x for x in (3 * unit, 2 * max(rest, 0), proportional, floor)))

    def of(self, operand: Tensor) -> Tensor:
        """The bound for each element, in float64."""
        operand = operand.detach().double()
        if not self.relative:
            return torch.zeros_like(operand)
        size, rows = operand.abs(), _row_size(operand)
        bound = self.relative * size + self.absolute * rows
        if math.isfinite(self.proportional):
            bound = torch.minimum(bound, self.proportional * size)
        return torch.where(size > 0, bound + self.floor * rows, 0.0).nan_to_num(0, 0, 0)


def _row_size(x: Tensor) -> Tensor:
    """The RMS along the last axis. The least value is left out, because it may be the filler of a mask."""
    counted = x.isfinite() & (x > x.nan_to_num(math.inf).min())
    return (
        (torch.where(counted, x, 0.0).square().sum(-1, keepdim=True) / counted.sum(-1, keepdim=True).clamp(min=1))
        .sqrt()
        .view(*x.shape[:-1], *[1] * (x.ndim > 0))
    )


@dataclass(frozen=True)
class Ranks:
    """Which places of a ranking along one axis a selection returns."""

    dim: int | None  # None: all the elements, flattened
    descending: bool
    first: int
    count: int
    ordered: bool = True
    stable: bool = False

    @classmethod
    def of(cls, name: str, args: list[Any], keywords: dict[str, Any], result: Any) -> "Ranks | None":
        """None unless the call is a selection that returns indices."""
        if not args or not isinstance(args[0], Tensor) or not args[0].ndim or not args[0].numel() or "out" in keywords:
            return None

        def given(place: int, key: str, default: Any = None) -> Any:
            return argument(args, keywords, place, key, keywords.get("axis", default) if key == "dim" else default)

        if name == "topk":
            return cls(given(2, "dim", -1), given(3, "largest", True), 0, given(1, "k"), given(4, "sorted", True))
        if name in ("sort", "argsort"):
            dim, stable = given(1, "dim", -1), bool(keywords.get("stable"))
            return cls(dim, given(2, "descending", False), 0, args[0].shape[dim], stable=stable)
        if name in ("argmax", "argmin") or (name in ("max", "min") and isinstance(result, tuple)):
            return cls(given(1, "dim"), name.endswith("max"), 0, 1)
        if name == "kthvalue":
            return cls(given(2, "dim", -1), False, given(1, "k") - 1, 1)
        if name == "median" and isinstance(result, tuple):
            return cls(given(1, "dim"), False, (args[0].shape[given(1, "dim")] - 1) // 2, 1)
        return None

    def rows(self, x: Tensor) -> Tensor:
        """A tensor of the operand's shape, with the ranked axis last."""
        return x.flatten() if self.dim is None else x.movedim(self.dim, -1)

    def scores(self, operand: Tensor) -> Tensor:
        """[..., n] in float64, the best largest."""
        scores = self.rows(operand.detach()).double().nan_to_num(math.inf, math.inf, -math.inf)
        return scores if self.descending else -scores

    def choice(self, indices: Tensor, operand_shape: torch.Size) -> Tensor:
        """A tensor of the result's shape as [..., count]."""
        shape = list(operand_shape)
        if self.dim is not None:
            shape[self.dim] = self.count
        return self.rows(indices if self.dim is None else indices.reshape(shape))

    def result(self, choice: Tensor, operand: Tensor, like: Any) -> Any:
        """What the selection returns if it makes that choice, [..., count]."""
        values = self.rows(operand).gather(-1, choice)
        values, indices = (
            x.movedim(-1, self.dim or 0).reshape(indices_of(like).shape).contiguous() for x in (values, choice)
        )
        return type(like)((values, indices)) if isinstance(like, tuple) else indices

    def nudged(self, scores: Tensor, slack: Tensor, lean: Tensor) -> Tensor:
        """The choice once each score has moved by `lean`, from -1 to 1, times its slack. `lean` also breaks ties."""
        order = lean.argsort(dim=-1, descending=True, stable=True)
        ranking = (scores + lean * slack).gather(-1, order).argsort(dim=-1, descending=True, stable=True)
        return order.gather(-1, ranking[..., self.first : self.first + self.count])

    def nearest(self, wanted: Tensor, own: Tensor, scores: Tensor, slack: Tensor) -> Tensor:
        """Row by row, `wanted` if rounding can explain it, and otherwise `own`. Negative entries are left open."""
        wanted = self._completed(wanted.masked_fill(wanted >= scores.shape[-1], -1), scores)
        ranked = wanted.gather(-1, scores.gather(-1, wanted).argsort(dim=-1, descending=True, stable=True))
        distinct = (wanted.sort(-1).values.diff(dim=-1) != 0).all(-1, keepdim=True)
        low, high = (
            x.topk(self.first + self.count).values[..., self.first :] for x in (scores - slack, scores + slack)
        )

        def fits(choice: Tensor) -> Tensor:
            chosen, room = scores.gather(-1, choice), slack.gather(-1, choice)
            return distinct & ((chosen + room >= low) & (chosen - room <= high)).all(-1, keepdim=True)

        if not self.ordered:
            return torch.where(fits(ranked), wanted, own)
        return torch.where(fits(wanted), wanted, torch.where(fits(ranked), ranked, own))

    def _completed(self, wanted: Tensor, scores: Tensor) -> Tensor:
        """Open places get the best of what is left."""
        is_open = wanted < 0
        if not is_open.any():
            return wanted
        taken = torch.zeros_like(scores).scatter_add_(-1, wanted.clamp(min=0), (~is_open).double()) > 0
        order = scores.argsort(dim=-1, descending=True, stable=True)
        left = order.gather(-1, taken.gather(-1, order).byte().argsort(dim=-1, stable=True))
        return torch.where(is_open, left.gather(-1, (is_open.cumsum(-1) - 1).clamp(min=0) + self.first), wanted)


def indices_of(result: Any) -> Tensor:
    return result[1] if isinstance(result, tuple) else result


def threshold_operands(name: str, args: list[Any], keywords: dict[str, Any], dtype: torch.dtype | None) -> list[int]:
    """The places of the arguments that a threshold decides on. `dtype` is the result's, if known."""
    places: tuple[int, ...] = ()
    if name in ROUNDINGS or (name in ("div", "divide") and keywords.get("rounding_mode")):
        places = (0,)
    elif name in COMPARISONS or name in EQUALITIES:
        places = (0, 1)
    elif name == "searchsorted":
        places = (1,)
    elif name in CASTS and dtype not in (None, torch.bool):
        places = (0,) * (dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex))
    floats = (place for place in places if place < len(args) and isinstance(args[place], Tensor))
    return [p for p in floats if args[p].is_floating_point() and args[p].itemsize > 1 and args[p].numel()]


@dataclass
class Decision:
    """One such call, as the plain reference made it."""

    name: str
    shapes: dict[int, torch.Size]  # of the operands, by their places
    result: Tensor  # the indices, for a selection; the operand, for a kink
    ranks: Ranks | None = None
    rounded: dict[int, Tensor] = field(default_factory=dict)  # computed operands, kept until their noise is known
    noise: dict[int, Noise] = field(default_factory=dict)

    @property
    def is_kink(self) -> bool:
        return self.name in KINKS

    def slack(self, place: int, operand: Tensor) -> Tensor:
        return self.noise.get(place, Noise()).of(operand)
