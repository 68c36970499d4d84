"""The TileLang program that turns what each segment adds into the state at each border between segments."""

from typing import Any

import tilelang.language as T

from runner.kernels.mamba3_mimo.tilelang_segments import Layer, cos_sin

THREADS, WIDTH = 128, 4  # a thread keeps WIDTH columns of one pair of channels
AHEAD = 8  # borders loaded at once, so that the serial walk waits for memory once in that many


def program(layer: Layer) -> Any:
    """state ← Rot(−angles)(decay · state + added), in place. The rotation starts the next segment at angle 0."""
    channels, columns = layer.state_shape
    pairs = channels // 2
    STATES = T.dynamic("STATES")

    @T.prim_func
    def mamba3_scan(
        states: T.Tensor([STATES, channels, columns], layer.dtype),
        totals: T.Tensor([STATES, pairs + 4], "float32"),
        sequences: T.int32,
        borders: T.int32,
    ) -> None:
        with T.Kernel(sequences, pairs * columns // WIDTH // THREADS, threads=THREADS) as (sequence, part):
            piece = part * THREADS + T.get_thread_binding()
            pair, column = piece // (columns // WIDTH), piece % (columns // WIDTH) * WIDTH
            added, sums = T.alloc_local([AHEAD, 2, WIDTH], layer.dtype), T.alloc_local([AHEAD, 2], "float32")
            state = T.alloc_local([2, WIDTH], "float32")
            T.clear(state)
            for group in T.serial(T.ceildiv(borders, AHEAD)):
                for step in T.unroll(AHEAD):
                    slot = sequence * borders + T.min(group * AHEAD + step, borders - 1)
                    sums[step, 0], sums[step, 1] = totals[slot, pair], totals[slot, pairs]
                    for half in T.unroll(2):
                        for e in T.vectorized(WIDTH):
                            added[step, half, e] = states[slot, 2 * pair + half, column + e]
                for step in T.unroll(AHEAD):
                    if group * AHEAD + step < borders:
                        cos, sin = cos_sin(sums[step, 0])
                        fading = T.exp2(sums[step, 1])
                        for e in T.unroll(WIDTH):
                            x = state[0, e] * fading + T.cast(added[step, 0, e], "float32")
                            y = state[1, e] * fading + T.cast(added[step, 1, e], "float32")
                            state[0, e] = x * cos + y * sin
                            state[1, e] = y * cos - x * sin
                        here = sequence * borders + group * AHEAD + step
                        for half in T.unroll(2):
                            for e in T.vectorized(WIDTH):
                                states[here, 2 * pair + half, column + e] = state[half, e]

    return mamba3_scan
