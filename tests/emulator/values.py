"""Operands. A register holds an array of unsigned bits, one for each lane, and is never changed in place."""

import re
import struct

import numpy as np
import torch

from emulator.ptx import split

LANES = np.arange(32)
BITS = {0: np.bool_, 1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
TYPES = {f"{letter}{8 * size}": BITS[size] for letter in "bu" for size in (1, 2, 4, 8)} | {
    "s8": np.int8,
    "s16": np.int16,
    "s32": np.int32,
    "s64": np.int64,
    "pred": np.bool_,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "bf16": np.uint16,
    "bf16x2": np.uint32,
    "f16x2": np.uint32,
    "tf32": np.uint32,
    "e4m3x2": np.uint16,
}
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def types(instruction):
    return [word for word in instruction.words[1:] if word in TYPES]


def elements(operand):
    return split(operand[1:-1]) if operand.startswith("{") else [operand]


def widen(bits, kind):
    """A narrow float's bits as fp32."""
    if kind == "e4m3":
        return E4M3[bits]
    if kind == "tf32":
        return (bits & np.uint32(0xFFFFE000)).view(np.float32)
    return (bits.astype(np.uint32) << 16).view(np.float32) if kind == "bf16" else bits.view(np.float16).astype("f")


def narrow(x, kind):
    """To the nearest narrow float's bits."""
    if kind == "f16":
        return x.astype(np.float16).view(np.uint16)
    if kind == "e4m3":
        return torch.from_numpy(x.clip(-448, 448)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    bits = x.astype(np.float32).view(np.uint32)
    return np.where(x != x, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _constant(text, dtype):
    if text[:2] in ("0f", "0F", "0d", "0D"):
        bits = np.full(32, int(text[2:], 16), BITS[len(text) // 2 - 1])
        return bits.view(dtype) if bits.itemsize == np.dtype(dtype).itemsize else bits.view("d").astype(dtype)
    if "." in text:
        return np.full(32, float(text), dtype)
    (value,) = struct.unpack("q", struct.pack("Q", int(text.rstrip("U"), 0) % 2**64))
    return np.full(32, value).astype(dtype)


def reader(instruction, operand, kind):
    """A function from a warp to the operand's values, as that type."""
    dtype, kernel = TYPES[kind], instruction.kernel
    size = np.dtype(dtype).itemsize
    if operand.startswith("!"):
        return lambda warp: ~warp.registers[operand[1:]]
    if re.match(r"-?\d", operand):
        constant = _constant(operand, dtype)
        return lambda warp: constant
    name, _, offset = operand.partition("+")
    if name in kernel.variables:
        return lambda warp: np.full(32, warp.block.addresses[name] + int(offset or 0), dtype)
    if kernel.widths.get(operand) in (0, size):
        return lambda warp: warp.registers[operand].view(dtype)
    return lambda warp: warp.registers[operand].astype(BITS[size]).view(dtype)


def writer(instruction, operand):
    """A function that gives the warp's active lanes these values."""
    if operand == "_":
        return lambda warp, value: None
    width = instruction.kernel.widths[operand]
    bits = BITS[width]

    def write(warp, value):
        value = value.view(bits) if value.itemsize == width else value.astype(bits)
        warp.registers[operand] = value if warp.full else np.where(warp.mask, value, warp.registers[operand].view(bits))

    return write


def address(instruction, operand):
    """A function from a warp to the addresses that [base+offset] names."""
    base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
    wide = instruction.kernel.widths.get(base, 8) == 8
    read, shift = reader(instruction, base, "s64" if wide else "s32"), int(offset or "0", 0)
    return lambda warp: read(warp).astype(np.int64) + shift
