"""What the launches of our CUDA kernels for Mamba-3 share."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.common.nvrtc import Macros

TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
# The cache of compiled kernels knows only the common headers, so those of this folder go into its key as a macro.
HEADERS = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.cuh"))))


def layer_macros(x: dict[str, Any], **others: object) -> Macros:
    """`x` has a layer's or a step's tensors by name."""
    (R, G, N), (H, P) = x["q"].shape[-3:], x["v"].shape[-2:]
    sizes = {"HEADS": H, "GROUPS": G, "RANK": R, "STATE_DIM": N, "VALUE_DIM": P, "ANGLES": x["angles"].shape[-1]}
    types = {"DATA": TYPES[x["q"].dtype], "WEIGHT": TYPES[x["q_bias"].dtype]}
    options = {"GATE": int(x.get("z") is not None), "SKIP": int(x.get("D") is not None)}
    return tuple(({"HEADERS": HEADERS.hexdigest()[:16]} | sizes | types | options | others).items())


def expect_tiles(x: dict[str, Any]) -> None:
    """The limits of tiles.cuh."""
    (B, S, R, _, N), (H, P) = x["q"].shape, x["v"].shape[2:]
    if x["q"].itemsize != 2:
        raise NotImplementedError("takes bf16 and fp16")
    if R not in (2, 4, 8) or N % 16 or N > 128 or P % 8:
        raise NotImplementedError("takes ranks 2, 4 and 8, N in multiples of 16 up to 128, and P in multiples of 8")
    if B * S >= 2**30 or H * max(P, R * N) >= 2**22:
        raise NotImplementedError("takes under 2^30 tokens, with under 2^22 numbers in each")


def rows_like(*shape: int) -> Tensor:
    """Stands for a contiguous tensor of 16-bit elements, when a launch is planned."""
    return torch.empty(shape, dtype=torch.int16, device="meta")


def input_tiles(x: dict[str, Any]) -> tuple[Any, Any]:
    """How TMA reads a chunk of q or k, with its rows by rank, and one of v or z."""
    (B, S, R, G, N), (H, P) = x["q"].shape, x["v"].shape[2:]
    keys = rows_like(1, B * S, R, G * N).transpose(1, 2), (1, R, 64 // R, 64)
    return keys, (rows_like(1, 1, B * S, H * P), (1, 1, 64 // R, 64))
