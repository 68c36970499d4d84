"""State-space layers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from runner.kernels.mamba3_mimo import layer
from runner.kernels.mamba3_step import step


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
    initial_state: Sequence[Tensor] | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    language: str | None = None,
) -> Any:
    """Mamba-3's MIMO layer, with pairwise rotation and a backward. docs/mamba3_mimo.md has the recurrence.

    Args:
        q, k: [B,S,R,G,N], bf16, fp16 or fp32. G divides H.
        v, z: [B,S,H,P], in q's dtype. Without z and mimo_z there is no gate.
        q_bias, k_bias: [H,R,N]. These, the mimo weights and D share one of the three dtypes.
        mimo_v, mimo_o, mimo_z: [H,R,P].
        angles: fp32 [B,S,H,N/2] or [B,S,H,N/4].
        adt, dt, trap: fp32 [B,H,S].
        D: [H]. Without it there is no skip.
        tf32: lets fp32 inputs use the tensor cores.
        initial_state: a `Mamba3State` with an entry for each sequence. It is not changed. Without it, all is zero.
        return_state: also return the state after each sequence's last token.
        cu_seqlens: int32 or int64 [sequences + 1], with B = 1. Sequence i is tokens cu_seqlens[i] up to
            cu_seqlens[i + 1]. Its values are checked only if it is on the CPU.
        language: 'cuda', 'tilelang' or 'triton'. None is the first of those that takes the inputs.

    Returns:
        y [B,S,H,P] in q's dtype; with `return_state`, (y, Mamba3State).
    """
    tensors = q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D
    return layer.apply(tensors, tf32, initial_state, return_state, cu_seqlens, language)


def mamba3_step(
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
    *,
    state: Sequence[Tensor],
    pairwise: bool = True,
    language: str | None = None,
) -> Tensor:
    """One more token of `mamba3_mimo`, in one launch, on Hopper. It updates `state` in place.

    Args:
        q, k: [B,R,G,N], bf16, fp16 or fp32. G divides H.
        v, z: [B,H,P], in q's dtype. Without z and mimo_z there is no gate.
        q_bias, k_bias: [H,R,N]. These, the mimo weights and D share one of the three dtypes.
        mimo_v, mimo_o, mimo_z: [H,R,P].
        angles: fp32 [B,H,N/2] or [B,H,N/4].
        adt, dt, trap: fp32 [B,H].
        D: [H]. Without it there is no skip.
        state: a `Mamba3State`, such as `mamba3_mimo` returns.
        pairwise: rotate the channels (2i, 2i+1). With False, they are (i, N/2 + i), as in mamba-ssm's MIMO layers.
        language: 'cuda' is the only one.

    Returns:
        y [B,H,P], in q's dtype.
    """
    tensors = q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D
    return step.apply(tensors, state, pairwise, language)
