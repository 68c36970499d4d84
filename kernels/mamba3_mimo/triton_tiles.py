"""The tiles that our Triton kernels for Mamba-3 share.

A chunk is C tokens of one sequence, and a tile's row is r · C + token. Chunks are numbered across all sequences, and
`chunks` has four numbers for each: its first token, its number of tokens, its sequence, and its place in that.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from runner.kernels.common.triton_tools import INTERPRETED

PI = tl.constexpr(3.141592653589793)


@dataclass(frozen=True)
class Sizes:
    """What a kernel is compiled for. Batch size and length are not part of it."""

    H: int
    G: int
    N: int
    P: int
    R: int
    A: int
    C: int
    RANKS: int  # R, rounded up to a power of two
    ROWS: int  # RANKS · C
    BLOCK_N: int
    BLOCK_P: int
    PRECISION: str  # of a product of fp32 tiles


@triton.jit
def product(a: tl.tensor, b: tl.tensor, acc: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """acc + a·b. `acc` may be None."""
    if INTERPRETED:  # the interpreter multiplies bf16 bit patterns as integers
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc)
    else:
        return tl.dot(a, b, acc, input_precision=L.PRECISION)


@triton.jit
def cos_sin(theta: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Within ±π, the hardware's approximations are good to 2^-21."""
    if INTERPRETED:
        return tl.cos(theta), tl.sin(theta)
    else:
        cos = tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=f,f", [theta], tl.float32, True, 1)
        sin = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [theta], tl.float32, True, 1)
        return cos, sin


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.sigmoid(x)
    else:  # Triton's own spends more instructions on denormal numbers than on the function
        code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 0f3F800000; rcp.approx.ftz.f32 $0, $0;"
        return tl.inline_asm_elementwise(code, "=f,f", [x * -1.4426950408889634], tl.float32, True, 1)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the difference would cancel, and the series takes over."""
    return tl.where(tl.abs(x) < 0.125, x + x * (x * x) * (x * x * (2 / 15) - 1 / 3), 2 * sigmoid(2 * x) - 1)


@triton.jit
def split_pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd channels of a tile with three axes, in fp32."""
    return tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    even, odd = split_pairs(x)
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), x.shape)


@triton.jit
def cross(x: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    """For each pair of x, the gradient of an angle that would turn it."""
    even, odd = split_pairs(x)
    d_even, d_odd = split_pairs(gradient)
    return even * d_odd - odd * d_even


@triton.jit
def load_rotation(theta: tl.tensor, tile: tl.tensor, n: tl.tensor, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The cosines and sines [1, C, BLOCK_N / 2] from channel n on. `tile` is chunk · H + head."""
    t, pair = tl.arange(0, L.C)[None, :, None], n // 2 + tl.arange(0, L.BLOCK_N // 2)[None, None, :]
    return cos_sin(tl.load(theta + tile * (L.C * L.A) + (t * L.A + pair), pair < L.A, 0.0))


@triton.jit
def load_rotated(
    x: tl.tensor,
    bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    n: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    """Q or K [ROWS, BLOCK_N], in x's dtype."""
    r, t = tl.arange(0, L.RANKS)[:, None, None], tl.arange(0, L.C)[None, :, None]
    channel = n + tl.arange(0, L.BLOCK_N)[None, None, :]
    inside = (r < L.R) & (channel < L.N)
    x += (first * (L.R * L.G) + head // (L.H // L.G)) * L.N
    raw = tl.load(x + ((t * L.R + r) * (L.G * L.N) + channel), inside & (t < count), 0.0)
    offset = tl.load(bias + head * (L.R * L.N) + (r * L.N + channel), inside, 0.0)
    rotated = rotate(raw.to(tl.float32) + offset.to(tl.float32), cos, sin)
    return tl.reshape(rotated.to(raw.dtype), (L.ROWS, L.BLOCK_N))


@triton.jit
def value_places(
    first: tl.tensor, count: tl.tensor, head: tl.tensor, t: tl.tensor, column: tl.tensor, L: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets into [B,S,H,P] and their mask. The caller lays `t` and `column` along the axes that it wants."""
    return (first * L.H + head) * L.P + (t * (L.H * L.P) + column), (t < count) & (column < L.P)


@triton.jit
def load_weights(x: tl.tensor, head: tl.tensor, r: tl.tensor, column: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Of [H,R,P], in fp32."""
    return tl.load(x + head * (L.R * L.P) + (r * L.P + column), (r < L.R) & (column < L.P), 0.0).to(tl.float32)


@triton.jit
def load_by_rank(
    x: tl.tensor, weights: tl.tensor, first: tl.tensor, count: tl.tensor, head: tl.tensor, p: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """x · weights [RANKS, C, BLOCK_P], in fp32."""
    column = p + tl.arange(0, L.BLOCK_P)[None, None, :]
    places, inside = value_places(first, count, head, tl.arange(0, L.C)[None, :, None], column, L)
    by_rank = load_weights(weights, head, tl.arange(0, L.RANKS)[:, None, None], column, L)
    return tl.load(x + places, inside, 0.0).to(tl.float32) * by_rank


@triton.jit
def state_places(tile: tl.tensor, p: tl.tensor, n: tl.tensor, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Offsets of [BLOCK_P, BLOCK_N] in a stack of states [P, N], and their mask."""
    column, channel = p + tl.arange(0, L.BLOCK_P)[:, None], n + tl.arange(0, L.BLOCK_N)[None, :]
    return tile * (L.P * L.N) + (column * L.N + channel), (column < L.P) & (channel < L.N)


# `factors` holds five rows of C numbers for each chunk and head.
DECAY = tl.constexpr(0)  # log2 of the decay since the chunk began
OWN = tl.constexpr(1)  # a token's weight in its own output
LATER = tl.constexpr(2)  # and in later ones, before decay
READ = tl.constexpr(3)  # how much a token sees of the state before the chunk
WRITE = tl.constexpr(4)  # its weight in the state after the chunk
FACTORS = tl.constexpr(5)


@triton.jit
def load_factor(factors: tl.tensor, tile: tl.tensor, row: tl.constexpr, t: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return tl.load(factors + tile * (FACTORS * L.C) + (row * L.C + t))


@triton.jit
def load_fading(factors: tl.tensor, tile: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """[C, C]: the decay from token j to a later token i, and zero elsewhere."""
    i, j = tl.arange(0, L.C)[:, None], tl.arange(0, L.C)[None, :]
    gaps = load_factor(factors, tile, DECAY, i, L) - load_factor(factors, tile, DECAY, j, L)
    return tl.exp2(tl.where(j < i, gaps, -float("inf")))


@triton.jit
def apply_mask(scores: tl.tensor, factors: tl.tensor, tile: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """[ROWS, ROWS], times the weight of the column's token in the output of the row's."""
    i, j = tl.arange(0, L.C)[:, None], tl.arange(0, L.C)[None, :]
    later = load_fading(factors, tile, L) * load_factor(factors, tile, LATER, j, L)
    mask = tl.where(i == j, load_factor(factors, tile, OWN, j, L), later)
    return tl.reshape(tl.reshape(scores, (L.RANKS, L.C, L.RANKS, L.C)) * mask[None, :, None, :], (L.ROWS, L.ROWS))
