"""The steps that a whole block can fuse: quantising into what feeds a linear, and pooling into the norm of q and k."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.library import define_choice, imported, plan_in
from runner.kernels.common.plans import Run
from runner.kernels.quantize.operands import operand_dtype
from runner.ops._attention import SPARSE
from runner.ops._fusions import EPS
from runner.references.video_tiles import Layout

FORMAT = "str to, float input_scale"
LAYOUT = "int[] prefix, int[] video, int[] tile"


def _new_operand(x: Tensor, width: int, to: str, input_scale: float) -> Tensor:
    return x.new_empty(*x.shape[:-1], width, dtype=operand_dtype(x, width, to, input_scale))


def _new_modulated(x: Tensor, branch: Tensor | None, *others: Any) -> list[Tensor]:
    out = _new_operand(x, x.shape[-1], *others[-2:])
    return [out] if branch is None else [x.new_empty(x.shape), out]


def _plan_modulate(*arguments: Any) -> Run:
    *unquantised, to, input_scale = arguments
    return imported("modulate.triton_rows:plan_residual")(*unquantised, to=to, input_scale=input_scale)


def _new_pooled(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, prefix, video, tile, tiled, _ = others
    (batch, _, heads, head_dim), layout = x.shape, Layout(prefix, video, tile)
    out = x.new_empty((batch, heads, layout.tiles * layout.slots, head_dim) if tiled else x.shape)
    return out, x.new_empty(batch, heads, layout.tiles, head_dim, dtype=torch.float32)


def _plan_pool(*arguments: Any) -> Run:
    *_, prefix, video, tile, tiled, eps = arguments
    return partial(imported("h3_layer.vsa_steps:pool"), layout=Layout(prefix, video, tile), tiled=tiled, eps=eps)


def _plan_attend(language: str, *arguments: Any) -> Run:
    *_, prefix, video, tile, sparsity = arguments
    imported(f"{SPARSE[language]}:attend")  # a missing language must show now, while another can still be chosen
    attend = imported("h3_layer.vsa_steps:attend")
    return partial(attend, layout=Layout(prefix, video, tile), sparsity=sparsity, language=language)


_quantize = define_choice(
    "quantize",
    f"Tensor x, {FORMAT}",
    "Tensor",
    lambda x, *form: x.new_empty(x.shape, dtype=operand_dtype(x, x.shape[-1] if x.ndim else 1, *form)),
    triton=plan_in("quantize.triton_operands:plan"),
)
_modulate_quantize = define_choice(
    "modulate_quantize",
    "Tensor x, Tensor? branch, Tensor index, Tensor? gate, Tensor weight, Tensor scale, Tensor shift, "
    f"float eps, {FORMAT}",
    "Tensor[]",
    _new_modulated,
    triton=_plan_modulate,
)
_swiglu_quantize = define_choice(
    "swiglu_quantize",
    f"Tensor x, {FORMAT}",
    "Tensor",
    lambda x, *form: _new_operand(x, x.shape[-1] // 2, *form),
    triton=lambda x, to, input_scale: imported("swiglu.triton_swiglu:plan")(x, to=to, input_scale=input_scale),
)
_vsa_pool = define_choice(
    "vsa_pool",
    f"Tensor x, Tensor? weight, Tensor? cos, Tensor? sin, {LAYOUT}, bool tiled, float eps",
    "(Tensor, Tensor)",
    _new_pooled,
    triton=_plan_pool,
)
_vsa_attend = define_choice(
    "vsa_attend",
    "Tensor q, Tensor keys, Tensor values, Tensor gate, Tensor q_means, Tensor k_means, Tensor v_means, "
    f"{LAYOUT}, float sparsity",
    "Tensor",
    lambda q, *_: q.new_empty(q.shape),
    **{language: partial(_plan_attend, language) for language in SPARSE},
)


def quantize(x: Tensor, to: str, input_scale: float = 1.0, *, language: str | None = None) -> Tensor:
    """x / input_scale as a linear's operand: rounded to nearest, and saturated.

    Args:
        x: [..., K], bf16, fp16 or fp32. It is copied first if it is not contiguous.
        to: 'fp8', or 'nvfp4', for which 16 must divide K.
        input_scale: a positive number, fixed beforehand.
        language: 'triton' is the only one.

    Returns:
        [..., K]. For fp8 it is e4m3. For NVFP4 it is bf16, and holds each code times its block's scale.
    """
    return _quantize(x, to, input_scale, language)


def modulate_quantize(
    x: Tensor,
    index: Tensor,
    weight: Tensor,
    scale: Tensor,
    shift: Tensor,
    to: str,
    input_scale: float = 1.0,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = EPS,
    *,
    language: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rmsnorm_modulate`, or with a branch and a gate `residual_modulate`, and `quantize` of the unrounded norm.

    Args:
        x, index, weight, scale, shift, branch, gate: as for `residual_modulate`.
        to, input_scale: as for `quantize`.
        language: 'triton' is the only one.

    Returns:
        The operand [B,L,C], or with a branch (hidden, operand).
    """
    if (branch is None) != (gate is None):
        raise ValueError("branch and gate come together")
    *hidden, out = _modulate_quantize(x, branch, index, gate, weight, scale, shift, eps, to, input_scale, language)
    return (hidden[0], out) if hidden else out


def swiglu_quantize(x: Tensor, to: str, input_scale: float = 1.0, *, language: str | None = None) -> Tensor:
    """`quantize` of the unrounded `swiglu`.

    Args:
        x: [..., 2F], bf16, fp16 or fp32.
        to, input_scale: as for `quantize`.
        language: 'triton' is the only one.

    Returns:
        The operand [..., F].
    """
    return _swiglu_quantize(x, to, input_scale, language)


def vsa_pool(
    x: Tensor,
    layout: Layout,
    weight: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    eps: float = EPS,
    tiled: bool = True,
    *,
    language: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The first step of `vsa`, for one of q, k and v. With weight, cos and sin, it applies `qknorm_rope` on the way.

    Args:
        x: [B,L,H,D], as for `vsa`.
        weight, cos, sin: as for `qknorm_rope`.
        tiled: whether to lay the tokens out in tiles, as `vsa_attend` needs k and v. It needs q packed.
        language: 'triton' is the only one.

    Returns:
        The tokens, tiled [B,H,n·E,D] or packed [B,L,H,D], and each tile's mean, fp32 [B,H,n,D].
    """
    return _vsa_pool(x, weight, cos, sin, *(list(sizes) for sizes in layout), tiled, eps, language)


def vsa_attend(
    q: Tensor,
    q_means: Tensor,
    k: Tensor,
    k_means: Tensor,
    v: Tensor,
    v_means: Tensor,
    gate: Tensor,
    layout: Layout,
    sparsity: float = 0.8,
    *,
    language: str | None = None,
) -> Tensor:
    """The rest of `vsa`: choosing tiles, attending, and the gated coarse branch.

    Args:
        q, q_means, k, k_means, v, v_means: what `vsa_pool` gave; for q, with `tiled=False`.
        gate, layout, sparsity, language: as for `vsa`.

    Returns:
        [B,L,H,D], in q's dtype.
    """
    sizes = (list(sizes) for sizes in layout)
    return _vsa_attend(q, k, v, gate, q_means, k_means, v_means, *sizes, sparsity, language)
