"""State-space layers."""

from torch import Tensor

from runner.kernels.common.library import define_choice, plan_in

_mamba3_mimo = define_choice(
    "mamba3_mimo",
    "Tensor q, Tensor k, Tensor v, Tensor q_bias, Tensor k_bias, Tensor mimo_v, Tensor mimo_o, Tensor angles, "
    "Tensor adt, Tensor dt, Tensor trap, Tensor? z=None, Tensor? mimo_z=None, Tensor? D=None, bool tf32=False",
    "Tensor",
    lambda q, k, v, *_: v.new_empty(v.shape),
    tilelang=plan_in("mamba3_mimo.tilelang_forward:plan"),
)


def mamba3_mimo(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    mimo_v: Tensor,
    mimo_o: Tensor,
    angles: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
    tf32: bool = False,
    *,
    language: str | None = None,
) -> Tensor:
    """Mamba-3's MIMO layer, with pairwise rotation, on Hopper. docs/mamba3_mimo.md has the recurrence.

    Args:
        q, k: [B,S,R,G,N], bf16, fp16 or fp32. G divides H.
        v, z: [B,S,H,P], in q's dtype. Without z and mimo_z there is no gate.
        q_bias, k_bias: [H,R,N]. These, the mimo weights and D share one of the three dtypes.
        mimo_v, mimo_o, mimo_z: [H,R,P].
        angles: fp32 [B,S,H,N/2] or [B,S,H,N/4].
        adt, dt, trap: fp32 [B,H,S].
        D: [H]. Without it there is no skip.
        tf32: lets fp32 inputs use the tensor cores.
        language: 'tilelang' is the only one.

    Returns:
        y [B,S,H,P], in q's dtype.
    """
    return _mamba3_mimo(q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, tf32, language)
