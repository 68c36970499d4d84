"""The warp that has TMA bring each tile into shared memory. What lies outside a tensor arrives as zeros."""

from typing import Any

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from runner.kernels.common.sm90.buffers import Buffers, layouts
from runner.kernels.common.sm90.cluster import cluster_rank
from runner.kernels.common.sm90.pipeline import Pipeline
from runner.kernels.common.sm90.primitives import Operand, Source, divide
from runner.kernels.common.sm90.tiling import Tiling
from runner.kernels.fmha.cute.schedule import Sizes, WorkTile, count_work_tiles, work_tile_at


def _boxes(tiling: Tiling) -> list[tuple[Any, int]]:
    return [
        ((tiling.pack, tiling.tokens), tiling.depth),
        (tiling.block_n, tiling.depth),
        (tiling.columns, tiling.block_n),
    ]


def describe(q: Operand, k: Operand, v: Operand, sizes: Sizes, tiling: Tiling, dtype: Any) -> tuple[Source, ...]:
    """On the host: q as [(head in its group, token), channel, key head, batch], k and v in their tiles' order."""
    outer = (sizes.kv_heads, sizes.batch)
    (q_batch, q_head, q_row), (k_batch, k_head, k_row), (v_batch, v_head, v_row) = (x[1:] for x in (q, k, v))
    views = [
        (q, ((sizes.group, sizes.q_len), tiling.head_dim), ((q_head, q_row), 1, q_head * sizes.group, q_batch)),
        (k, (sizes.kv_len, tiling.head_dim), (k_row, 1, k_head, k_batch)),
        (v, (tiling.value_dim, sizes.kv_len), (1, v_row, v_head, v_batch)),
    ]
    sources = []
    for (operand, shape, stride), layout, box in zip(views, layouts(tiling, dtype), _boxes(tiling), strict=False):
        start = cute.make_ptr(dtype, operand.address, cute.AddressSpace.gmem, assumed_align=16)
        tensor = cute.make_tensor(start, cute.make_layout((*shape, *outer), stride=stride))
        one = cute.slice_(layout, (None, None, 0))
        sources.append(Source(*cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), tensor, one, box)))
    return tuple(sources)


def _fill(
    pipeline: Pipeline, count: Int32, source: Source, box: tuple[Any, int], item: WorkTile, corners: list[Any]
) -> None:
    """One box for each part of the slot. `corners` count in boxes."""
    barrier, sequence = pipeline.producer_acquire(count), source.tensor[None, None, item.kv_head, item.batch]
    for part, corner in enumerate(corners):
        target = cute.group_modes(pipeline.tiles[None, None, pipeline.slot(count) * len(corners) + part], 0, 2)
        tile = cute.group_modes(cute.local_tile(sequence, box, corner), 0, 2)
        target, tile = cpasync.tma_partition(source.atom, 0, cute.make_layout(1), target, tile)
        cute.copy(source.atom, tile, target, tma_bar_ptr=barrier)


def _queries(buffers: Buffers, source: Source, item: WorkTile, turn: Int32, sizes: Sizes, tiling: Tiling) -> None:
    units = [divide(item.unit + number, sizes.packs)[::-1] for number in range(tiling.units)]
    _fill(buffers.q, turn, source, _boxes(tiling)[0], item, [(unit, cluster_rank(tiling)) for unit in units])


def _keys(buffers: Buffers, source: Source, item: WorkTile, before: Int32, step: Int32, tiling: Tiling) -> None:
    corners = [(item.last_tile - step, cluster_rank(tiling))]
    _fill(buffers.k, before + step, source, _boxes(tiling)[1], item, corners)


def _values(buffers: Buffers, source: Source, item: WorkTile, before: Int32, step: Int32, tiling: Tiling) -> None:
    corners = [(item.slice * tiling.cluster_size + cluster_rank(tiling), item.last_tile - step)]
    _fill(buffers.v, before + step, source, _boxes(tiling)[2], item, corners)


@cute.jit
def produce(buffers: Buffers, q: Source, k: Source, v: Source, sizes: Sizes, tiling: cutlass.Constexpr) -> None:
    """In the order of use, which has the keys one tile ahead of the values."""
    before = Int32(0)
    for turn in cutlass.range(count_work_tiles(sizes, tiling.cluster_size), unroll=1):
        item = work_tile_at(turn, sizes, tiling)
        _keys(buffers, k, item, before, 0, tiling)
        _queries(buffers, q, item, turn, sizes, tiling)
        for step in cutlass.range(1, item.tiles, unroll=1):
            _keys(buffers, k, item, before, step, tiling)
            _values(buffers, v, item, before, step - 1, tiling)
        _values(buffers, v, item, before, item.tiles - 1, tiling)
        before += item.tiles
