"""The only serial work: the state before each chunk, and the gradient of the state after it."""

import triton
import triton.language as tl

from runner.kernels.mamba3_mimo import triton_tiles as tiles
from runner.kernels.mamba3_mimo.triton_schedule import locate


@triton.jit
def _turn(state: tl.tensor, total_angle: tl.tensor, n: tl.tensor, SIGN: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    pair = n // 2 + tl.arange(0, L.BLOCK_N // 2)[None, None, :]
    cos, sin = tiles.cos_sin(SIGN * tl.load(total_angle + pair, pair < L.A, 0.0))
    return tl.reshape(tiles.rotate(state[None, :, :], cos, sin), state.shape)


@triton.jit
def _walk(
    keys: tl.tensor,
    bias: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    z: tl.tensor,
    mimo_z: tl.tensor,
    theta: tl.tensor,
    factors: tl.tensor,
    total_angle: tl.tensor,
    cu_seqlens: tl.tensor,
    initial: tl.tensor,
    states: tl.tensor,
    final: tl.tensor,
    sequences: tl.tensor,
    S: tl.tensor,
    REVERSE: tl.constexpr,
    L: tl.constexpr,
) -> None:
    BLOCKS_N: tl.constexpr = (L.N + L.BLOCK_N - 1) // L.BLOCK_N
    sequence, head = (tl.program_id(0) // L.H).to(tl.int64), tl.program_id(0) % L.H
    n, p = tl.program_id(1) % BLOCKS_N * L.BLOCK_N, tl.program_id(1) // BLOCKS_N * L.BLOCK_P
    start, length, begin, stop = locate(cu_seqlens, sequence, sequences, S, L)
    ends, inside = tiles.state_places(sequence * L.H + head, p, n, L)
    total_angle += (sequence * L.H + head) * L.A

    state = tl.full((L.BLOCK_P, L.BLOCK_N), 0, tl.float32)
    if initial is not None:
        state = tl.load(initial + ends, inside, 0.0)
        if REVERSE:
            state = _turn(state, total_angle, n, 1, L)
    steps = (stop - begin).to(tl.int32)
    for step in tl.range(steps, num_stages=3):
        number = steps - 1 - step if REVERSE else step
        tile, first, count = (begin + number) * L.H + head, start + number * L.C, length - number * L.C
        tl.store(states + tiles.state_places(tile, p, n, L)[0], state.to(states.dtype.element_ty), inside)
        cos, sin = tiles.load_rotation(theta, tile, n, L)
        rotated = tiles.load_rotated(keys, bias, cos, sin, first, count, head, n, L)
        scaled = tiles.load_by_rank(values, weights, first, count, head, p, L)
        if z is not None:
            gate = tiles.load_by_rank(z, mimo_z, first, count, head, p, L)
            scaled *= gate * tiles.sigmoid(gate)
        t = tl.arange(0, L.C)[None, :, None]
        scaled *= tiles.load_factor(factors, tile, tiles.READ if REVERSE else tiles.WRITE, t, L)
        scaled = tl.reshape(scaled.to(rotated.dtype), (L.ROWS, L.BLOCK_P))
        state *= tiles.load_factor(factors, tile, tiles.READ, L.C - 1, L)
        state = tiles.product(tl.trans(scaled), rotated, state, L)
    if final is not None:
        if not REVERSE:
            state = _turn(state, total_angle, n, -1, L)
        tl.store(final + ends, state, inside)


@triton.jit(do_not_specialize=["sequences", "S"])
def walk(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    z: tl.tensor,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    mimo_v: tl.tensor,
    mimo_z: tl.tensor,
    mimo_o: tl.tensor,
    theta: tl.tensor,
    factors: tl.tensor,
    total_angle: tl.tensor,
    cu_seqlens: tl.tensor,
    initial: tl.tensor,
    states: tl.tensor,
    final: tl.tensor,
    d_y: tl.tensor,
    d_final: tl.tensor,
    d_states: tl.tensor,
    d_initial: tl.tensor,
    sequences: int,
    S: int,
    L: tl.constexpr,
) -> None:
    """A program keeps one block of one head's state. With `d_y`, a second layer of programs walks backwards."""
    if tl.program_id(2) == 0:
        _walk(
            k, k_bias, v, mimo_v, None, None, theta, factors, total_angle, cu_seqlens,
            initial, states, final, sequences, S, False, L,
        )  # fmt: skip
    elif d_y is not None:
        _walk(
            q, q_bias, d_y, mimo_o, z, mimo_z, theta, factors, total_angle, cu_seqlens,
            d_final, d_states, d_initial, sequences, S, True, L,
        )  # fmt: skip
