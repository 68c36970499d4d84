"""Linear layers in NVFP4 and fp8. docs/h3_linears.md defines the formats."""

import torch
from torch import Tensor

from runner.kernels.common.library import define_choice, plan_in, without_plan


def _new_quantized(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    m, k = x.shape
    shapes = (m, k // 2), ((m + 127) // 128 * 128, (k + 63) // 64 * 4)
    return x.new_empty(shapes[0], dtype=torch.uint8), x.new_empty(shapes[1], dtype=torch.uint8)


def _new_product(x: Tensor, x_scales: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.bfloat16)


_nvfp4_quantize = define_choice(
    "nvfp4_quantize",
    "Tensor x, Tensor global_scale",
    "(Tensor, Tensor)",
    _new_quantized,
    triton=plan_in("nvfp4.triton_quantize:plan"),
)
_nvfp4_decode = define_choice(
    "nvfp4_decode",
    "Tensor codes, Tensor scales",
    "Tensor",
    lambda codes, _: codes.new_empty(codes.shape[0], 2 * codes.shape[-1], dtype=torch.bfloat16),
    triton=without_plan("nvfp4.triton_linear:decode", 2),
)
_nvfp4_linear = define_choice(
    "nvfp4_linear",
    "Tensor x_codes, Tensor x_scales, Tensor w_codes, Tensor w_scales, float alpha",
    "Tensor",
    _new_product,
    triton=without_plan("nvfp4.triton_linear:linear", 4),
)
_fp8_linear = define_choice(
    "fp8_linear",
    "Tensor x, Tensor x_scale, Tensor weight, Tensor w_scale",
    "Tensor",
    _new_product,
    cublas=without_plan("fp8_linear.cublas:linear", 4),
)


def nvfp4_quantize(x: Tensor, global_scale: Tensor, *, language: str | None = None) -> tuple[Tensor, Tensor]:
    """Quantise to NVFP4. An infinity saturates. A NaN gives its block the NaN scale and zero codes.

    Args:
        x: [M,K], bf16 or fp16, with 16 dividing K.
        global_scale: one positive fp32 number, on x's device.
        language: 'triton' is the only one.

    Returns:
        uint8 codes [M,K/2], and uint8 block scales [128·⌈M/128⌉, 4·⌈K/64⌉] in the 128×4 layout.
    """
    return _nvfp4_quantize(x, global_scale, language)


def nvfp4_decode(codes: Tensor, scales: Tensor, *, language: str | None = None) -> Tensor:
    """Each code times its block's scale, which is exact in bf16. The global scale is not divided out.

    Args:
        codes: uint8 [M,K/2], with 16 dividing K.
        scales: uint8 [128·⌈M/128⌉, 4·⌈K/64⌉], in the 128×4 layout.
        language: 'triton' is the only one.

    Returns:
        bf16 [M,K].
    """
    return _nvfp4_decode(codes, scales, language)


def nvfp4_linear(
    x_codes: Tensor, x_scales: Tensor, w_codes: Tensor, w_scales: Tensor, alpha: float, *, language: str | None = None
) -> Tensor:
    """alpha · x · wᵀ, for operands that `nvfp4_quantize` made. We decode both to bf16, and cuBLAS multiplies.

    Args:
        x_codes, w_codes: uint8 [M,K/2] and [N,K/2].
        x_scales, w_scales: their uint8 block scales, in the 128×4 layout.
        alpha: one over the product of the two global scales.
        language: 'triton' is the only one.

    Returns:
        bf16 [M,N].
    """
    return _nvfp4_linear(x_codes, x_scales, w_codes, w_scales, alpha, language)


def fp8_linear(x: Tensor, x_scale: Tensor, weight: Tensor, w_scale: Tensor, *, language: str | None = None) -> Tensor:
    """x_scale · w_scale · x · weightᵀ. This is cuBLAS's kernel, through `torch._scaled_mm`.

    Args:
        x, weight: fp8 e4m3 [M,K] and [N,K], contiguous, with 16 dividing N and K.
        x_scale, w_scale: one fp32 number each, on x's device.
        language: 'cublas' is the only one.

    Returns:
        bf16 [M,N].
    """
    return _fp8_linear(x, x_scale, weight, w_scale, language)
