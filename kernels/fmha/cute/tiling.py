"""What is fixed when the kernel is compiled. No length is."""

import math
from dataclasses import dataclass

from runner.kernels.common.layouts import SHARED_MEMORY, power_of_two

ROWS = 64  # of one warpgroup's multiply
SHARED_BYTES = SHARED_MEMORY - 2048  # barriers and alignment take some
P_PATHS = ("registers", "shared")


def _padded(size: int) -> int:
    step = 64 if size <= 256 else 128
    return -(-size // step) * step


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
    exact_top: bool = False  # whether each row's largest score must be found

    @property
    def halves(self) -> int:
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
        return 64 * math.ceil(self.head_dim / 64 / self.halves)

    @property
    def columns(self) -> int:
        return self.pv_width // self.halves

    @property
    def slices(self) -> int:
        return math.ceil(self.value_dim / self.pv_width)

    @property
    def shared_bytes(self) -> int:
        per_row = 2 * self.depth + self.block_n * (2 * (self.p_path == "shared") + 4 * (self.halves - 1))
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


def _check(name: str, value: object, allowed: range | tuple[object, ...]) -> None:
    if value is not None and (value not in allowed or isinstance(value, bool | float)):
        listed = f"{allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else " or ".join(map(str, allowed))
        step = f", in steps of {allowed.step}" if isinstance(allowed, range) and allowed.step > 1 else ""
        raise NotImplementedError(f"{name} must be {listed}{step}, not {value!r}")


def choose(
    head_dim: int,
    value_dim: int,
    group: int,
    is_short: bool,
    p_path: str | None = None,
    pv_width: int | None = None,
    warpgroups: int | None = None,
    block_n: int | None = None,
    stages: int | None = None,
    exact_top: bool = False,
) -> Tiling:
    """The largest tile that fits beside the knobs given. `is_short`: one unit holds all the queries of a key head."""
    _check("p_path", p_path, P_PATHS)
    _check("pv_width", pv_width, (64, 128, 192, 256, 384, 512))
    _check("warpgroups", warpgroups, range(1, 4))
    _check("block_n", block_n, range(16, 257, 16))
    _check("stages", stages, range(1, 9))
    width = min(pv_width or 512, _padded(value_dim))
    usual = 1 if is_short else 3 if max(head_dim, width) <= 64 else 2
    pack = power_of_two(group) if is_short else math.gcd(group, ROWS)
    depths = (3, 2) if is_short or usual == 3 else (2,)
    for keys in (block_n,) if block_n else (128, 96, 64, 48, 32, 16):
        for count in (stages,) if stages else depths:
            sizes = head_dim, value_dim, pack, warpgroups or usual, keys, count, width
            tiling = Tiling(*sizes, p_path or P_PATHS[0], exact_top=exact_top)
            if tiling.fits:
                return tiling
    raise NotImplementedError("these knobs need more shared memory or registers than an SM has")
