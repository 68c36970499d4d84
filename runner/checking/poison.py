"""Filling unused memory with NaN, so that a missed write cannot hide behind an earlier, right result."""

import contextlib
import ctypes
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

POISON = 0xFF  # every byte: NaN in each float format, -1 in integers
OTHER_POISON = 0x7B  # for telling a missed write from a computed NaN or -1 with the same bits
M_PERTURB = -6  # glibc's malloc then fills new blocks with the complement of the value's low byte
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x: Tensor) -> Tensor:
    x = x.detach().resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.view(INTEGERS[x.itemsize])


def same_bits(a: Tensor, b: Tensor) -> bool:
    return a.itemsize == b.itemsize and torch.equal(bits(a), bits(b))


def pattern(byte: int, itemsize: int) -> int:
    """The integer of that size whose every byte is `byte`."""
    return int.from_bytes(bytes([byte]) * itemsize, signed=True)


def spoil(tensors: Iterable[Tensor], byte: int = POISON) -> None:
    """Overwrite results that have been checked. Whoever gets this memory next must write it again."""
    for tensor in tensors:
        if tensor.dtype != torch.bool:
            words = bits(tensor.data)
            words.fill_(pattern(byte, words.itemsize))


@contextlib.contextmanager
def poisoned_allocations(device: torch.device, byte: int = POISON) -> Iterator[None]:
    """Inside, memory that an allocator hands out holds poison, for scratch space as for outputs."""
    if device.type == "cuda":
        _poison_free_blocks(device, byte)
        yield
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    mallopt(M_PERTURB, 0x100 | (byte ^ 0xFF))
    try:
        yield
    finally:
        mallopt(M_PERTURB, 0)


class _PoisonedEmpties(TorchFunctionMode):
    FACTORIES = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)

    def __init__(self, byte: int) -> None:
        self.byte = byte

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self.FACTORIES and type(result) is Tensor and not result.is_meta and not result.is_quantized:
            spoil([result], self.byte)
        return result


def poisoned_empties(byte: int = POISON) -> contextlib.AbstractContextManager[Any]:
    """Inside, torch.empty gives poison even where the call itself has just freed that memory."""
    dynamo = sys.modules.get("torch._dynamo")
    would_recompile = dynamo and dynamo.utils.counters["stats"]["unique_graphs"]
    return contextlib.nullcontext() if would_recompile else _PoisonedEmpties(byte)


class _Block:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _poison_free_blocks(device: torch.device, byte: int) -> None:
    torch.cuda.synchronize(device)
    for segment in torch.cuda.memory_snapshot():
        # A private pool's free blocks belong to a captured graph.
        if segment["device"] == device.index and tuple(segment["segment_pool_id"]) == (0, 0):
            for block in segment["blocks"]:
                if block["state"] == "inactive":
                    torch.as_tensor(_Block(block["address"], block["size"]), device=device).fill_(byte)
    torch.cuda.synchronize(device)
