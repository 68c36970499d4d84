"""Refusing arguments that are no Mamba-3 layer."""

import torch
from torch import Tensor

from runner.kernels.common.checks import FLOATS, expect

WEIGHTS = ("q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o", "D")
SCHEDULE = ("angles", "adt", "dt", "trap")


def check_layer(given: dict[str, Tensor]) -> None:
    """`given` holds the tensors that are present, by name."""
    q, v, angles = given["q"], given["v"], given["angles"]
    if q.ndim != 5 or v.ndim != 4 or angles.ndim != 4:
        got = ", ".join(str(list(x.shape)) for x in (q, v, angles))
        raise ValueError(f"expected q [B,S,R,G,N], v [B,S,H,P] and angles [B,S,H,A]; got {got}")
    (B, S, R, G, N), (H, P), A = q.shape, v.shape[2:], angles.shape[3]
    if 0 in (R, G, N) or H % G or N not in (2 * A, 4 * A):
        raise ValueError(f"G must divide H, and N must be 2 or 4 times the angles; got {G=}, {H=}, {N=} and {A} angles")
    if ("z" in given) != ("mimo_z" in given):
        raise ValueError("z and mimo_z come together")
    shapes = {"q": (B, S, R, G, N), "k": (B, S, R, G, N), "v": (B, S, H, P), "z": (B, S, H, P), "D": (H,)}
    shapes |= dict.fromkeys(("q_bias", "k_bias"), (H, R, N)) | dict.fromkeys(("mimo_v", "mimo_z", "mimo_o"), (H, R, P))
    shapes |= dict.fromkeys(("adt", "dt", "trap"), (B, H, S)) | {"angles": (B, S, H, A)}
    expect(q, FLOATS, **{name: (x, shapes[name]) for name, x in given.items()})
    for name, x in given.items():
        dtype = given["q_bias"].dtype if name in WEIGHTS else torch.float32 if name in SCHEDULE else q.dtype
        if x.dtype != dtype:
            raise ValueError(
                f"{name} must be {dtype}, not {x.dtype}: q, k, v and z share one dtype, the biases, mimo weights "
                "and D share one, and the rest are float32"
            )
