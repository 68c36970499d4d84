"""FlashInfer's silu_and_mul, which wants the gate first."""

from flashinfer.activation import silu_and_mul
from torch import Tensor


def gate_first(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """A model would swap the halves of the weight before it, once."""
    return {"x": values["x"].roll(values["x"].shape[-1] // 2, -1)}


def swiglu(x: Tensor) -> Tensor:
    if x.shape[-1] % 16 or not x.is_contiguous():
        raise NotImplementedError("FlashInfer needs a contiguous x whose halves are multiples of 16 bytes")
    return silu_and_mul(x)
