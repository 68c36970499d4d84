"""Mamba-3 MIMO as an ordinary function: with a state, packed sequences and autograd, and usable under torch.compile."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.library import define, first_that_takes, imported, plan_in
from runner.kernels.common.plans import Run
from runner.kernels.mamba3_mimo.checks import (
    TENSORS,
    WEIGHTS,
    by_name,
    check_layer,
    check_part,
    check_state,
    count_sequences,
)
from runner.kernels.mamba3_mimo.operands import is_ready, made_ready, safe_borders
from runner.kernels.mamba3_mimo.state import Mamba3State, from_carry, to_carry

COUNT = len(TENSORS)
PARAMETERS = (
    "Tensor q, Tensor k, Tensor v, Tensor q_bias, Tensor k_bias, Tensor mimo_v, Tensor mimo_o, Tensor angles, "
    "Tensor adt, Tensor dt, Tensor trap, Tensor? z=None, Tensor? mimo_z=None, Tensor? D=None"
)
CARRIED = f"{PARAMETERS}, Tensor? carry=None, Tensor? cu_seqlens=None"


def _plan_tilelang(*arguments: Any) -> Run:
    *tensors, carry, cu_seqlens, tf32, return_state = arguments
    if carry is not None or cu_seqlens is not None or return_state:
        raise NotImplementedError("takes no state and no packed sequences")
    run = imported("mamba3_mimo.tilelang_forward:plan")(*tensors, tf32)
    return lambda *tensors: (run(*tensors[:COUNT]), None, None)


FORWARDS = {
    "cuda": plan_in("mamba3_mimo.cuda_forward:plan"),
    "tilelang": _plan_tilelang,
    "triton": plan_in("mamba3_mimo.triton_layer:plan"),
}
BACKWARDS = {
    "cuda": plan_in("mamba3_mimo.cuda_backward:plan"),
    "triton": plan_in("mamba3_mimo.triton_layer:plan_backward"),
}


def _state_shapes(*tensors: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Checks an op's first tensors, and gives the shapes of the carry and of the total angle."""
    x, (carry, cu_seqlens) = by_name(tensors[:COUNT]), tensors[COUNT : COUNT + 2]
    check_layer({name: each.detach() for name, each in x.items()})
    q, (heads, value_dim) = x["q"], x["v"].shape[2:]
    sequences = count_sequences(q, cu_seqlens)
    if carry is not None:
        check_part("carry", carry, (sequences, heads, value_dim, q.shape[4]), torch.float32, q.device)
    if cu_seqlens is not None and cu_seqlens.device != q.device:
        raise ValueError(f"expected cu_seqlens on {q.device}; got it on {cu_seqlens.device}")
    return (sequences, heads, value_dim, q.shape[4]), (sequences, heads, x["angles"].shape[3])


def _when_ready(launch: Run, tensors: list[Any]) -> Run:
    """`launch`, after whatever copies tensors laid out as these are need."""
    if tensors[COUNT + 1] is None and all(x is None or is_ready(x) for x in tensors):
        return launch

    def run(*tensors: Any) -> Any:
        ready: list[Any] = [x if x is None else made_ready(x) for x in tensors]
        if ready[COUNT + 1] is not None:
            ready[COUNT + 1] = safe_borders(ready[COUNT + 1], ready[0].shape[1])
        return launch(*ready)

    return run


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    shapes, v = _state_shapes(*arguments), arguments[2]
    return v.new_empty(v.shape), *(v.new_empty(shape if arguments[-1] else 0, dtype=torch.float32) for shape in shapes)


def _without_tokens(return_state: bool, *tensors: Any) -> tuple[Tensor, ...]:
    y, final, total_angle = _fake(*tensors, return_state)
    carry = tensors[COUNT]
    return y, final.copy_(carry) if return_state and carry is not None else final.zero_(), total_angle.zero_()


def _plan_forward(*arguments: Any) -> Run:
    """Without `return_state`, only its first result means anything."""
    *tensors, tf32, return_state, language = arguments
    _state_shapes(*tensors)
    if tensors[2].numel() == 0:
        return partial(_without_tokens, return_state)
    return _when_ready(first_that_takes("mamba3_mimo", FORWARDS, language, *tensors, tf32, return_state), tensors)


def _plan_plain(*arguments: Any) -> Run:
    *tensors, tf32, language = arguments
    run = _plan_forward(*tensors, None, None, tf32, False, language)
    return lambda *tensors: run(*tensors, None, None)[0]


def _plan_carried(*arguments: Any) -> Run:
    with torch.no_grad():
        run = _plan_forward(*arguments)

    def without_state(*tensors: Any) -> tuple[Tensor, ...]:
        y = run(*tensors)[0]
        return y, y.new_empty(0, dtype=torch.float32), y.new_empty(0, dtype=torch.float32)

    return run if arguments[-2] else without_state


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[: COUNT + 1] if x is not None]


def _plan_backward(*arguments: Any) -> Run:
    """Its result is a gradient for each of TENSORS and the carry that is present."""
    *tensors, tf32, language = arguments
    shapes, (v, (d_y, d_final, d_total_angle)) = _state_shapes(*tensors), (tensors[2], tensors[-3:])
    check_part("d_y", d_y, v.shape, v.dtype, v.device)
    for name, x, shape in zip(("d_final", "d_total_angle"), (d_final, d_total_angle), shapes, strict=True):
        if x is not None:
            check_part(name, x, shape, torch.float32, v.device)
    present = zip((*TENSORS, "carry"), tensors, strict=False)
    dtypes = {name: x.dtype for name, x in present if x is not None}

    def without_tokens(*tensors: Any) -> list[Tensor]:
        gradients = [x.zero_() for x in _fake_backward(*tensors)]
        if "carry" in dtypes and tensors[-2] is not None:
            gradients[-1].copy_(tensors[-2])
        return gradients

    if v.numel() == 0:
        return without_tokens
    launch = _when_ready(first_that_takes("mamba3_mimo's backward", BACKWARDS, language, *tensors, tf32), tensors)

    def run(*tensors: Any) -> list[Tensor]:
        d = launch(*tensors)
        # The weights' gradients are fp32 views of one sum, and an op's results may not share memory.
        return [
            d[name].to(dtype, copy=name in WEIGHTS, memory_format=torch.contiguous_format)
            for name, dtype in dtypes.items()
        ]

    return run


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, ctx.tf32, ctx.return_state, language = inputs
    ctx.language = language if language in BACKWARDS else None
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, d_y: Tensor, *d_state: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    found = iter(_backward(*tensors, d_y, *(d_state if ctx.return_state else (None, None)), ctx.tf32, ctx.language))
    return *(x if x is None else next(found) for x in tensors[:-1]), None, None, None, None


# An op with a backward passes through Python's autograd layer even when nothing needs a gradient, which takes longer
# than the launch. So the plain forward has an op of its own.
_plain = define(
    "mamba3_mimo", f"{PARAMETERS}, bool tf32=False", "Tensor", lambda q, k, v, *_: v.new_empty(v.shape), _plan_plain
)
_carried = define(
    "mamba3_mimo_carry",
    f"{CARRIED}, bool tf32=False, bool return_state=False",
    "(Tensor, Tensor, Tensor)",
    _fake,
    _plan_carried,
    backward=True,
)
_backward = define(
    "mamba3_mimo_backward",
    f"{CARRIED}, Tensor? d_y=None, Tensor? d_final=None, Tensor? d_total_angle=None, bool tf32=False",
    "Tensor[]",
    _fake_backward,
    _plan_backward,
)
torch.library.register_autograd(_carried, _differentiate, setup_context=_remember)


def _on_device(cu_seqlens: Tensor, q: Tensor) -> Tensor:
    """Borders on the CPU cost nothing to check."""
    if cu_seqlens.is_cpu and not torch.compiler.is_compiling():
        borders = cu_seqlens.tolist()
        if borders[0] != 0 or borders[-1] > q.shape[1] or borders != sorted(borders):
            raise ValueError(f"cu_seqlens must rise from 0 to at most S = {q.shape[1]}")
    return cu_seqlens.to(q.device)


def apply(
    tensors: tuple[Any, ...],
    tf32: bool,
    initial_state: Any,
    return_state: bool,
    cu_seqlens: Tensor | None,
    language: str | None,
) -> Any:
    """`runner.ops.mamba3_mimo`, with `tensors` in the order of TENSORS."""
    needs_gradient = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
    if initial_state is None and cu_seqlens is None and not return_state:
        if needs_gradient:
            return _carried(*tensors, None, None, tf32, False, language)[0]
        return _plain(*tensors, tf32, language)

    x, carry = by_name(tensors), None
    check_layer({name: each.detach() for name, each in x.items()})
    sequences = count_sequences(x["q"], cu_seqlens)
    if cu_seqlens is not None:
        cu_seqlens = _on_device(cu_seqlens, x["q"])
    if initial_state is not None:
        check_state("initial_state", initial_state, sequences, x["q"], x["v"], x["angles"])
        initial_state = Mamba3State(*initial_state)
        carry = to_carry(initial_state, x["mimo_v"], x["dt"], x["trap"], cu_seqlens)
    y, carry, total_angle = _carried(*tensors, carry, cu_seqlens, tf32, return_state, language)
    if not return_state:
        return y
    return y, from_carry(carry, total_angle, initial_state, x["k"], x["k_bias"], x["v"], cu_seqlens)


def backend(language: str, tf32: bool = False, cu_seqlens: Tensor | None = None, **x: Tensor) -> Any:
    """As the runner calls it: every tensor by name, and the final state after y if there is an initial one."""
    tensors = tuple(map(x.get, TENSORS))
    if "state_h" not in x:
        return apply(tensors, tf32, None, False, cu_seqlens, language)
    y, final = apply(tensors, tf32, [x[f"state_{part}"] for part in Mamba3State._fields], True, cu_seqlens, language)
    return y, *final
