"""SwiGLU on [..., 2F]: the first half is the value, the second the gate."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def inputs(batch: int, tokens: int, ffn: int, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    return {"x": torch.randn(batch, tokens, 2 * ffn, dtype=dtype, device=device)}


def swiglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, -1)
    return value * silu(gate)


def cost(batch: int, tokens: int, ffn: int, dtype: torch.dtype) -> dict[str, float]:
    return {"bytes": 3 * batch * tokens * ffn * dtype.itemsize}
