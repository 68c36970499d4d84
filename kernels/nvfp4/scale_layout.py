"""The 128×4 layout of NVFP4 block scales."""

import triton
import triton.language as tl


def padded_shape(rows: int, k: int) -> tuple[int, int]:
    return -(-rows // 128) * 128, -(-k // 64) * 4


@triton.jit
def scale_offsets(rows: tl.tensor, blocks: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Where the scales of these rows and blocks lie; the two broadcast against each other."""
    tile = (rows >> 7).to(tl.int64) * ((K + 63) // 64) + (blocks >> 2)
    return 512 * tile + (16 * (rows & 31) + 4 * (rows >> 5 & 3) + (blocks & 3))
