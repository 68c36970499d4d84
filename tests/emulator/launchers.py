"""Sending each language's launches to the emulator. Inside these contexts, CPU tensors pass for a Hopper GPU's."""

import contextlib
import functools
import struct
from types import SimpleNamespace
from unittest import mock

import torch
from hopper import compiling_for_hopper

from emulator import TensorMap, launch
from runner.kernels.common.layouts import tma_strides


@contextlib.contextmanager
def as_hopper(processors=4):
    """Few processors make a persistent kernel go round its loop."""
    properties = SimpleNamespace(multi_processor_count=processors, major=9, minor=0)
    with (
        mock.patch("torch.Tensor.is_cuda", property(lambda _: True)),
        mock.patch("torch.cuda.device", contextlib.nullcontext),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.cuda.get_device_properties", return_value=properties),
    ):
        yield


def emulated(context, function, **knobs):
    """`function`, with its launches emulated."""

    @functools.wraps(function)
    def call(*args, **keywords):
        with context():
            return function(*args, **keywords | knobs)

    return call


def _map(tensor, sizes, strides, box, swizzle):
    strides = [stride * tensor.itemsize for stride in strides]
    return TensorMap(tensor.data_ptr(), *(tuple(x)[::-1] for x in (sizes, strides, box)), swizzle)


@contextlib.contextmanager
def triton_launches():
    import triton
    from triton.tools.tensor_descriptor import TensorDescriptor

    def flatten(value, kind, layouts, tensors):
        if isinstance(kind, tuple):
            for member in zip(value, kind, strict=True):
                yield from flatten(*member, layouts, tensors)
        elif isinstance(value, TensorDescriptor):
            layout = next(layouts)
            tensors.append(value.base)
            yield _map(value.base, value.shape, value.strides, layout["block_size"], 16 << layout["swizzle"])
            yield from (*value.shape, *value.strides)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            yield value.data_ptr()
        elif kind != "constexpr":
            yield struct.pack("f", value) if isinstance(value, float) else int(value)

    with compiling_for_hopper() as compiled, as_hopper():
        compile_only = triton.JITFunction.run

        def run(self, *args, grid, **keywords):
            compile_only(self, *args, grid=grid, **keywords)
            kernel, tensors = compiled[-1], []
            given = {p.name: p.default for p in self.params} | dict(zip(self.arg_names, args, strict=False)) | keywords
            about, layouts = kernel.metadata, iter(kernel.metadata.tensordesc_meta or ())
            kinds = kernel.src.signature
            arguments = [*flatten([given[name] for name in kinds], tuple(kinds.values()), layouts, tensors), 0, 0]
            launch(kernel.asm["ptx"], about.name, grid, 32 * about.num_warps, about.shared, arguments, tensors)

        with mock.patch.object(triton.JITFunction, "run", run):
            yield


@functools.cache
def _nvrtc_ptx(source, macros):
    from runner.kernels.common import nvrtc

    product = nvrtc._product
    with mock.patch.object(nvrtc, "_product", lambda program, name: product(program, name.replace("CUBIN", "PTX"))):
        return nvrtc.compile_for_hopper(source, macros)[0].decode()


@contextlib.contextmanager
def nvrtc_launches(module):
    """For a module whose `plan` gives a function of every tensor that its kernel touches."""
    plan, tensors = module.plan, []

    def remembering(*planned_with):
        run = plan(*planned_with)

        def call(*args):
            tensors[:] = [x for x in args if x is not None]
            run(*args)

        return call

    def launcher(source, name, macros, tiles, *, blocks, threads, shared_bytes, device):
        def run(addresses, struct):
            assert list(addresses) == [x.data_ptr() for x, _ in tiles]
            maps = [_map(x, x.shape, [*tma_strides(x), 1], box, 128) for x, box in tiles]
            launch(_nvrtc_ptx(source, macros), name, [blocks], threads, shared_bytes, [*maps, bytes(struct)], tensors)

        return lambda *arguments: functools.partial(run, *arguments)

    with mock.patch.multiple(module, launcher=launcher, plan=remembering), as_hopper():
        yield
