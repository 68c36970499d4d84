"""Choosing dense attention's tile sizes."""

import math
from dataclasses import dataclass, replace
from typing import Any

from runner.kernels.common.layouts import power_of_two
from runner.kernels.common.sm90.tiling import ROWS, Tiling

P_PATHS = ("registers", "shared")


@dataclass(frozen=True)
class Variant(Tiling):
    """A tiling, and the options that need code of their own."""

    has_packs: bool = False  # whether a group has more heads than one unit holds
    has_window: bool = False
    has_softcap: bool = False
    is_ragged: bool = False  # whether the sequences have lengths of their own
    is_packed: bool = False
    page_size: int = 0  # of a paged cache
    is_short: bool = False  # whether one unit holds all the queries of a KV head, so that each key is read once
    keeps_statistics: bool = False  # for a backward

    @property
    def box_keys(self) -> int:
        """The keys of one copy, which stays within a page."""
        return math.gcd(self.block_n, self.page_size)


def _padded(size: int) -> int:
    step = 64 if size <= 256 else 128
    return -(-size // step) * step


def check_knob(name: str, value: object, allowed: range | tuple[object, ...]) -> None:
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
    exact_max: bool = False,
    is_long_fp16: bool = False,
    **options: Any,
) -> Variant:
    """The largest tile that fits beside the knobs given. `is_short`: one unit holds all the queries of a key head.

    Spread scores make fp16 rescale at every tile, so it gains from fewer tiles where rows are too long to notice a
    ragged last one.
    """
    check_knob("p_path", p_path, P_PATHS)
    check_knob("pv_width", pv_width, (64, 128, 192, 256, 384, 512))
    check_knob("warpgroups", warpgroups, range(1, 4))
    check_knob("block_n", block_n, range(16, 257, 16))
    check_knob("stages", stages, range(1, 9))
    width = min(pv_width or 512, _padded(value_dim))
    usual = 1 if is_short else 3 if max(head_dim, width) <= 64 else 2
    pack = power_of_two(group) if is_short else math.gcd(group, ROWS)
    depths = (3, 2) if usual == 3 or (is_short and width != 128) else (2,)  # decoding at 128 is faster with two
    widest = (160,) if is_long_fp16 and not is_short and _padded(head_dim) == width == 128 else ()
    for keys in (block_n,) if block_n else (*widest, 128, 96, 64, 48, 32, 16):
        for count in (stages,) if stages else depths:
            sizes = head_dim, value_dim, pack, warpgroups or usual, keys, count, width
            tiling = Variant(
                *sizes, p_path or P_PATHS[0], exact_max=exact_max, has_packs=group > pack, is_short=is_short, **options
            )
            if tiling.fits:
                prefetching = replace(tiling, q_stages=2)  # the next item's queries load while this one is worked on
                return prefetching if prefetching.fits and not is_short else tiling
    raise NotImplementedError("these knobs need more shared memory or registers than an SM has")
