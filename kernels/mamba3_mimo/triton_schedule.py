"""From angles, adt, dt and trap to what each chunk needs of them, and their gradients back."""

import triton
import triton.language as tl

from runner.kernels.mamba3_mimo.triton_tiles import DECAY, FACTORS, LATER, OWN, PI, READ, WRITE, sigmoid, tanh

TOKENS, ANGLES = tl.constexpr(128), tl.constexpr(16)  # a step of `prepare`
HEADS = tl.constexpr(8)  # a program of `finish`


@triton.jit
def locate(
    cu_seqlens: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, S: tl.tensor, L: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A sequence's first token and length, and its range of chunks, which may end in empty ones."""
    if cu_seqlens is None:
        return sequence * S, S, sequence * tl.cdiv(S, L.C), (sequence + 1) * tl.cdiv(S, L.C)
    else:
        start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
        begin = tl.where(sequence == 0, 0, start // L.C) + sequence
        stop = tl.where(sequence == sequences - 1, S, end) // L.C + sequence + 1
        return start.to(tl.int64), end - start, begin, stop


@triton.jit
def _wrap(turns: tl.tensor) -> tl.tensor:
    return turns - tl.floor(turns + 0.5)


@triton.jit(do_not_specialize=["sequences", "S"])
def prepare(
    angles: tl.tensor,
    adt: tl.tensor,
    dt: tl.tensor,
    trap: tl.tensor,
    cu_seqlens: tl.tensor,
    chunks: tl.tensor,
    theta: tl.tensor,
    factors: tl.tensor,
    total_angle: tl.tensor,
    sequences: int,
    S: int,
    L: tl.constexpr,
) -> None:
    """A program sums some angles of one head along one sequence. The last of a head's programs finds its factors."""
    sequence, head = (tl.program_id(0) // L.H).to(tl.int64), tl.program_id(0) % L.H
    start, length, begin, stop = locate(cu_seqlens, sequence, sequences, S, L)
    row = (start // S * L.H + head) * S + start % S
    if tl.program_id(1) < tl.num_programs(1) - 1:
        pair = tl.program_id(1) * ANGLES + tl.arange(0, ANGLES)[None, :]
        total = tl.full((1, ANGLES), 0, tl.float32)
        for done in tl.range(0, (stop - begin).to(tl.int32) * L.C, TOKENS, num_stages=3):
            t = done + tl.arange(0, TOKENS)[:, None]
            raw = tl.load(angles + ((start + t) * L.H + head) * L.A + pair, (t < length) & (pair < L.A), 0.0)
            turns = tanh(raw) * (tl.load(dt + row + t, t < length, 0.0) / 2)
            chunk = begin + t // L.C
            places = ((chunk * L.H + head) * L.C + t % L.C) * L.A + pair
            tl.store(theta + places, _wrap(total + tl.cumsum(turns, 0)) * (2 * PI), (chunk < stop) & (pair < L.A))
            total = _wrap(total + tl.sum(turns, 0, keep_dims=True))
        tl.store(total_angle + (sequence * L.H + head) * L.A + pair, total * (2 * PI), pair < L.A)
    else:
        for done in range(0, (stop - begin).to(tl.int32), 4 * TOKENS // L.C):
            number, token = done + tl.arange(0, 4 * TOKENS // L.C)[:, None], tl.arange(0, L.C)[None, :]
            here, exists = number * L.C + token, begin + number < stop
            inside, followed = here < length, here + 1 < length
            own = sigmoid(tl.load(trap + row + here, inside, 0.0)) * tl.load(dt + row + here, inside, 0.0)
            share = sigmoid(-tl.load(trap + row + here + 1, followed, 0.0))
            later = own + share * tl.load(dt + row + here + 1, followed, 0.0)
            decay = tl.cumsum(tl.load(adt + row + here, inside, 0.0), 1) * 1.4426950408889634
            whole = tl.sum(tl.where(token == L.C - 1, decay, 0.0), 1, keep_dims=True)
            out = factors + ((begin + number) * L.H + head) * (FACTORS * L.C) + token
            tl.store(out + DECAY * L.C, decay, exists)
            tl.store(out + OWN * L.C, own, exists)
            tl.store(out + LATER * L.C, later, exists)
            tl.store(out + READ * L.C, tl.exp2(decay), exists)
            tl.store(out + WRITE * L.C, later * tl.exp2(whole - decay), exists)
            if head == 0:
                entry = chunks + (begin + number) * 4
                tl.store(entry, start + number * L.C, exists)
                tl.store(entry + 1, tl.minimum(tl.maximum(length - number * L.C, 0), L.C), exists)
                tl.store(entry + 2, sequence, exists)
                tl.store(entry + 3, number, exists)


@triton.jit(do_not_specialize=["S"])
def finish(
    dt: tl.tensor,
    trap: tl.tensor,
    chunks: tl.tensor,
    from_values: tl.tensor,
    from_keys: tl.tensor,
    d_adt: tl.tensor,
    d_dt: tl.tensor,
    d_trap: tl.tensor,
    S: int,
    VALUE_BLOCKS: tl.constexpr,
    KEY_BLOCKS: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """Adds up the blocks' shares of the three gradients.

    `from_values` [chunks, H, blocks, 3, C] has those of adt and of the weights OWN and LATER. `from_keys`
    [chunks, H, blocks, 2, C] has those of adt, and of dt as a factor of the angles.
    """
    chunk = tl.program_id(0).to(tl.int64)
    first, count, number = tl.load(chunks + 4 * chunk), tl.load(chunks + 4 * chunk + 1), tl.load(chunks + 4 * chunk + 3)
    head, t = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, L.C)[None, :]
    inside, tile = (head < L.H) & (t < count), chunk * L.H + head
    decay = tl.full((HEADS, L.C), 0, tl.float32)
    own, previous, step = decay, decay, decay
    for block in range(VALUE_BLOCKS):
        shares = from_values + (tile * VALUE_BLOCKS + block) * (3 * L.C) + t
        decay += tl.load(shares, inside, 0.0)
        own += tl.load(shares + L.C, inside, 0.0) + tl.load(shares + 2 * L.C, inside, 0.0)
        before = tl.where(t > 0, -1, L.C - 1 - L.H * VALUE_BLOCKS * 3 * L.C)
        previous += tl.load(shares + 2 * L.C + before, inside & (number + t > 0), 0.0)
    for block in range(KEY_BLOCKS):
        decay += tl.load(from_keys + (tile * KEY_BLOCKS + block) * (2 * L.C) + t, inside, 0.0)
        step += tl.load(from_keys + (tile * KEY_BLOCKS + block) * (2 * L.C) + L.C + t, inside, 0.0)
    places = (first // S * L.H + head) * S + first % S + t
    raw = tl.load(trap + places, inside, 0.0)
    share, rest = sigmoid(raw), sigmoid(-raw)
    tl.store(d_adt + places, decay, inside)
    tl.store(d_dt + places, step + share * own + rest * previous, inside)
    tl.store(d_trap + places, (own - previous) * tl.load(dt + places, inside, 0.0) * share * rest, inside)
