"""Instructions that compute a lane's result from that lane's registers."""

import operator

import numpy as np

from emulator.machine import decodes
from emulator.values import TYPES, narrow, reader, types, widen, writer

HALVES = ("f16", "bf16", "f16x2", "bf16x2")


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fma(a, b, c):
    return (a.astype(np.float64) * b + c).astype(a.dtype)


PLAIN = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": np.fmod,
    "fma": _fma,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda a, b: np.copysign(b, a),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}
ORDERS = {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge"}
ORDERS |= {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def compute(instruction, function, *kinds):
    """The first operand is `function` of the rest, read as `kinds`; the last kind repeats."""
    target, *sources = instruction.operands
    write = writer(instruction, target)
    reads = [reader(instruction, x, kinds[min(i, len(kinds) - 1)]) for i, x in enumerate(sources)]
    return lambda warp: write(warp, function(*[read(warp) for read in reads]))


def _on_halves(function, kind):
    def wrapped(*operands):
        wide = (widen(x.view(np.uint16), kind.removesuffix("x2")) for x in operands)
        return narrow(function(*wide), kind.removesuffix("x2")).view(operands[0].dtype)

    return wrapped


@decodes(*PLAIN)
def plain(instruction):
    words, kind = instruction.words, types(instruction)[-1]
    exact = PLAIN[words[0]]
    if "NaN" in words:
        exact = {"min": np.minimum, "max": np.maximum}[words[0]]
    if words[0] == "fma" and "rm" in words:  # expf rounds down, to split off a whole power of two

        def exact(a, b, c):
            near = (wide := a.astype(np.float64) * b + c).astype(a.dtype)
            return np.where(near > wide, np.nextafter(near, -np.inf), near)

    function = (lambda *x: np.nan_to_num(exact(*x)).clip(0, 1)) if "sat" in words else exact
    return compute(instruction, _on_halves(function, kind) if kind in HALVES else function, kind)


@decodes("mul.lo", "mul.hi", "mul.wide", "mad")
def multiply(instruction):
    part, kind = instruction.words[1], types(instruction)[-1]
    bits = int(kind[1:])
    double = f"{kind[0]}{2 * bits}"

    def function(a, b, c=0):
        if part == "lo":
            return a * b + c
        if bits == 64:
            return (a.astype(object) * b.astype(object) >> 64).astype(a.dtype) + c
        product = a.astype(TYPES[double]) * b
        return (product if part == "wide" else (product >> bits).astype(a.dtype)) + c

    return compute(instruction, function, kind, kind, double if part == "wide" else kind)


@decodes("dp2a.lo.u32.u32")
def two_way_product(instruction):
    return compute(instruction, lambda a, b, c: (a & 0xFFFF) * (b & 255) + (a >> 16) * (b >> 8 & 255) + c, "u32")


@decodes("shl", "shr")
def shift(instruction):
    move = np.left_shift if instruction.words[0] == "shl" else np.right_shift
    return compute(instruction, lambda a, b: move(a, np.minimum(b, 64).astype(a.dtype)), types(instruction)[0], "u32")


@decodes("shf")
def funnel(instruction):
    def function(low, high, count):
        both = high.astype(np.uint64) << 32 | low
        count = np.minimum(count, 32) if "clamp" in instruction.words else count & 31
        return (both << count >> 32 if "l" in instruction.words else both >> count).astype(np.uint32)

    return compute(instruction, function, "u32")


@decodes("bfe")
def extract(instruction):
    def function(a, first, count):
        spare = 8 * a.itemsize - np.minimum(count, 8 * a.itemsize - first).astype(a.dtype)
        return a << (spare - first.astype(a.dtype)) >> spare

    return compute(instruction, function, types(instruction)[0], "u32")


@decodes("bfi")
def insert(instruction):
    def function(a, b, first, count):
        field = ((1 << count.astype(np.uint64)) - 1 << first).astype(a.dtype)
        return a << first & field | b & ~field

    kind = types(instruction)[0]
    return compute(instruction, function, kind, kind, "u32")


@decodes("prmt.b32")
def permute(instruction):
    def function(a, b, selector):
        both, result = b.astype(np.uint64) << 32 | a, np.zeros(32, np.uint64)
        for place in range(4):
            pick = selector >> 4 * place & 15
            byte = both >> 8 * (pick & 7) & 255
            result |= np.where(pick & 8, (byte >> 7) * 255, byte) << 8 * place
        return result.astype(np.uint32)

    return compute(instruction, function, "u32")


@decodes("lop3")
def table(instruction):
    def function(a, b, c, truth):
        rows = (row for row in range(8) if truth[0] >> row & 1)
        terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows]
        return np.bitwise_or.reduce([a & 0, *terms])

    return compute(instruction, function, "u32")


@decodes("popc", "clz")
def count_bits(instruction):
    kind = types(instruction)[0]
    count = int.bit_count if instruction.words[0] == "popc" else lambda x: int(kind[1:]) - x.bit_length()
    return compute(instruction, lambda a: np.array([count(x) for x in a.tolist()], np.uint32), kind)


@decodes("selp")
def select(instruction):
    kind = types(instruction)[0]
    return compute(instruction, lambda a, b, which: np.where(which, a, b), kind, kind, "pred")


@decodes("setp")
def compare(instruction):
    order, kind = instruction.words[1], types(instruction)[0]
    assert len(instruction.operands) == 3, instruction.text

    def function(a, b):
        unordered = (a != a) | (b != b)
        if order in ("nan", "num"):
            return unordered == (order == "nan")
        holds = getattr(operator, ORDERS[order[:2]])(a, b)
        return holds | unordered if order.endswith("u") else holds & ~unordered

    if kind not in HALVES:
        return compute(instruction, function, kind)
    writes = [writer(instruction, x.strip()) for x in instruction.operands[0].split("|")]
    reads = [reader(instruction, x, kind) for x in instruction.operands[1:]]

    def on_halves(warp):
        holds = function(*(widen(read(warp).view(np.uint16), kind.removesuffix("x2")) for read in reads))
        for write, half in zip(writes, holds.reshape(32, -1).T, strict=True):
            write(warp, half)

    return on_halves


@decodes("cvt")
def convert(instruction):
    words, (to, source) = instruction.words, types(instruction)
    rounders = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
    rounder = next((rounders[word] for word in words if word in rounders), None)

    def one(x):
        if source == "e4m3x2":
            return narrow(widen(x.view(np.uint8), "e4m3"), "f16").view(np.uint32)
        x = widen(x, source) if source == "bf16" else x
        x = rounder(x) if rounder else x
        x = np.nan_to_num(x).clip(0, 1) if "sat" in words and to[0] == "f" else x
        if to == "tf32":
            return (x.view(np.uint32) + 0x1000) & np.uint32(0xFFFFE000)
        if to == "f16x2" and "rz" in words:
            return narrow(x, "f16") - (np.abs(x.astype(np.float16)) > np.abs(x))
        if to in (*HALVES, "e4m3x2"):
            return narrow(x, to.removesuffix("x2"))
        if x.dtype.kind == "f" and to[0] in "su":
            x = np.nan_to_num(x.astype(np.float64)).clip(np.iinfo(TYPES[to]).min, np.iinfo(TYPES[to]).max)
        return x.astype(TYPES[to])

    def two(high, low):
        return np.stack([one(low), one(high)], 1).view(TYPES[to])[:, 0]

    return compute(instruction, one if len(instruction.operands) == 2 else two, source)
