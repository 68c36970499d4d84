"""The fused elementwise steps of a transformer block. Each computes in fp32, rounds once, and takes any strides."""

from torch import Tensor

from runner.kernels.common.library import define_choice, plan_in

EPS = 1e-6

_rmsnorm_modulate = define_choice(
    "rmsnorm_modulate",
    f"Tensor x, Tensor index, Tensor weight, Tensor scale, Tensor shift, float eps={EPS}",
    "Tensor",
    lambda x, *_: x.new_empty(x.shape),
    triton=plan_in("modulate.triton_rows:plan_norm"),
)
_residual_modulate = define_choice(
    "residual_modulate",
    "Tensor x, Tensor branch, Tensor index, Tensor gate, Tensor? weight=None, Tensor? scale=None, Tensor? shift=None, "
    f"float eps={EPS}",
    "Tensor[]",
    lambda x, branch, index, gate, weight, *_: [x.new_empty(x.shape) for _ in range(1 if weight is None else 2)],
    triton=plan_in("modulate.triton_rows:plan_residual"),
)
_modulate_chain = define_choice(
    "modulate_chain",
    f"Tensor x, Tensor branch, Tensor index, Tensor weights, Tensor tables, float eps={EPS}",
    "(Tensor, Tensor, Tensor)",
    lambda x, *_: tuple(x.new_empty(x.shape) for _ in range(3)),
    triton=plan_in("modulate.triton_chain:plan"),
)
_swiglu = define_choice(
    "swiglu",
    "Tensor x",
    "Tensor",
    lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2),
    triton=plan_in("swiglu.triton_swiglu:plan"),
)
_qknorm_rope = define_choice(
    "qknorm_rope",
    f"Tensor x, Tensor weight, Tensor cos, Tensor sin, float eps={EPS}",
    "Tensor",
    lambda x, *_: x.new_empty(x.shape),
    triton=plan_in("qknorm_rope.triton_rope:plan"),
)


def rmsnorm_modulate(
    x: Tensor,
    index: Tensor,
    weight: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float = EPS,
    *,
    language: str | None = None,
) -> Tensor:
    """rms(x) · weight · (1 + scale[index]) + shift[index], where rms(x) = x / √(mean(x²) + eps) over the last axis.

    Args:
        x: [B,L,C], bf16, fp16 or fp32, as are the weight and the tables.
        index: int32 or int64 [L], each token's row of the tables. One out of range gives that token NaN.
        weight: [C].
        scale, shift: [R,C].
        language: 'triton' is the only one.

    Returns:
        [B,L,C], in x's dtype.
    """
    return _rmsnorm_modulate(x, index, weight, scale, shift, eps, language)


def residual_modulate(
    x: Tensor,
    branch: Tensor,
    index: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = EPS,
    *,
    language: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """hidden = x + gate[index] · branch. With weight, scale and shift, also `rmsnorm_modulate` of it, unrounded.

    Args:
        x, branch: [B,L,C], bf16, fp16 or fp32, as are the weight and the tables.
        index: int32 or int64 [L], each token's row of the tables. One out of range gives that token NaN.
        gate, scale, shift: [R,C].
        weight: [C].
        language: 'triton' is the only one.

    Returns:
        hidden, or (hidden, out). Each is [B,L,C], in x's dtype.
    """
    hidden, *out = _residual_modulate(x, branch, index, gate, weight, scale, shift, eps, language)
    return (hidden, out[0]) if out else hidden


def modulate_chain(
    x: Tensor,
    branch: Tensor,
    index: Tensor,
    weights: Tensor,
    tables: Tensor,
    eps: float = EPS,
    *,
    language: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A block's three steps in one launch: a norm of x, a gated residual with its norm, and a second gated residual.

    Args:
        x, branch: [B,L,C], bf16, fp16 or fp32, as are the weights and the tables.
        index: int32 or int64 [L], each token's row of the tables. One out of range gives that token NaN.
        weights: [2,C], one for each norm.
        tables: [6,R,C]: shift, scale and gate for attention, then the same for the FFN.
        language: 'triton' is the only one.

    Returns:
        The first norm, the second norm and the last hidden state. Each is [B,L,C], in x's dtype.
    """
    return _modulate_chain(x, branch, index, weights, tables, eps, language)


def swiglu(x: Tensor, *, language: str | None = None) -> Tensor:
    """x[..., :F] · silu(x[..., F:]): the value comes first, and the gate second.

    Args:
        x: [..., 2F], bf16, fp16 or fp32.
        language: 'triton' is the only one.

    Returns:
        [..., F], in x's dtype.
    """
    return _swiglu(x, language)


def qknorm_rope(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float = EPS, *, language: str | None = None
) -> Tensor:
    """n = rms(x) · weight for each head; channels c and c + R/2 of n then rotate, for c below R/2.

    Args:
        x: [B,L,H,D], bf16, fp16 or fp32, as are the others.
        weight: [D].
        cos, sin: [L,R], with an even R up to D.
        language: 'triton' is the only one.

    Returns:
        [B,L,H,D], in x's dtype.
    """
    return _qknorm_rope(x, weight, cos, sin, eps, language)
