"""CPU tensors that tell a compiled host stub that they are on a GPU."""

import ctypes

import torch

CUDA = 2


def on_gpu(tensor):
    import tvm_ffi

    capsule = torch.utils.dlpack.to_dlpack(tensor)
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    header = address_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(header + 8).value = CUDA
    return tvm_ffi.from_dlpack(capsule)
