"""Each of our kernels on ragged, unpadded inputs. Run it under compute-sanitizer:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no --target-processes application-only \\
    --kernel-name-exclude kns=2at6native python benchmarks/sanitize.py [PART ...]

With no part named, all run. Without torch's cache every tensor is an allocation of its own, so an access just past one
is seen. The API errors that are left out come from cuda-bindings asking the driver which functions it has. The
other two options leave compilers and PyTorch's own kernels unwatched.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import torch

from runner import ops
from runner.kernels.mamba3_mimo.checks import SCHEDULE
from runner.references import (
    dsa_index,
    dsa_topk,
    fmha,
    h3_layer,
    mamba3_mimo,
    modulate,
    qknorm_rope,
    sparse_attention,
    vsa,
)
from runner.references.mamba3_step import token_of

BF16, GPU = torch.bfloat16, torch.device("cuda")
VIDEOS = [(2, [70, 9], 5, 6, 7, tile, 2, 48, BF16, GPU) for tile in (64, 256)]


def attend(function: Callable[..., Any], values: dict[str, Any], **keywords: Any) -> None:
    """With usual scores, and then with huge ones, which take other paths."""
    function(**values, **keywords)
    function(**values | {name: 3000 * values[name] for name in "qk"}, **keywords)


def dense_triton() -> None:
    for head_dim, causal in ((128, True), (512, False), (67, True)):
        attend(ops.attention, fmha.inputs(2, 4, 2, 77, 203, head_dim, BF16, GPU), causal=causal, language="triton")
    attend(ops.attention, fmha.inputs(2, 16, 2, 4099, 4103, 128, BF16, GPU), language="triton")  # the long rows' tile


def dense_cute() -> None:
    from runner.kernels.fmha.cute.forward import attention

    for head_dim, q_len, p_path in ((64, 77, "shared"), (128, 1, None), (200, 77, None), (512, 77, None)):
        for splits in (1, 3):
            values = fmha.inputs(2, 6, 2, q_len, 403, head_dim, BF16, GPU)
            attend(attention, values, causal=True, splits=splits, p_path=p_path)
    attend(attention, fmha.inputs(2, 6, 2, 77, 403, 128, BF16, GPU), normalize=False, splits=1)


def dense_options() -> None:
    """The second call of each has offsets, lengths and page numbers that are nonsense."""
    for sizes, drawing, options in (
        ((5, 8, 2, 90, 130, 128), {"lengths": "packed"}, {}),
        ((3, 8, 2, 2, 403, 128), {"lengths": "mixed", "page_size": 16}, {}),
        ((3, 4, 2, 77, 403, 64), {"lengths": "padded"}, {"window": 200, "softcap": 30.0}),
    ):
        values = fmha.inputs(*sizes, BF16, GPU, **drawing)
        nonsense = {name: torch.randint_like(x, -500, 2000) for name, x in values.items() if not x.is_floating_point()}
        for language in ("cute", "triton"):
            for given in (values, values | nonsense):
                ops.attention(**given, causal=True, **options, language=language)


def dense_backward() -> None:
    """As above, and in both of its modes."""
    from runner.kernels.fmha.cute.forward import attention

    for sizes, drawing, options in (
        ((2, 6, 2, 77, 203, 128), {}, {"head_splits": 1}),
        ((5, 8, 2, 90, 130, 40), {"lengths": "packed"}, {"window": 50, "softcap": 30.0}),
        ((3, 2, 2, 300, 300, 64), {"lengths": "packed"}, {}),
        ((3, 4, 2, 77, 203, 200), {"lengths": "padded"}, {}),
    ):
        values = fmha.inputs(*sizes, BF16, GPU, **drawing)
        nonsense = {name: torch.randint_like(x, -500, 2000) for name, x in values.items() if not x.is_floating_point()}
        values["q"].requires_grad_()
        for given, deterministic in itertools.product((values, values | nonsense), (False, True)):
            sum(x.sum() for x in attention(**given, causal=True, **options, deterministic=deterministic)).backward()


def sparse() -> None:
    for sizes in VIDEOS:
        for language in ("triton", "cute"):
            attend(ops.sparse_attention, sparse_attention.inputs(*sizes), language=language)
            attend(ops.vsa, vsa.inputs(*sizes), language=language)


def fp4() -> None:
    for sizes in VIDEOS:
        attend(ops.fp4_attention, sparse_attention.inputs(*sizes), smooth_q="block")
    attend(ops.fp4_attention, fmha.inputs(2, 2, 2, 203, 203, 128, BF16, GPU))


def mamba() -> None:
    layer = mamba3_mimo.inputs(2, 141, 4, 2, 64, 36, 3, 4, GPU)
    ops.mamba3_mimo(**{name: x if name in SCHEDULE else x.to(BF16) for name, x in layer.items()})
    drawn = mamba3_mimo.inputs(2, 41, 6, 2, 48, 72, 2, 4, GPU, packed=True)
    borders = drawn.pop("cu_seqlens")
    row: dict[str, Any] = {name: (x if name in SCHEDULE else x.to(BF16)).requires_grad_() for name, x in drawn.items()}
    for language in ("cuda", "triton"):
        y, state = ops.mamba3_mimo(**row, cu_seqlens=borders, return_state=True, language=language)
        (y.sum() + state.h.sum()).backward()
    with torch.no_grad():
        token: dict[str, Any] = token_of(row, 0)
        ops.mamba3_step(**token, state=[part[:1] for part in state])


def dsa() -> None:
    for heads, dtype, ranges in ((3, BF16, "none"), (8, BF16, "packed"), (64, dsa_index.FP8, "causal")):
        ops.index_scores(**dsa_index.inputs(2, 267, 333, heads, 48, dtype, GPU, ranges), language="cuda")
    values = dsa_index.inputs(2, 67, 141, 3, 48, BF16, GPU, "packed")
    values["q"].requires_grad_()
    for language in ("cuda", "triton"):
        ops.index_scores(**values, language=language).backward(torch.randn(2, 67, 141, device=GPU))
        for keys in ("distinct", "equal"):
            ops.index_topk(**dsa_topk.inputs(5, 1, 5003, 64, 48, 300, BF16, GPU, keys=keys), language=language)
    ops.index_topk(**dsa_topk.inputs(1, 1101, 32771, 64, 128, 2048, BF16, GPU, "packed"))  # in chunks that overlap


def block() -> None:
    values = list(h3_layer.inputs(2, [70, 9], 5, 6, 7, 64, 208, 176, 4, 128, 96, 3, BF16, GPU).items())
    inputs, weights = [x for _, x in values[:6]], dict(values[6:])
    for linears in ("fp8", "nvfp4"):
        ops.H3Layer(**weights, linears=linears)(*inputs)


def fusions() -> None:
    """With rows enough for the kernels to prefetch."""
    x, branch, index, weights, tables = modulate.chain_inputs(2, 2011, 1096, 3, BF16, GPU).values()
    index[:3] = torch.tensor([-1, 3, 2**40])
    for _ in range(2):  # the second call launches by its plan
        ops.modulate_chain(x, branch, index, weights, tables)
        ops.rmsnorm_modulate(x, index, weights[1], tables[4], tables[5])
        ops.residual_modulate(x, branch, index, tables[5], weights[1], tables[4], tables[3])
        ops.residual_modulate(x, branch, index, tables[5])
        ops.swiglu(x)
        ops.qknorm_rope(**qknorm_rope.inputs(2, 37, 5, 128, 96, BF16, GPU))
    ops.nvfp4_decode(*ops.nvfp4_quantize(torch.randn(10211, 208, dtype=BF16, device=GPU), torch.ones(1, device=GPU)))


PARTS = {
    part.__name__: part
    for part in (dense_triton, dense_cute, dense_options, dense_backward, sparse, fp4, mamba, dsa, fusions, block)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run our kernels, for compute-sanitizer to watch.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"{unknown[0]} is not a part; they are {', '.join(PARTS)}")
    for name in names:
        PARTS[name]()
        torch.cuda.synchronize()
        print(f"{name}: every kernel ran")
