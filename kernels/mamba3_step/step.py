"""One token of Mamba-3 MIMO as an op that writes to its state."""

from typing import Any

from torch import Tensor

from runner.kernels.common.library import define, first_that_takes, plan_in
from runner.kernels.common.plans import Run
from runner.kernels.mamba3_mimo.checks import TENSORS, by_name, check_layer, check_state
from runner.kernels.mamba3_mimo.state import Mamba3State

STATE = tuple(f"state_{part}" for part in Mamba3State._fields)
PLANS = {"cuda": plan_in("mamba3_step.cuda_step:plan")}


def _overlaps_itself(x: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < span:
            return x.numel() > 0
        span += (size - 1) * stride
    return False


def _check(*arguments: Any) -> None:
    state, x = arguments[: len(STATE)], by_name(arguments[len(STATE) : len(STATE) + len(TENSORS)])
    check_layer(x, has_tokens=False)
    check_state("state", state, x["q"].shape[0], x["q"], x["v"], x["angles"])


def _fake(*arguments: Any) -> Tensor:
    _check(*arguments)
    v = arguments[len(STATE) + 2]
    return v.new_empty(v.shape)


def _plan(*arguments: Any) -> Run:
    _check(*arguments)
    for part, x in zip(Mamba3State._fields, arguments, strict=False):
        if _overlaps_itself(x):
            raise ValueError(f"state.{part} is updated in place, so its elements may not share memory; clone it")
    return first_that_takes("mamba3_step", PLANS, arguments[-1], *arguments[:-1])


_step = define(
    "mamba3_step",
    "Tensor(a!) state_angle, Tensor(b!) state_h, Tensor(c!) state_k, Tensor(d!) state_v, Tensor q, Tensor k, Tensor v, "
    "Tensor q_bias, Tensor k_bias, Tensor mimo_v, Tensor mimo_o, Tensor angles, Tensor adt, Tensor dt, Tensor trap, "
    "Tensor? z=None, Tensor? mimo_z=None, Tensor? D=None, bool pairwise=True",
    "Tensor",
    _fake,
    _plan,
)


def apply(tensors: tuple[Any, ...], state: Any, pairwise: bool, language: str | None) -> Tensor:
    """`runner.ops.mamba3_step`, with `tensors` in the order of TENSORS."""
    if not isinstance(state, tuple | list) or len(state) != 4 or not all(isinstance(x, Tensor) for x in state):
        raise ValueError("state must be four tensors: angle, h, k and v")
    return _step(*state, *tensors, pairwise, language)


def backend(pairwise: bool = True, **x: Tensor) -> Tensor:
    """As the runner calls it: every tensor by name."""
    return _step(*map(x.get, STATE), *map(x.get, TENSORS), pairwise, None)
