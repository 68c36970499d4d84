"""Questions about sizes and strides that several kernels ask."""

from torch import Tensor

SHARED_MEMORY = 227 * 1024  # what one block may have on Hopper


def power_of_two(size: int, least: int = 1) -> int:
    """The first that is not below `size`."""
    return max(least, 1 << max(size - 1, 0).bit_length())


def tma_can_read(x: Tensor) -> bool:
    """TMA wants a contiguous last axis, and an address and strides that are positive multiples of 16 bytes."""
    outer = [stride for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True) if size > 1]
    return x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and all(s > 0 and s * x.itemsize % 16 == 0 for s in outer)


def tma_strides(x: Tensor) -> list[int]:
    """Of all axes but the last. An axis of one element may have any stride, and TMA wants a multiple of 16 bytes."""
    return [stride if size > 1 else 16 for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True)]


def for_tma(x: Tensor) -> Tensor:
    """`x`, or a copy if TMA cannot read it. Its rows must be multiples of 16 bytes."""
    return x if tma_can_read(x) else x.new_empty(x.shape).copy_(x)


def is_unit_strided(x: Tensor | None) -> bool:
    """Along its last axis. So is a tensor that is absent."""
    return x is None or x.shape[-1] <= 1 or not x.numel() or x.stride(-1) == 1


def unit_strided(x: Tensor | None) -> Tensor | None:
    return x if x is None or is_unit_strided(x) else x.contiguous()
