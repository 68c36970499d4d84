"""Sums over the channels of q and k: the outputs, and the gradients of all that multiplies the values.

Tiles are [column, rank, token] here. The tensor cores then leave all ranks of a token with one thread.
"""

import triton
import triton.language as tl

from runner.kernels.mamba3_mimo import triton_tiles as tiles


@triton.jit
def _sum_over_channels(
    q: tl.tensor,
    k: tl.tensor,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    theta: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    tile: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    p: tl.tensor,
    L: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Q·Kᵀ, what Q reads from the state, and what K reads from its gradient."""
    scores = tl.full((L.ROWS, L.ROWS), 0, tl.float32)
    read, d_written = tl.full((L.BLOCK_P, L.ROWS), 0, tl.float32), tl.full((L.BLOCK_P, L.ROWS), 0, tl.float32)
    for n in range(0, L.N, L.BLOCK_N):
        places, inside = tiles.state_places(tile, p, n, L)
        state = tl.load(states + places, inside, 0.0)
        if d_states is not None:
            d_state = tl.load(d_states + places, inside, 0.0)
        cos, sin = tiles.load_rotation(theta, tile, n, L)
        queries = tiles.load_rotated(q, q_bias, cos, sin, first, count, head, n, L)
        keys = tiles.load_rotated(k, k_bias, cos, sin, first, count, head, n, L)
        scores = tiles.product(queries, tl.trans(keys), scores, L)
        read = tiles.product(state, tl.trans(queries), read, L)
        if d_states is not None:
            d_written = tiles.product(d_state, tl.trans(keys), d_written, L)
    return scores, _by_rank(read, L), _by_rank(d_written, L)


@triton.jit
def _by_rank(x: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, (L.BLOCK_P, L.RANKS, L.C))


@triton.jit
def _flat(x: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, (L.BLOCK_P, L.ROWS))


@triton.jit
def _axes(p: tl.tensor, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    column = p + tl.arange(0, L.BLOCK_P)
    return column[:, None, None], tl.arange(0, L.RANKS)[None, :, None], tl.arange(0, L.C)[None, None, :]


@triton.jit
def outputs(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    z: tl.tensor,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    mimo_v: tl.tensor,
    mimo_z: tl.tensor,
    mimo_o: tl.tensor,
    D: tl.tensor,
    chunks: tl.tensor,
    theta: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    y: tl.tensor,
    L: tl.constexpr,
) -> None:
    """A program has one block of columns of one chunk and head."""
    tile, p = tl.program_id(0).to(tl.int64), tl.program_id(1) * L.BLOCK_P
    chunk, head = tile // L.H, tl.program_id(0) % L.H
    first, count = tl.load(chunks + 4 * chunk), tl.load(chunks + 4 * chunk + 1).to(tl.int32)
    column, r, t = _axes(p, L)
    places, inside = tiles.value_places(first, count, head, t, column, L)
    dtype: tl.constexpr = v.dtype.element_ty

    scores, out, _ = _sum_over_channels(q, k, q_bias, k_bias, theta, states, None, tile, first, count, head, p, L)
    mixing = tiles.apply_mask(scores, factors, tile, L).to(dtype)
    x = tl.load(v + places, inside, 0.0).to(tl.float32) * tiles.load_weights(mimo_v, head, r, column, L)
    out *= tiles.load_factor(factors, tile, tiles.READ, t, L)
    if D is not None:
        out += tl.load(D + head).to(tl.float32) * x
    out = _by_rank(tiles.product(_flat(x.to(dtype), L), tl.trans(mixing), _flat(out, L), L), L)
    if z is not None:
        gate = tl.load(z + places, inside, 0.0).to(tl.float32) * tiles.load_weights(mimo_z, head, r, column, L)
        out *= gate * tiles.sigmoid(gate)
    out *= tiles.load_weights(mimo_o, head, r, column, L)
    tl.store(y + places, tl.sum(out, 1, keep_dims=True).to(dtype), inside)


@triton.jit
def _store_schedule_shares(
    shares: tl.tensor,
    pairs: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    factors: tl.tensor,
    tile: tl.tensor,
    L: tl.constexpr,
) -> None:
    """From the gradients of the mask [C, C], of READ and of WRITE to those of adt, OWN and LATER.

    A token's adt scales what passes from before it to it or beyond. Only those terms are added, so that none has to
    cancel: under strong decay, the rest would drown them.
    """
    t = tl.arange(0, L.C)
    i, j = t[:, None], t[None, :]
    faded = pairs * tiles.load_fading(factors, tile, L)
    whole = tiles.load_factor(factors, tile, tiles.DECAY, L.C - 1, L)
    writes *= tl.exp2(whole - tiles.load_factor(factors, tile, tiles.DECAY, t, L))
    beyond = (tl.cumsum(faded, 0, reverse=True) + writes[None, :]) * tiles.load_factor(factors, tile, tiles.LATER, j, L)
    reads *= tiles.load_factor(factors, tile, tiles.READ, t, L)
    tl.store(shares + t, tl.sum(tl.where(j < i, beyond, reads[None, :]), 1))
    tl.store(shares + L.C + t, tl.sum(tl.where(i == j, pairs, 0.0), 1))
    tl.store(shares + 2 * L.C + t, tl.sum(faded, 0) + writes)


@triton.jit(do_not_specialize=["total", "run"])
def gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    z: tl.tensor,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    mimo_v: tl.tensor,
    mimo_z: tl.tensor,
    mimo_o: tl.tensor,
    D: tl.tensor,
    chunks: tl.tensor,
    theta: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    d_y: tl.tensor,
    d_v: tl.tensor,
    d_z: tl.tensor,
    d_weights: tl.tensor,
    shares: tl.tensor,
    total: int,
    run: int,
    L: tl.constexpr,
) -> None:
    """A program has one block of columns of one head, for a `run` of the `total` chunks.

    `d_weights` [runs, 4, H, R, P] gets its shares of the gradients of mimo_v, mimo_z, mimo_o and D.
    """
    part, head, p = (tl.program_id(0) // L.H).to(tl.int64), tl.program_id(0) % L.H, tl.program_id(1) * L.BLOCK_P
    column, r, t = _axes(p, L)
    dtype: tl.constexpr = v.dtype.element_ty
    d_mimo_v = tl.full((L.BLOCK_P, L.RANKS, 1), 0, tl.float32)
    d_mimo_z, d_mimo_o, d_skip = d_mimo_v, d_mimo_v, d_mimo_v

    for chunk in tl.range(part * run, tl.minimum(part * run + run, total), num_stages=1, disable_licm=True):
        first, count = tl.load(chunks + 4 * chunk), tl.load(chunks + 4 * chunk + 1).to(tl.int32)
        tile = chunk * L.H + head
        places, inside = tiles.value_places(first, count, head, t, column, L)
        value, upstream = tl.load(v + places, inside, 0.0), tl.load(d_y + places, inside, 0.0)
        if z is not None:
            raw_gate = tl.load(z + places, inside, 0.0)
        scores, out, d_x = _sum_over_channels(
            q, k, q_bias, k_bias, theta, states, d_states, tile, first, count, head, p, L
        )
        value, upstream = value.to(tl.float32), upstream.to(tl.float32)
        scale_v, scale_o = (
            tiles.load_weights(mimo_v, head, r, column, L),
            tiles.load_weights(mimo_o, head, r, column, L),
        )
        x, d_out = value * scale_v, upstream * scale_o
        if z is not None:
            scale_z = tiles.load_weights(mimo_z, head, r, column, L)
            gate = raw_gate.to(tl.float32) * scale_z
            opening = tiles.sigmoid(gate)
            d_out *= gate * opening
        reads, writes = tl.sum(tl.sum(d_out * out, 1), 0), tl.sum(tl.sum(x * d_x, 1), 0)
        out *= tiles.load_factor(factors, tile, tiles.READ, t, L)
        d_x *= tiles.load_factor(factors, tile, tiles.WRITE, t, L)
        if D is not None:
            skip = tl.load(D + head).to(tl.float32)
            out += skip * x
            d_x += skip * d_out
            d_skip += tl.sum(x * d_out, 2, keep_dims=True)

        x, d_out = _flat(x.to(dtype), L), _flat(d_out.to(dtype), L)
        mixing = tiles.apply_mask(scores, factors, tile, L).to(dtype)
        pairs = tl.reshape(tiles.product(tl.trans(d_out), x, None, L) * scores, (L.RANKS, L.C, L.RANKS, L.C))
        own_shares = shares + (tile * tl.num_programs(1) + tl.program_id(1)) * (3 * L.C)
        _store_schedule_shares(own_shares, tl.sum(tl.sum(pairs, 2), 0), reads, writes, factors, tile, L)

        d_x = _by_rank(tiles.product(d_out, mixing, _flat(d_x, L), L), L)
        tl.store(d_v + places, tl.sum(d_x * scale_v, 1, keep_dims=True).to(dtype), inside)
        d_mimo_v += tl.sum(d_x * value, 2, keep_dims=True)
        out = _by_rank(tiles.product(x, tl.trans(mixing), _flat(out, L), L), L) * upstream
        if z is not None:
            d_gate = out * scale_o * opening * (1 + gate * (1 - opening))
            tl.store(d_z + places, tl.sum(d_gate * scale_z, 1, keep_dims=True).to(dtype), inside)
            d_mimo_z += tl.sum(d_gate * raw_gate.to(tl.float32), 2, keep_dims=True)
            out *= gate * opening
        d_mimo_o += tl.sum(out, 2, keep_dims=True)

    d_weights += (part * 4 * L.H + head) * (L.R * L.P) + (r * L.P + column)
    exists = (r < L.R) & (column < L.P)
    tl.store(d_weights, d_mimo_v, exists)
    tl.store(d_weights + L.H * L.R * L.P, d_mimo_z, exists)
    tl.store(d_weights + 2 * L.H * L.R * L.P, d_mimo_o, exists)
    tl.store(d_weights + 3 * L.H * L.R * L.P, d_skip, exists)
