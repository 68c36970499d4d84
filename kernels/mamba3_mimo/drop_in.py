"""Our kernels behind the names, signatures and rotary layout of the mamba-ssm package."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from runner import ops
from runner.kernels.common.peers import import_past_init
from runner.references.mamba3_mimo import to_halves, to_pairs


def _weights(**weights: Tensor | None) -> dict[str, Any]:
    """Our kernels want them in one dtype."""
    present = {name: x for name, x in weights.items() if x is not None}
    is_mixed = len({x.dtype for x in present.values()}) > 1
    return {name: x.float() for name, x in present.items()} if is_mixed else present


def mamba3_mimo(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    MIMO_V: Tensor,
    MIMO_Z: Tensor | None,
    MIMO_Out: Tensor | None,
    Angles: Tensor,
    D: Tensor | None,
    Z: Tensor | None,
    chunk_size: int,
    rotary_dim_divisor: int,
    dtype: torch.dtype,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """mamba-ssm's function of this name. It rotates the channels (i, N/2 + i), and ignores `chunk_size`.

    Gives y, or with `return_state` (y, angle, h, k, v). Without `MIMO_Out`, y is [B,S,R,H,P], at the cost of a call
    for each rank.
    """
    if Angles.shape[-1] * rotary_dim_divisor != Q.shape[-1]:
        raise ValueError(f"N = {Q.shape[-1]} must be rotary_dim_divisor times the {Angles.shape[-1]} angles")
    x: dict[str, Any] = {"q": to_pairs(Q.to(dtype)), "k": to_pairs(K.to(dtype)), "v": V.to(dtype)}
    x |= {"angles": Angles.float(), "adt": ADT.float(), "dt": DT.float(), "trap": Trap.float()}
    if Z is not None:
        x["z"] = Z.to(dtype)

    def layer(mimo_o: Tensor, return_state: bool) -> Any:
        mimo = {"mimo_v": MIMO_V, "mimo_z": None if Z is None else MIMO_Z, "mimo_o": mimo_o}
        keywords = x | _weights(q_bias=to_pairs(Q_bias), k_bias=to_pairs(K_bias), **mimo, D=D)
        result = ops.mamba3_mimo(**keywords, return_state=return_state, cu_seqlens=cu_seqlens)
        return result if return_state else (result, None)

    if MIMO_Out is None:
        choices = torch.eye(MIMO_V.shape[1], dtype=MIMO_V.dtype, device=MIMO_V.device)[:, :, None]
        ranks = [layer(one.expand_as(MIMO_V), return_state and not r) for r, one in enumerate(choices)]
        y, state = torch.stack([y for y, _ in ranks], 2), ranks[0][1]
    else:
        y, state = layer(MIMO_Out, return_state)
    if not return_state:
        return y
    angle, h, k, v = (part.detach() for part in state)
    return y, angle % (2 * math.pi), to_halves(h), to_halves(k), v


def step(layer: Any, u: Tensor, angle_state: Tensor, ssm_state: Tensor, k_state: Tensor, v_state: Tensor) -> Any:
    """`Mamba3.step`, for a MIMO layer with no norm before its output. Like mamba-ssm's, it has no backward."""
    H, P, R, G, N = layer.nheads, layer.headdim, layer.mimo_rank, layer.num_bc_heads, layer.d_state
    state = angle_state, ssm_state, k_state, v_state
    with torch.no_grad():
        widths = [H * P, H * P, R * G * N, R * G * N, H, H, H, layer.num_rope_angles]
        z, v, k, q, dt, rate, trap, angles = layer.in_proj(u.reshape(len(u), layer.d_model)).split(widths, -1)
        dt = softplus(dt + layer.dt_bias).float()
        mimo = {"mimo_v": layer.mimo_x, "mimo_z": layer.mimo_z, "mimo_o": layer.mimo_o}
        y = ops.mamba3_step(
            q=layer.C_norm(q.unflatten(-1, (R, G, N))),
            k=layer.B_norm(k.unflatten(-1, (R, G, N))),
            v=v.unflatten(-1, (H, P)),
            z=z.unflatten(-1, (H, P)),
            angles=angles.float()[:, None].expand(-1, H, -1),
            adt=-softplus(rate.float()).clamp(min=layer.A_floor) * dt,
            dt=dt,
            trap=trap.float(),
            **_weights(q_bias=layer.C_bias, k_bias=layer.B_bias, **mimo, D=layer.D),
            state=state,
            pairwise=False,
        )
    return layer.out_proj(y.flatten(1)).view(u.shape), *state


def _for_mimo_layers(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def method(
        self: Any, u: Tensor, angle_state: Tensor, ssm_state: Tensor, k_state: Tensor, v_state: Tensor, **others: Any
    ) -> Any:
        arguments = self, u, angle_state, ssm_state, k_state, v_state
        return step(*arguments) if self.is_mimo and not self.is_outproj_norm else theirs(*arguments, **others)

    return method


def install() -> Any:
    """Makes mamba-ssm's MIMO layers run on our kernels, in this process, and gives its class `Mamba3`.

    A layer with `is_outproj_norm` keeps mamba-ssm's step.
    """
    module: Any = import_past_init("mamba_ssm.modules.mamba3")
    if module.mamba3_mimo_combined is not mamba3_mimo:
        module.mamba3_mimo_combined, module.Mamba3.step = mamba3_mimo, _for_mimo_layers(module.Mamba3.step)
    return module.Mamba3
