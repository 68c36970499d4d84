"""What is fixed when an attention kernel is compiled. No length is."""

import math
from dataclasses import dataclass

from runner.kernels.common.layouts import SHARED_MEMORY

ROWS = 64  # of one warpgroup's multiply
SHARED_BYTES = SHARED_MEMORY - 2048  # barriers and alignment take some


@dataclass(frozen=True)
class Tiling:
    """A unit is 64 rows: `pack` query heads that share their keys, for each of 64 / `pack` tokens.

    A warpgroup can hold 256 columns of the output. For a wider `pv_width`, the two blocks of a cluster share their
    units, and each takes half of the channels.
    """

    head_dim: int
    value_dim: int
    pack: int
    warpgroups: int  # that compute; one more loads
    block_n: int
    stages: int
    pv_width: int
    p_path: str
    q_path: str = "shared"
    exact_max: bool = False  # whether each row's largest score must be found
    q_stages: int = 1

    @property
    def scale(self) -> float:
        """Of the scores, for exponents in base 2."""
        return math.log2(math.e) / math.sqrt(self.head_dim)

    @property
    def cluster_size(self) -> int:
        return 2 if self.pv_width > 256 else 1

    @property
    def units(self) -> int:
        return self.warpgroups

    @property
    def tokens(self) -> int:
        return ROWS // self.pack

    @property
    def depth(self) -> int:
        """The channels of q and k that one warpgroup multiplies."""
        return 64 * math.ceil(self.head_dim / 64 / self.cluster_size)

    @property
    def columns(self) -> int:
        return self.pv_width // self.cluster_size

    @property
    def slices(self) -> int:
        return math.ceil(self.value_dim / self.pv_width)

    @property
    def shared_bytes(self) -> int:
        per_key = 2 * (self.p_path == "shared") + 4 * (self.cluster_size - 1)
        per_row = 2 * self.q_stages * self.depth + self.block_n * per_key
        return self.warpgroups * ROWS * per_row + 2 * self.stages * self.block_n * (self.depth + self.columns)

    @property
    def registers(self) -> int:
        """For each computing thread, once the loading warpgroup has given up its own."""
        return 160 if self.warpgroups == 3 else 240

    @property
    def loading_registers(self) -> int:
        return 32 if self.warpgroups == 3 else 24

    @property
    def fits(self) -> bool:
        tiles = self.columns // 2 + self.block_n // 2 + self.block_n // 4 * (self.p_path == "registers")
        return self.shared_bytes <= SHARED_BYTES and tiles + 32 <= self.registers
