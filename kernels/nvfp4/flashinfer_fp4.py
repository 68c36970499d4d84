"""FlashInfer's NVFP4 kernels. They need Blackwell, and have never run on one from here."""

from collections.abc import Callable
from typing import Any

import torch
from flashinfer import SfLayout, autotune, mm_fp4, nvfp4_quantize
from torch import Tensor


def _need_contiguous(*tensors: Tensor) -> None:
    if not all(x.is_contiguous() for x in tensors):
        raise NotImplementedError("FlashInfer's FP4 kernels need contiguous inputs")


def quantize(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    _need_contiguous(x)
    codes, scales = nvfp4_quantize(x, global_scale, sfLayout=SfLayout.layout_128x4, do_shuffle=False)
    return codes.view(torch.uint8), scales.view(torch.uint8)


def linear(
    x_codes: Tensor, x_scales: Tensor, w_codes: Tensor, w_scales: Tensor, alpha: float, *, engine: Any
) -> Callable[..., Tensor]:
    """A set-up function: alpha belongs to the weight, so it moves to the device once, and the autotuner runs once."""
    _need_contiguous(x_codes, x_scales, w_codes, w_scales)
    n, k = len(w_codes), 2 * w_codes.shape[1]
    if n % 32 or k % 32:
        raise NotImplementedError(f"FlashInfer's FP4 matmul needs 32 to divide K and N, which are {k} and {n}")
    on_device = torch.tensor([alpha], dtype=torch.float32, device=x_codes.device)

    def run(x_codes: Tensor, x_scales: Tensor, w_codes: Tensor, w_scales: Tensor, alpha: float) -> Tensor:
        return mm_fp4(x_codes, w_codes.T, x_scales, w_scales.T, on_device, torch.bfloat16, backend=engine)

    with autotune():
        run(x_codes, x_scales, w_codes, w_scales, alpha)
    return run
