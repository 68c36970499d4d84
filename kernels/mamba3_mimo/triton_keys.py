"""Sums over the columns of v: the gradients of q, k, their biases and the angles."""

import triton
import triton.language as tl

from runner.kernels.mamba3_mimo import triton_tiles as tiles


@triton.jit
def _by_rank(x: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, (L.RANKS, L.C, L.BLOCK_N))


@triton.jit
def _flat(x: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, (L.ROWS, x.shape[2]))


@triton.jit(do_not_specialize=["S"])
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
    angles: tl.tensor,
    dt: tl.tensor,
    chunks: tl.tensor,
    theta: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    d_y: tl.tensor,
    d_total_angle: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_biases: tl.tensor,
    d_angles: tl.tensor,
    shares: tl.tensor,
    S: int,
    L: tl.constexpr,
) -> None:
    """A program has one block of channels of one chunk, and adds up the heads that share them.

    `d_biases` [chunks, 2, H, R, N] gets its shares of the biases' gradients.
    """
    BLOCKS: tl.constexpr = (L.N + L.BLOCK_N - 1) // L.BLOCK_N
    block, group = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS % L.G
    chunk, n = (tl.program_id(0) // (BLOCKS * L.G)).to(tl.int64), block * L.BLOCK_N
    first, count = tl.load(chunks + 4 * chunk), tl.load(chunks + 4 * chunk + 1).to(tl.int32)
    sequence, row = tl.load(chunks + 4 * chunk + 2), first // S * L.H * S + first % S
    r, t = tl.arange(0, L.RANKS)[:, None, None], tl.arange(0, L.C)[None, :, None]
    channel = n + tl.arange(0, L.BLOCK_N)[None, None, :]
    exists = (r < L.R) & (channel < L.N)
    dtype: tl.constexpr = v.dtype.element_ty
    sum_q, sum_k = tl.full((L.RANKS, L.C, L.BLOCK_N), 0, tl.float32), tl.full((L.RANKS, L.C, L.BLOCK_N), 0, tl.float32)

    for member in tl.range(L.H // L.G, disable_licm=True):
        head = group * (L.H // L.G) + member
        tile = chunk * L.H + head
        d_scores = tl.full((L.ROWS, L.ROWS), 0, tl.float32)
        d_queries, d_keys = tl.full((L.ROWS, L.BLOCK_N), 0, tl.float32), tl.full((L.ROWS, L.BLOCK_N), 0, tl.float32)
        kept, turned = tl.full((L.BLOCK_N // 2,), 0, tl.float32), tl.full((L.BLOCK_N // 2,), 0, tl.float32)
        for p in range(0, L.P, L.BLOCK_P):
            places, inside = tiles.state_places(tile, p, n, L)
            state, d_state = tl.load(states + places, inside, 0.0), tl.load(d_states + places, inside, 0.0)
            x = _flat(tiles.load_by_rank(v, mimo_v, first, count, head, p, L).to(dtype), L)
            d_out = tiles.load_by_rank(d_y, mimo_o, first, count, head, p, L)
            if z is not None:
                gate = tiles.load_by_rank(z, mimo_z, first, count, head, p, L)
                d_out *= gate * tiles.sigmoid(gate)
            d_out = _flat(d_out.to(dtype), L)
            even, odd = tiles.split_pairs(state[None, :, :])
            d_even, d_odd = tiles.split_pairs(d_state[None, :, :])
            kept += tl.sum(tl.sum(even * d_even + odd * d_odd, 0), 0)
            turned += tl.sum(tl.sum(even * d_odd - odd * d_even, 0), 0)
            d_scores = tiles.product(d_out, tl.trans(x), d_scores, L)
            d_queries = tiles.product(d_out, state, d_queries, L)
            d_keys = tiles.product(x, d_state, d_keys, L)
        d_scores = tiles.apply_mask(d_scores, factors, tile, L).to(dtype)
        fading = tiles.load_factor(factors, tile, tiles.READ, L.C - 1, L)
        cos, sin = tiles.load_rotation(theta, tile, n, L)
        queries = tiles.load_rotated(q, q_bias, cos, sin, first, count, head, n, L)
        keys = tiles.load_rotated(k, k_bias, cos, sin, first, count, head, n, L)
        bias_places = d_biases + (chunk * 2 * L.H + head) * (L.R * L.N) + (r * L.N + channel)

        # A token's angle turns it and all later ones. Turning those beyond the chunk is turning the state after the
        # chunk the other way, so the sum ends at the chunk's border.
        d_keys = _by_rank(d_keys, L) * tiles.load_factor(factors, tile, tiles.WRITE, t, L)
        turned = turned * fading + tl.sum(tl.sum(tiles.cross(_by_rank(keys, L), d_keys), 0), 0)
        d_keys = _by_rank(tiles.product(tl.trans(d_scores), queries, _flat(d_keys, L), L), L)
        d_theta = tiles.cross(_by_rank(keys, L), d_keys)
        d_keys = tiles.rotate(d_keys, cos, -sin)
        sum_k += d_keys
        tl.store(bias_places + L.H * L.R * L.N, tl.sum(d_keys, 1, keep_dims=True), exists)

        d_queries = _by_rank(d_queries, L) * tiles.load_factor(factors, tile, tiles.READ, t, L)
        d_queries = _by_rank(tiles.product(d_scores, keys, _flat(d_queries, L), L), L)
        d_theta += tiles.cross(_by_rank(queries, L), d_queries)
        d_queries = tiles.rotate(d_queries, cos, -sin)
        sum_q += d_queries
        tl.store(bias_places, tl.sum(d_queries, 1, keep_dims=True), exists)

        token, pair = tl.arange(0, L.C), n // 2 + tl.arange(0, L.BLOCK_N // 2)
        if d_total_angle is not None:
            turned -= tl.load(d_total_angle + (sequence * L.H + head) * L.A + pair, pair < L.A, 0.0)
        d_steps = (tl.cumsum(tl.sum(d_theta, 0), 0, reverse=True) - turned[None, :]) * tiles.PI
        angle_places = (first * L.H + head) * L.A + (token[:, None] * (L.H * L.A) + pair[None, :])
        rotates = (token[:, None] < count) & (pair[None, :] < L.A)
        rate = tiles.tanh(tl.load(angles + angle_places, rotates, 0.0))
        step = tl.load(dt + row + head.to(tl.int64) * S + token[:, None], token[:, None] < count, 0.0)
        tl.store(d_angles + angle_places, d_steps * step * (1 - rate * rate), rotates)
        own_shares = shares + (tile * BLOCKS + block) * (2 * L.C) + token
        tl.store(own_shares, tl.sum(kept, 0) * fading)
        tl.store(own_shares + L.C, tl.sum(d_steps * rate, 1))

    offsets = (first * (L.R * L.G) + group) * L.N + ((t * L.R + r) * (L.G * L.N) + channel)
    tl.store(d_q + offsets, sum_q.to(dtype), exists & (t < count))
    tl.store(d_k + offsets, sum_k.to(dtype), exists & (t < count))
