"""Sending the launches of Mamba-3's CUDA kernels, and of the Triton kernels around them, to the emulator."""

import contextlib
import ctypes
import functools
import importlib
from unittest import mock

import torch
from emulator import TensorMap, launch
from emulator.launchers import _nvrtc_ptx, triton_launches

from runner.kernels.common.layouts import tma_strides

MODULES = ("mamba3_mimo.cuda_forward", "mamba3_mimo.cuda_backward", "mamba3_step.cuda_step")


@contextlib.contextmanager
def emulated_launches():
    """A kernel may touch the tensors whose addresses were taken for it."""
    known, data_ptr = {}, torch.Tensor.data_ptr

    def remembered(x):
        known[data_ptr(x)] = x
        return data_ptr(x)

    def launcher(source, name, macros, tiles, *, blocks, threads, shared_bytes, device):
        def run(addresses, struct):
            maps = [
                TensorMap(start, tuple(x.shape)[::-1], tuple(2 * n for n in (1, *tma_strides(x)[::-1])), box[::-1], 128)
                for start, (x, box) in zip(addresses, tiles, strict=True)
            ]
            words = (ctypes.c_uint64 * (ctypes.sizeof(struct) // 8)).from_buffer(struct)
            tensors = [known[word] for word in (*addresses, *words) if word in known]
            launch(_nvrtc_ptx(source, macros), name, [blocks], threads, shared_bytes, [*maps, bytes(struct)], tensors)

        return lambda *arguments: functools.partial(run, *arguments)

    with contextlib.ExitStack() as stack:
        stack.enter_context(triton_launches())
        stack.enter_context(mock.patch.object(torch.Tensor, "data_ptr", remembered))
        for name in MODULES:
            stack.enter_context(
                mock.patch.object(importlib.import_module(f"runner.kernels.{name}"), "launcher", launcher)
            )
        yield
