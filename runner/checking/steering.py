"""Recording the decisions of the plain reference, and making the oracle take others that are as good."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.checking.decisions import (
    CASTS,
    EQUALITIES,
    KINKS,
    Decision,
    Noise,
    Ranks,
    bare,
    indices_of,
    threshold_operands,
)
from runner.checking.watching import Function, Watcher, is_in_place

Key = tuple[str, int]  # a function's name, and the number of the call among those of that name
FIRST_TAG = 2**40
MOST_ELEMENTS = 2**31  # of the operands that are kept
MOVES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "movedim", "t"),
    *("contiguous", "clone", "detach", "getitem", "get", "narrow", "flip", "roll", "expand", "repeat", "pad"),
    *(
        "cat",
        "concat",
        "stack",
        "gather",
        "take_along_dim",
        "index_select",
        "masked_fill",
        "where",
        "repeat_interleave",
    ),
}
EXACT = (
    MOVES
    | CASTS
    | {
        *("float", "double", "abs", "neg", "relu", "clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum"),
        *("amax", "amin", "max", "min", "topk", "sort", "kthvalue", "median", "cummax", "tril", "triu"),
        *("full_like", "zeros_like", "ones_like", "rand_like", "randn_like", "new_full", "new_tensor", "new_zeros"),
    }
)


def _tensors(items: Any) -> list[Tensor]:
    if isinstance(items, list | tuple):
        return [x for item in items for x in _tensors(item)]
    return [items] if isinstance(items, Tensor) and items.layout == torch.strided else []


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _with_slope_at(point: Tensor, own: Tensor, run: Function, args: list[Any]) -> Tensor:
    """`own`, the result at `args`, with the gradient that it would have if the first of them were `point`."""
    there = run(args[0] + (point - args[0]).detach().nan_to_num(0, 0, 0), *args[1:])
    return there + (own - there).detach().nan_to_num(0, 0, 0)


class Recorder(Watcher):
    """Notes each decision, which operands rounding has touched, and where each selected index ends up.

    Every index gets a tag. A shadow tensor of tags goes through the same reshaping as the indices do.
    """

    def __init__(self) -> None:
        self.decisions: dict[Key, Decision] = {}
        self.first_tags: dict[Key, int] = {}
        self._counts: Counter[str] = Counter()
        self._is_rounded: dict[int, bool] = {}
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}  # the tensor is held so that its id stays its own
        self._next_tag, self._kept = FIRST_TAG, 0

    def tags(self, x: Any) -> Tensor | None:
        return self._shadows[id(x)][1] if id(x) in self._shadows else None

    def call(self, name: str, function: Function, args: list[Any], keywords: dict[str, Any]) -> Any:
        self._counts[name] += 1
        key, kind, operands = (name, self._counts[name]), bare(name), list(args)
        if is_in_place(name) and threshold_operands(kind, args, keywords, None):
            operands[0] = args[0].detach().clone()
        rounded = [isinstance(x, Tensor) and any(self._is_rounded.get(_storage(y)) for y in _tensors(x)) for x in args]
        if kind in KINKS and args and rounded[0] and args[0].requires_grad:
            point = args[0].detach().clone()
            self._note(key, Decision(kind, {0: point.shape}, point, rounded={0: point}))
        result = function(*args, **keywords)
        ranks = Ranks.of(kind, args, keywords, result)
        places = [0] if ranks else threshold_operands(kind, args, keywords, getattr(result, "dtype", None))
        self._follow_tags(name, function, args, keywords, result, ranks)
        if places and (ranks or any(rounded[place] for place in places)):
            kept = {p: operands[p].detach().clone() for p in places if rounded[p] and operands[p].is_floating_point()}
            self._note(key, Decision(kind, {p: args[p].shape for p in places}, indices_of(result), ranks, kept))
        self._follow_rounding(name, args, keywords, result, is_threshold=bool(places) and not ranks)
        return result

    def _note(self, key: Key, decision: Decision) -> None:
        self._kept += sum(x.numel() for x in decision.rounded.values())
        if self._kept > MOST_ELEMENTS:
            raise MemoryError("too many decisions to follow")
        made, self.decisions[key] = decision.result, decision
        decision.result = made.detach().clone()
        if decision.ranks and id(made) not in self._shadows:
            self.first_tags[key], self._next_tag = self._next_tag, self._next_tag + made.numel()
            tags = torch.arange(self.first_tags[key], self._next_tag, device=made.device)
            self._shadows[id(made)] = made, tags.view(made.shape)

    def _follow_rounding(
        self, name: str, args: list[Any], keywords: dict[str, Any], result: Any, is_threshold: bool
    ) -> None:
        sources = _tensors([args, list(keywords.values())])
        storages = {_storage(x) for x in sources}
        inherited = any(self._is_rounded.get(storage) for storage in storages)
        for x in _tensors(args[0] if name == "__setitem__" else result):
            if name == "__setitem__" or name == "copy_":
                self._is_rounded[_storage(x)] = inherited
            elif _storage(x) not in storages or is_in_place(name) or name.startswith("__i"):
                narrows = bare(name) in CASTS and x.itemsize < args[0].itemsize
                computed = inherited or narrows or (bool(sources) and bare(name) not in EXACT)
                self._is_rounded[_storage(x)] = computed and x.is_floating_point() and not is_threshold

    def _follow_tags(
        self, name: str, function: Function, args: list[Any], keywords: dict[str, Any], result: Any, ranks: Ranks | None
    ) -> None:
        kind = bare(name)
        if kind == "setitem" and (tags := self.tags(args[2])) is not None:
            empty = torch.zeros_like(args[0], dtype=torch.int64)
            self._shadows.setdefault(id(args[0]), (args[0], empty))[1][args[1]] = tags
        moved = args[1:] if kind == "where" and name and self.tags(args[0]) is None else args[:1]
        tagged = [x for x in _tensors(moved) if id(x) in self._shadows]
        if not tagged or not _tensors(result):
            return
        tags = self._shadows[id(tagged[0])][1]
        if kind == "sort" and ranks:
            self._shadows[id(result[0])] = result[0], tags.gather(ranks.dim or 0, result[1])
        elif isinstance(result, Tensor) and (kind in CASTS or kind in ("add", "sub", "radd", "iadd")):
            self._shadows[id(result)] = result, tags.expand(result.shape).clone()
        elif isinstance(result, Tensor) and kind in MOVES:
            swap = {id(x): self._shadows[id(x)][1] for x in tagged}
            shadows = [
                [swap.get(id(x), x) for x in a] if a is args[0] and isinstance(a, list | tuple) else swap.get(id(a), a)
                for a in args
            ]
            self._shadows[id(result)] = result, function(*shadows, **keywords)


class Steering(Watcher):
    """Runs the oracle, and lets `steer` replace the result of each recorded decision."""

    def __init__(self, decisions: dict[Key, Decision]) -> None:
        self.decisions = decisions
        self._counts: Counter[str] = Counter()

    def call(self, name: str, function: Function, args: list[Any], keywords: dict[str, Any]) -> Any:
        self._counts[name] += 1
        key = name, self._counts[name]
        decision = self.decisions.get(key)
        if not decision or any(
            p >= len(args) or getattr(args[p], "shape", None) != s for p, s in decision.shapes.items()
        ):
            return function(*args, **keywords)

        overwrites = is_in_place(name) or keywords.get("inplace")

        def run(*operands: Any) -> Any:
            first = operands[0].clone() if overwrites else operands[0]
            return function(first, *operands[1:], **keywords)

        result = self.steer(key, decision, run, args)
        return args[0].copy_(result) if overwrites else result

    def steer(self, key: Key, decision: Decision, run: Function, args: list[Any]) -> Any:
        raise NotImplementedError


class Following(Steering):
    """Takes the plain reference's decisions. What then differs between the operands is rounding, which it measures."""

    def __init__(self, decisions: dict[Key, Decision], unit: float, tolerance: float) -> None:
        super().__init__(decisions)
        self.unit, self.tolerance = unit, tolerance

    def steer(self, key: Key, decision: Decision, run: Function, args: list[Any]) -> Any:
        own, ranks = run(*args), decision.ranks
        rows = ranks.rows if ranks else lambda x: x
        for place, plain in decision.rounded.items():
            is_whole = decision.name in CASTS and not own.is_floating_point() and bool((args[place].frac() == 0).all())
            if not is_whole:  # codes that were rounded before a zero point was added are not rounded again
                decision.noise[place] = Noise.between(rows(plain), rows(args[place]), self.unit, self.tolerance)
        decision.rounded = {}
        if ranks:
            return ranks.result(ranks.choice(decision.result, args[0].shape), args[0], own)
        if decision.is_kink:
            return _with_slope_at(decision.result, own, run, args)
        taken = decision.result.to(own.dtype, copy=True)
        return own + (taken - own).detach() if own.requires_grad and own.itemsize > 1 else taken


class Nudging(Steering):
    """Takes the wanted choices where they are valid. Any other operand moves by its slack times `lean`, -1 to 1."""

    def __init__(
        self,
        decisions: dict[Key, Decision],
        wanted: dict[Key, Tensor],
        lean: Callable[[Decision, Tensor], Tensor | None],
    ) -> None:
        super().__init__(decisions)
        self.wanted, self.lean = wanted, lean

    def steer(self, key: Key, decision: Decision, run: Function, args: list[Any]) -> Any:
        own = run(*args)
        if decision.ranks:
            return self._select(key, decision, decision.ranks, own, args[0])
        moved = list(args)
        for place in decision.noise if decision.name not in EQUALITIES else ():
            if (lean := self.lean(decision, args[place])) is not None:
                step = lean.sign() * decision.slack(place, args[place]) * (-1) ** place
                moved[place] = args[place] + step.to(args[place].dtype)
        if decision.is_kink:
            return _with_slope_at(moved[0], own, run, args)
        if len(decision.shapes) == 2:  # a score that is compared with itself, as the k-th best is, stays equal
            return torch.where(args[0] == args[1], own, run(*moved))
        return run(*moved)

    def _select(self, key: Key, decision: Decision, ranks: Ranks, own: Any, operand: Tensor) -> Any:
        if ranks.stable and not decision.noise:
            return own
        scores, slack = ranks.scores(operand), decision.slack(0, ranks.rows(operand))
        if key in self.wanted:
            choice = ranks.nearest(self.wanted[key], ranks.choice(indices_of(own), operand.shape), scores, slack)
        elif (lean := self.lean(decision, operand)) is not None:
            choice = ranks.nudged(scores, slack, ranks.rows(lean))
        else:
            return own
        return ranks.result(choice, operand, own)
