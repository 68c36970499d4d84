"""The TileLang program that walks one segment of one head, a chunk at a time.

Rotation and decay are measured from the segment's start, so a segment needs nothing from the others but a state.
Angles are kept in turns and decays in base 2. A tile's row is token · rank + r.
"""

import math
from typing import Any, NamedTuple

import tilelang.language as T

COLUMNS = 64  # of the value width, for each block
LOG2E = math.log2(math.e)
# TileLang always asks for one block on each SM, and the compiler then spends the registers that a second would need.
LAUNCH_BOUNDS = """
#undef __launch_bounds__
#define __launch_bounds__(threads, one) __attribute__((launch_bounds(threads, {blocks})))
"""


class Layer(NamedTuple):
    """What a program is compiled for. Batch size and length are not part of it."""

    heads: int
    groups: int
    state_dim: int
    value_dim: int
    rank: int
    angles: int
    dtype: str
    weight_dtype: str
    gate: bool
    skip: bool
    tensor_cores: bool
    chunk: int
    threads: int

    @property
    def rows(self) -> int:
        return -(-self.chunk * self.rank // 64) * 64

    @property
    def channels(self) -> int:
        return -(-self.state_dim // 64) * 64

    @property
    def slices(self) -> int:
        return -(-self.value_dim // COLUMNS)

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.channels, self.slices * COLUMNS

    @property
    def shared_bytes(self) -> int:
        rows, width = self.rows, self.channels + 4 * (not self.tensor_cores)
        operands = 2 * rows * width + (2 * rows + self.channels) * COLUMNS + rows * rows
        sums = rows * (COLUMNS + 8) + self.chunk * (self.channels // 2 + 6)
        return operands * (4 if self.dtype == "float32" else 2) + 4 * sums + 256  # and alignment

    @property
    def blocks_per_sm(self) -> int:
        return 2 if self.shared_bytes <= 113 * 1024 else 1


def cos_sin(phase: Any) -> tuple[Any, Any]:
    """Cosine and sine. Within half a turn, the hardware's approximations are good to 2^-21."""
    radians = (phase - T.nearbyint(phase)) * (2 * math.pi)
    return T.call_pure_extern("float32", "__cosf", radians), T.call_pure_extern("float32", "__sinf", radians)


def _sigmoid(x: Any) -> Any:
    return T.call_pure_extern("float32", "__fdividef", 1.0, 1 + T.exp2(-LOG2E * x))


def _to_fp32(x: Any) -> Any:
    return T.cast(x, "float32")


def _quad(dtype: str) -> Any:
    return T.alloc_local([4], dtype)


def program(layer: Layer, writes_output: bool) -> Any:
    """Without `writes_output`, it stores what each segment but the last adds to the state, and its total angles
    and decay. With it, a segment starts from the state before it and computes its outputs."""
    H, G, N, P, R, C = layer.heads, layer.groups, layer.state_dim, layer.value_dim, layer.rank, layer.chunk
    ROWS, CHANNELS, THREADS, dtype, weight = layer.rows, layer.channels, layer.threads, layer.dtype, layer.weight_dtype
    DECAY = CHANNELS // 2  # the column of `sums` after the angles
    WIDTH = CHANNELS + 4 * (not layer.tensor_cores)  # padding keeps plain loads of a column off one bank
    # A thread rotates 8 channels of a token, and scales 4 of its values, for every rank.
    ROTATIONS, SCALINGS = -(-C * N // 8 // THREADS), -(-C * COLUMNS // 4 // THREADS)
    B, S, STATES = (T.dynamic(name) for name in ("B", "S", "STATES"))
    bounds = LAUNCH_BOUNDS.format(blocks=layer.blocks_per_sm)

    def thread_piece(number: Any, thread: Any, width: int, size: int) -> tuple[Any, Any]:
        """The token and first channel of a thread's piece."""
        piece = number * THREADS + thread
        return piece // (width // size), piece % (width // size) * size

    def token_of(row: Any) -> Any:
        return T.min(row // R, C - 1)

    @T.macro
    def fence_and_sync() -> None:
        """Between a tile's stores and the tensor cores' reads."""
        T.fence_proxy_async()
        T.sync_threads()

    @T.macro
    def gemm(
        a: Any, b: Any, total: Any, transpose_a: bool = False, transpose_b: bool = False, clear: bool = False
    ) -> None:
        if layer.tensor_cores:
            T.gemm(a, b, total, transpose_A=transpose_a, transpose_B=transpose_b, clear_accum=clear)
        else:
            if clear:
                T.clear(total)
            for k in T.serial(ROWS if transpose_a else CHANNELS if transpose_b else b.shape[0]):
                for i, j in T.Parallel(*total.shape):
                    total[i, j] += (a[k, i] if transpose_a else a[i, k]) * (b[j, k] if transpose_b else b[k, j])

    @T.macro
    def rotate(raw: Any, bias: Any, tile: Any, number: Any, head: Any, t: Any, n: Any, cos: Any, sin: Any) -> None:
        offset, rotated = T.alloc_local([8], weight), T.alloc_local([8], "float32")
        for r in T.unroll(R, explicit=True):
            for e in T.vectorized(8):
                offset[e] = bias[head, r, n + e]
            for e in T.unroll(4):
                x = _to_fp32(raw[number, r, 2 * e]) + _to_fp32(offset[2 * e])
                y = _to_fp32(raw[number, r, 2 * e + 1]) + _to_fp32(offset[2 * e + 1])
                rotated[2 * e] = x * cos[e] - y * sin[e]
                rotated[2 * e + 1] = x * sin[e] + y * cos[e]
            for e in T.vectorized(8):
                tile[t * R + r, n + e] = rotated[e]

    @T.macro
    def prefetch(sources: Any, targets: Any, b: Any, head: Any, first: Any, thread: Any) -> None:
        """What a chunk needs first. It starts after the last product of the chunk before, whose fence would wait."""
        angles, adt, dt, trap = sources
        raw_angles, steps, schedule = targets
        for number in T.unroll(ROTATIONS):
            t, n = thread_piece(number, thread, N, 8)
            if t < C and n // 2 < layer.angles:
                steps[number] = dt[b, head, T.min(first + t, S - 1)]
                for e in T.vectorized(4):
                    raw_angles[number, e] = angles[b, T.min(first + t, S - 1), head, n // 2 + e]
        this, following = T.min(first + thread % C, S - 1), T.min(first + thread % C + 1, S - 1)
        schedule[0], schedule[1], schedule[2] = trap[b, head, this], dt[b, head, this], adt[b, head, this]
        schedule[3], schedule[4] = trap[b, head, following], dt[b, head, following]

    @T.prim_func
    def mamba3_segments(
        q: T.Tensor([B, S, R, G, N], dtype),
        k: T.Tensor([B, S, R, G, N], dtype),
        v: T.Tensor([B, S, H, P], dtype),
        z: T.Tensor([B, S, H, P], dtype),
        q_bias: T.Tensor([H, R, N], weight),
        k_bias: T.Tensor([H, R, N], weight),
        mimo_v: T.Tensor([H, R, P], weight),
        mimo_z: T.Tensor([H, R, P], weight),
        mimo_o: T.Tensor([H, R, P], weight),
        D: T.Tensor([H], weight),
        angles: T.Tensor([B, S, H, layer.angles], "float32"),
        adt: T.Tensor([B, H, S], "float32"),
        dt: T.Tensor([B, H, S], "float32"),
        trap: T.Tensor([B, H, S], "float32"),
        states: T.Tensor([STATES, *layer.state_shape], dtype),
        totals: T.Tensor([STATES, DECAY + 4], "float32"),
        out: T.Tensor([B, S, H, P], dtype),
        borders: T.int32,
        length: T.int32,
    ) -> None:
        segments = borders + 1 if writes_output else borders
        # Neighbouring blocks are heads of one segment, which share q and k.
        with T.Kernel(B * H, segments, layer.slices, threads=THREADS, prelude=bounds) as (block, segment, part):
            thread = T.get_thread_binding()
            b, head = block // H, block % H
            group, slot, left = head // (H // G), block * borders + segment, part * COLUMNS

            queries, keys = T.alloc_shared([ROWS, WIDTH], dtype), T.alloc_shared([ROWS, WIDTH], dtype)
            values, weighted = T.alloc_shared([ROWS, COLUMNS], dtype), T.alloc_shared([ROWS, COLUMNS], dtype)
            before, mixing = T.alloc_shared([CHANNELS, COLUMNS], dtype), T.alloc_shared([ROWS, ROWS], dtype)
            sums = T.alloc_shared([C, DECAY + 4], "float32")
            now, later = T.alloc_shared([C], "float32"), T.alloc_shared([C], "float32")
            results = T.alloc_shared([ROWS, COLUMNS + 8], "float32")
            state = T.alloc_fragment([CHANNELS, COLUMNS], "float32")
            scores, total = T.alloc_fragment([ROWS, ROWS], "float32"), T.alloc_fragment([ROWS, COLUMNS], "float32")
            raw_q, raw_k = T.alloc_local([ROTATIONS, R, 8], dtype), T.alloc_local([ROTATIONS, R, 8], dtype)
            raw_v, raw_z = T.alloc_local([SCALINGS, 4], dtype), T.alloc_local([SCALINGS, 4], dtype)
            raw_angles, steps = T.alloc_local([ROTATIONS, 4], "float32"), T.alloc_local([ROTATIONS], "float32")
            schedule = T.alloc_local([5], "float32")
            four, cos, sin = _quad("float32"), _quad("float32"), _quad("float32")
            scale_v, scale_z, scale_o = _quad(weight), _quad(weight), _quad(weight)
            carried = T.alloc_var("float32", init=0)

            prefetch((angles, adt, dt, trap), (raw_angles, steps, schedule), b, head, segment * length, thread)
            T.clear(state)
            if layer.angles <= thread and thread < DECAY:  # pairs that are not rotated
                for t in T.serial(C):
                    sums[t, thread] = 0
            if C * R < ROWS or N < CHANNELS or P % COLUMNS:
                T.clear(keys)
                T.clear(weighted)
                if writes_output:
                    T.clear(queries)
                    T.clear(values)
            if writes_output and segment > 0:
                T.copy(states[slot - 1, :, left : left + COLUMNS], state)

            for chunk in T.serial(T.ceildiv(T.min(length, S - segment * length), C)):
                first = segment * length + chunk * C
                # Every load starts before the first barrier. Tokens past the end repeat the last, and reach no output.
                for number in T.unroll(ROTATIONS):
                    t, n = thread_piece(number, thread, N, 8)
                    if t < C:
                        for r in T.unroll(R, explicit=True):
                            for e in T.vectorized(8):
                                raw_k[number, r, e] = k[b, T.min(first + t, S - 1), r, group, n + e]
                            if writes_output:
                                for e in T.vectorized(8):
                                    raw_q[number, r, e] = q[b, T.min(first + t, S - 1), r, group, n + e]
                for number in T.unroll(SCALINGS):
                    t, p = thread_piece(number, thread, COLUMNS, 4)
                    if t < C and left + p < P:
                        for e in T.vectorized(4):
                            raw_v[number, e] = v[b, T.min(first + t, S - 1), head, left + p + e]
                        if writes_output and layer.gate:
                            for e in T.vectorized(4):
                                raw_z[number, e] = z[b, T.min(first + t, S - 1), head, left + p + e]
                for number in T.unroll(ROTATIONS):
                    t, n = thread_piece(number, thread, N, 8)
                    if t < C and n // 2 < layer.angles:
                        for e in T.unroll(4):
                            four[e] = T.tanh(raw_angles[number, e]) * steps[number] / 2
                        for e in T.vectorized(4):
                            sums[t, n // 2 + e] = four[e]
                if thread < C:
                    own = _sigmoid(schedule[0]) * schedule[1]
                    now[thread] = own
                    later[thread] = own + _sigmoid(-schedule[3]) * schedule[4]
                    sums[thread, DECAY] = schedule[2] * LOG2E
                T.sync_threads()

                if thread <= DECAY:  # angles go on from the last chunk; the decay starts again
                    running = T.alloc_var("float32")
                    running = T.if_then_else(thread < DECAY, carried, 0.0)
                    for t in T.unroll(C):
                        running += sums[t, thread]
                        sums[t, thread] = running
                    carried = T.if_then_else(thread < DECAY, running - T.nearbyint(running), carried + running)
                T.sync_threads()

                for number in T.unroll(ROTATIONS):
                    t, n = thread_piece(number, thread, N, 8)
                    if t < C:
                        for e in T.vectorized(4):
                            four[e] = sums[t, n // 2 + e]
                        for e in T.unroll(4):
                            cos[e], sin[e] = cos_sin(four[e])
                        rotate(raw_k, k_bias, keys, number, head, t, n, cos, sin)
                        if writes_output:
                            rotate(raw_q, q_bias, queries, number, head, t, n, cos, sin)
                for number in T.unroll(SCALINGS):
                    t, p = thread_piece(number, thread, COLUMNS, 4)
                    if t < C and left + p < P:
                        remaining = later[t] * T.exp2(sums[C - 1, DECAY] - sums[t, DECAY])
                        for r in T.unroll(R, explicit=True):
                            for e in T.vectorized(4):
                                scale_v[e] = mimo_v[head, r, left + p + e]
                            for e in T.unroll(4):
                                four[e] = _to_fp32(raw_v[number, e]) * _to_fp32(scale_v[e])
                            if writes_output:
                                for e in T.vectorized(4):
                                    values[t * R + r, p + e] = four[e]
                            for e in T.vectorized(4):
                                weighted[t * R + r, p + e] = four[e] * remaining

                if writes_output:
                    T.copy(state, before)
                fading = T.exp2(sums[C - 1, DECAY])
                for i, j in T.Parallel(CHANNELS, COLUMNS):
                    state[i, j] *= fading
                fence_and_sync()
                gemm(keys, weighted, state, transpose_a=True)

                if writes_output:
                    gemm(queries, keys, scores, transpose_b=True, clear=True)
                    for i, j in T.Parallel(ROWS, ROWS):
                        decayed = later[token_of(j)] * T.exp2(sums[token_of(i), DECAY] - sums[token_of(j), DECAY])
                        # A let keeps the choice scalar: TileLang 0.1.8 aborts on a vector one.
                        factor = T.Select(j // R < i // R, decayed, T.Select(j // R == i // R, now[token_of(i)], 0.0))
                        scores[i, j] *= factor
                    T.copy(scores, mixing)
                    gemm(queries, before, total, clear=True)
                    for i, j in T.Parallel(ROWS, COLUMNS):
                        total[i, j] *= T.exp2(sums[token_of(i), DECAY])
                    fence_and_sync()
                    gemm(mixing, values, total)
                    T.copy(total, results[:, :COLUMNS])

                prefetch((angles, adt, dt, trap), (raw_angles, steps, schedule), b, head, first + C, thread)
                if writes_output:
                    T.sync_threads()

                    for number in T.unroll(SCALINGS):
                        t, p = thread_piece(number, thread, COLUMNS, 4)
                        if t < C and left + p < P and first + t < S:
                            y = _quad("float32")
                            T.clear(y)
                            for r in T.unroll(R, explicit=True):
                                for e in T.vectorized(4):
                                    four[e] = results[t * R + r, p + e]
                                for e in T.vectorized(4):
                                    scale_o[e] = mimo_o[head, r, left + p + e]
                                if layer.skip:
                                    for e in T.vectorized(4):
                                        scale_v[e] = mimo_v[head, r, left + p + e]
                                    for e in T.unroll(4):
                                        four[e] += _to_fp32(D[head]) * _to_fp32(raw_v[number, e]) * _to_fp32(scale_v[e])
                                if layer.gate:
                                    for e in T.vectorized(4):
                                        scale_z[e] = mimo_z[head, r, left + p + e]
                                    for e in T.unroll(4):
                                        gate = _to_fp32(raw_z[number, e]) * _to_fp32(scale_z[e])
                                        four[e] *= gate * _sigmoid(gate)
                                for e in T.unroll(4):
                                    y[e] += four[e] * _to_fp32(scale_o[e])
                            for e in T.vectorized(4):
                                out[b, first + t, head, left + p + e] = y[e]

            if not writes_output:
                T.copy(state, states[slot, :, left : left + COLUMNS])
                if thread <= DECAY and part == 0:
                    totals[slot, thread] = carried

    return mamba3_segments
