"""What is fixed when attention's backward is compiled: its passes, and their tile sizes. No length is."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from runner.kernels.common.layouts import SHARED_MEMORY
from runner.kernels.common.sm90.tiling import ROWS
from runner.kernels.fmha.cute.tiling import check_knob

WARPGROUPS = 2  # that compute; one more loads
HELD = WARPGROUPS * ROWS
REGISTERS, LOADING_REGISTERS = 240, 24
SPARE_REGISTERS, BARRIER_BYTES = 32, 256
DQ_PATHS = ("shared", "registers")
# A query's statistics. A weight is 2^((score − LARGE_MAX) · exponent − SHIFT), and the gradient of its score is
# weight · (dp − DELTA).
SHIFT, DELTA, LARGE_MAX = KINDS = range(3)
TERMS = 8  # words for each query; see scratch.py


@dataclass(frozen=True)
class Pass:
    """One launch. A block holds 128 keys and their values while tiles of queries and of d_out stream past, or, to
    give dq alone, 128 queries while keys stream past. Each warpgroup sums the gradients of 64 held rows in registers.

    Of a pair of tensors, the first is q or k, and the second is d_out or v.
    """

    head_dim: int
    value_dim: int
    gives: tuple[str, ...]
    block: int  # the rows of a streamed tile
    stages: tuple[int, int]  # of the streamed pair
    dq_path: str
    is_ordered: bool  # whether blocks add to dq in the order of their keys
    has_softcap: bool
    is_ragged: bool
    is_packed: bool

    @property
    def holds_keys(self) -> bool:
        return self.gives != ("dq",)

    @property
    def sums_dv(self) -> bool:
        return "dv" in self.gives

    @property
    def needs_ds(self) -> bool:
        return self.gives != ("dv",)

    @property
    def adds_dq(self) -> bool:
        """Whether each step adds its share of dq to a sum in global memory."""
        return self.holds_keys and "dq" in self.gives

    @property
    def folds(self) -> bool:
        """Whether the multiplies subtract the queries' statistics. Wide heads have no room for that."""
        return self.holds_keys and self.needs_ds and self.sums_dv

    @property
    def folds_shift(self) -> bool:
        """A soft cap needs the scores as they are."""
        return self.folds and not self.has_softcap

    @property
    def statistics_words(self) -> int:
        """Of each streamed query; see scratch.py."""
        return len(KINDS) * self.holds_keys + TERMS * self.folds

    @property
    def widths(self) -> tuple[int, int]:
        """Of a pair's tiles."""
        return padded(self.head_dim), padded(self.value_dim)

    @property
    def dq_share(self) -> tuple[int, int]:
        """A warpgroup's part of a step's dq: slabs of 64 channels, and queries."""
        slabs = self.widths[0] // ROWS
        return (slabs, self.block // WARPGROUPS) if slabs % WARPGROUPS else (slabs // WARPGROUPS, self.block)

    @property
    def shared_bytes(self) -> int:
        first, second = self.widths
        per_row = 2 * (self.stages[0] * first + self.stages[1] * second) + 4 * self.stages[0] * self.statistics_words
        per_row += self.adds_dq * (4 * HELD + 4 * first * (self.dq_path == "shared"))
        return 2 * HELD * (first + second * self.needs_ds) + self.block * per_row + BARRIER_BYTES

    def _has_registers(self, packs_late: bool) -> bool:
        sums = (self.widths[0] * self.needs_ds + self.widths[1] * self.sums_dv) // 2
        scores = self.block // 4 * (2 + 2 * self.needs_ds + (self.sums_dv and not packs_late))
        dq = (math.prod(self.dq_share) + self.block) // 2 if self.adds_dq else 0
        return sums + max(scores, dq) + SPARE_REGISTERS <= REGISTERS

    @property
    def packs_late(self) -> bool:
        """Whether P is rounded only together with dS. Then dV starts later, and a larger tile fits the registers."""
        return self.folds_shift and self.widths == (ROWS, ROWS) and not self._has_registers(False)

    @property
    def fits(self) -> bool:
        return self.shared_bytes <= SHARED_MEMORY and self._has_registers(self.packs_late)


def padded(channels: int) -> int:
    return 64 * math.ceil(channels / 64)


def granule(passes: tuple[Pass, ...]) -> int:
    """In scratch memory, each sequence's queries are padded to a multiple of this."""
    return math.lcm(*(x.block for x in passes if x.holds_keys))


def _largest(
    dims: tuple[int, int], gives: tuple[str, ...], block: int | None, dq_path: str | None, options: dict[str, Any]
) -> Pass:
    # Without dv, the second is needed only briefly.
    depths = [(3, 3), (3, 2), (2, 2), *([] if "dv" in gives else [(2, 1)])]
    blocks, paths = (block,) if block else (128, 96, 64, 48, 32, 16), (dq_path,) if dq_path else DQ_PATHS
    for rows, path, stages in itertools.product(blocks, paths, depths):
        if (found := Pass(*dims, gives, rows, stages, path, **options)).fits:
            return found
    raise NotImplementedError("these knobs need more shared memory or registers than an SM has")


def choose(
    head_dim: int,
    value_dim: int,
    deterministic: bool,
    block_m: int | None = None,
    dq_path: str | None = None,
    *,
    has_softcap: bool = False,
    is_ragged: bool = False,
    is_packed: bool = False,
) -> tuple[Pass, ...]:
    """As few passes as registers allow. To be deterministic, blocks add to dq in a fixed order, which takes the path
    through shared memory. Without that, dq has a pass of its own."""
    check_knob("block_m", block_m, range(16, 129, 16))
    check_knob("dq_path", dq_path, DQ_PATHS)
    dims, is_narrow = (head_dim, value_dim), padded(head_dim) + padded(value_dim) <= 256
    is_ordered = deterministic and is_narrow and dq_path != "registers"
    options = {"is_ordered": is_ordered, "has_softcap": has_softcap, "is_ragged": is_ragged, "is_packed": is_packed}
    by_queries = [_largest(dims, ("dq",), None, None, options)] if deterministic and not is_ordered else []
    with_dk, dq_path = ("dk",) if by_queries else ("dk", "dq"), "shared" if is_ordered else dq_path
    by_keys = [(*with_dk, "dv")] if is_narrow else [with_dk, ("dv",)]
    return *(_largest(dims, gives, block_m, dq_path, options) for gives in by_keys), *by_queries
