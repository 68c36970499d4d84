"""The step of the mamba-ssm package, as its `Mamba3.step` makes it: a rotary kernel, a CuTe kernel and three copies."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.peers import import_past_init


@functools.cache
def _their_functions() -> tuple[Callable[..., Any], Callable[..., Any]]:
    rotary = import_past_init("mamba_ssm.ops.triton.mamba3.mamba3_mimo_rotary_step").apply_rotary_qk_inference_fwd
    return rotary, import_past_init("mamba_ssm.ops.cute.mamba3.mamba3_step_fn").mamba3_step_fn


def their_layout(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """It takes weights with the rank first, the rate of decay in place of adt, and trap after its sigmoid."""
    weights = [name for name in ("q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o") if name in values]
    changed = {name: values[name].transpose(0, 1).contiguous() for name in weights}
    return values | changed | {"adt": values["adt"] / values["dt"], "trap": values["trap"].sigmoid()}


def mamba3_step(pairwise: bool = True, **x: Tensor) -> Tensor:
    """y [B,H,P] from the inputs of docs/mamba3_step.md, after `their_layout`."""
    (_, rank, groups, state_dim), (_, heads, value_dim) = x["q"].shape, x["v"].shape
    if groups not in (1, heads) or "D" not in x or rank not in (1, 2, 4, 8):
        raise NotImplementedError(
            "mamba-ssm takes one group or one for each head, needs D, and has ranks 1, 2, 4 and 8"
        )
    if state_dim not in (32, 64, 128) or value_dim % 64:
        raise NotImplementedError("mamba-ssm takes N of 32, 64 or 128, and P in multiples of 64")
    rotary, update = _their_functions()
    q, k = (x[name].expand(-1, -1, heads, -1) for name in "qk")
    q, k, angle = rotary(
        q, k, x["state_angle"], x["angles"], x["dt"], x["q_bias"], x["k_bias"], rotate_pairwise=pairwise
    )
    y = torch.empty_like(x["v"])
    state = x["state_h"], x["state_k"], x["state_v"]
    update(
        *state, x["adt"], k, q, x["D"], x["v"], x["dt"], x["trap"], x["mimo_v"], x["mimo_o"],
        out=y, z=x.get("z"), zproj=x.get("mimo_z"), tile_D=64, num_warps=4,
    )  # fmt: skip
    x["state_angle"].copy_(angle)
    x["state_k"].copy_(k)
    x["state_v"].copy_(x["v"])
    return y
