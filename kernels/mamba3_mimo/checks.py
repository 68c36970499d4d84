"""Refusing arguments that are no Mamba-3 layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.checks import FLOATS, expect

TENSORS = ("q", "k", "v", "q_bias", "k_bias", "mimo_v", "mimo_o", "angles", "adt", "dt", "trap", "z", "mimo_z", "D")
WEIGHTS = ("q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o", "D")
SCHEDULE = ("angles", "adt", "dt", "trap")


def by_name(tensors: Sequence[Any]) -> dict[str, Tensor]:
    """Those of TENSORS that are present."""
    return {name: x for name, x in zip(TENSORS, tensors, strict=True) if x is not None}


def check_layer(given: dict[str, Tensor], has_tokens: bool = True) -> None:
    """`given` holds the tensors that are present, by name. A step's have no axis of tokens."""
    q, v, angles = given["q"], given["v"], given["angles"]
    if (q.ndim, v.ndim, angles.ndim) != (4 + has_tokens, 3 + has_tokens, 3 + has_tokens):
        got = ", ".join(str(list(x.shape)) for x in (q, v, angles))
        lead = "B,S" if has_tokens else "B"
        raise ValueError(f"expected q [{lead},R,G,N], v [{lead},H,P] and angles [{lead},H,A]; got {got}")
    (B, *S, R, G, N), (H, P), A = q.shape, v.shape[-2:], angles.shape[-1]
    if 0 in (R, G, N) or H % G or N not in (2 * A, 4 * A):
        raise ValueError(f"G must divide H, and N must be 2 or 4 times the angles; got {G=}, {H=}, {N=} and {A} angles")
    if ("z" in given) != ("mimo_z" in given):
        raise ValueError("z and mimo_z come together")
    shapes = {"q": (B, *S, R, G, N), "k": (B, *S, R, G, N), "v": (B, *S, H, P), "z": (B, *S, H, P), "D": (H,)}
    shapes |= dict.fromkeys(("q_bias", "k_bias"), (H, R, N)) | dict.fromkeys(("mimo_v", "mimo_z", "mimo_o"), (H, R, P))
    shapes |= dict.fromkeys(("adt", "dt", "trap"), (B, H, *S)) | {"angles": (B, *S, H, A)}
    expect(q, FLOATS, **{name: (x, shapes[name]) for name, x in given.items()})
    for name, x in given.items():
        dtype = given["q_bias"].dtype if name in WEIGHTS else torch.float32 if name in SCHEDULE else q.dtype
        if x.dtype != dtype:
            raise ValueError(
                f"{name} must be {dtype}, not {x.dtype}: q, k, v and z share one dtype, the biases, mimo weights "
                "and D share one, and the rest are float32"
            )


def check_part(name: str, x: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(x).__name__}")
    if (x.shape, x.dtype, x.device) != (shape, dtype, device):
        raise ValueError(
            f"expected {name} {list(shape)} in {dtype} on {device}; got {list(x.shape)} in {x.dtype} on {x.device}"
        )


def check_state(name: str, state: Any, sequences: int, q: Tensor, v: Tensor, angles: Tensor) -> None:
    """q, v and angles are a layer's or a step's."""
    if not isinstance(state, tuple | list) or len(state) != 4:
        raise ValueError(f"{name} must be four tensors: angle, h, k and v")
    (R, _, N), (H, P), A = q.shape[-3:], v.shape[-2:], angles.shape[-1]
    check_part(f"{name}.angle", state[0], (sequences, H, A), torch.float32, q.device)
    check_part(f"{name}.h", state[1], (sequences, H, P, N), torch.float32, q.device)
    check_part(f"{name}.k", state[2], (sequences, R, H, N), q.dtype, q.device)
    check_part(f"{name}.v", state[3], (sequences, H, P), q.dtype, q.device)


def count_sequences(q: Tensor, cu_seqlens: Any) -> int:
    if cu_seqlens is None:
        return q.shape[0]
    is_list = isinstance(cu_seqlens, Tensor) and cu_seqlens.ndim == 1 and cu_seqlens.shape[0] > 1
    if not is_list or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ValueError("cu_seqlens must be an int32 or int64 tensor [sequences + 1], for one sequence or more")
    if q.shape[0] != 1:
        raise ValueError(f"packed sequences lie in one row, so cu_seqlens needs B = 1, not {q.shape[0]}")
    return cu_seqlens.shape[0] - 1
