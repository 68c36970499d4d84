"""FastVideo's fusions for a MiniMax-H3 block, from the fastvideo package. docs/h3_fusions.md has the arguments."""

import functools
from typing import Any

from torch import Tensor

from runner.kernels.common.peers import import_past_init
from runner.references.modulate import EPS


@functools.cache
def _fusions() -> Any:
    """The package's __init__ loads its whole video pipeline."""
    return import_past_init("fastvideo.models.dits.minimax_h3_fusions")


def _check(x: Tensor, eps: float = EPS) -> None:
    if x.requires_grad:
        raise NotImplementedError("has no backward")
    if x.numel() == 0 or eps <= 0:
        raise NotImplementedError("FastVideo's fusions need an input that is not empty, and an eps above 0")


def rmsnorm_modulate(
    x: Tensor, index: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, eps: float = EPS
) -> Tensor:
    _check(x, eps)
    return _fusions().fused_rmsnorm_modulate(x, weight, scale, shift, index, eps)


def residual_modulate(
    x: Tensor,
    branch: Tensor,
    index: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = EPS,
) -> tuple[Tensor, Tensor]:
    _check(x, eps)
    if weight is None:
        raise NotImplementedError("FastVideo has no kernel for the gated residual without its norm")
    return _fusions().fused_residual_gate_rmsnorm_modulate(x, branch, gate, weight, scale, shift, index, eps)


def chain(
    x: Tensor, branch: Tensor, index: Tensor, weights: Tensor, tables: Tensor, eps: float = EPS
) -> tuple[Tensor, Tensor, Tensor]:
    """As in FastVideo's block, the last residual is plain PyTorch."""
    first = rmsnorm_modulate(x, index, weights[0], tables[1], tables[0], eps)
    hidden, second = residual_modulate(x, branch, index, tables[2], weights[1], tables[4], tables[3], eps)
    return first, second, hidden.addcmul(tables[5].index_select(0, index), branch)


def swiglu(x: Tensor) -> Tensor:
    _check(x)
    return _fusions().minimax_h3_swiglu(x)


def qknorm_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float = EPS) -> Tensor:
    _check(x, eps)
    if cos.numel() == 0 or not all(table.is_contiguous() for table in (weight, cos, sin)):
        raise NotImplementedError("FastVideo's fusion needs a contiguous weight, cos and sin, and some rotation")
    return _fusions().fused_qknorm_rope(x, weight, cos, sin, eps)
