"""Mamba-3 MIMO's forward pass in TileLang, parallel over the sequence.

The sequence is cut into segments. One launch finds what each adds to the state, a short scan joins those, and a third
launch computes each segment's outputs. Where batch and heads fill the GPU, there is one segment and one launch.
"""

import functools
import math
import operator
from typing import Any

import tilelang
import torch
from torch import Tensor

from runner.kernels.common.devices import expect_hopper
from runner.kernels.common.layouts import SHARED_MEMORY
from runner.kernels.common.plans import Run, after, planned
from runner.kernels.mamba3_mimo import tilelang_scan, tilelang_segments
from runner.kernels.mamba3_mimo.checks import SCHEDULE, TENSORS, by_name, check_layer
from runner.kernels.mamba3_mimo.operands import is_ready, made_ready
from runner.kernels.mamba3_mimo.tilelang_segments import Layer

# The programs place their own barriers and keep their own indices in bounds.
PASSES = dict.fromkeys(
    (
        "tl.disable_tma_lower",
        "tl.disable_warp_specialized",
        "tl.disable_thread_storage_sync",
        "tl.disable_safe_memory_legalize",
    ),
    True,
)
KERNEL_TENSORS = ("q", "k", "v", "z", "q_bias", "k_bias", "mimo_v", "mimo_z", "mimo_o", "D", *SCHEDULE)
IN_KERNEL_ORDER = operator.itemgetter(*map(TENSORS.index, KERNEL_TENSORS))


@functools.cache
def _compiled(layer: Layer, stage: str) -> Any:
    program = tilelang_scan.program(layer) if stage == "scan" else tilelang_segments.program(layer, stage == "outputs")
    kernel = tilelang.compile(program, target="cuda -arch=sm_90a", pass_configs=PASSES, compile_flags=["--ftz=true"])
    # TileLang's wrapper only allocates outputs, and we bring our own. The host function inside checks the arguments.
    return getattr(getattr(kernel, "adapter", None), "executable", kernel)


def _layer(given: dict[str, Tensor], tf32: bool, chunk_size: int | None, threads: int | None) -> Layer:
    q, v = given["q"], given["v"]
    (rank, groups, state_dim), (heads, value_dim), angles = q.shape[2:], v.shape[2:], given["angles"].shape[3]
    expect_hopper(q)
    if rank > 8 or angles % 4 or state_dim > 256 or value_dim % 4:
        raise NotImplementedError("takes ranks up to 8, N up to 256, and P and the number of angles in multiples of 4")
    if q.shape[0] * heads >= 2**30 or q.shape[1] >= 2**30:
        raise NotImplementedError("takes up to 2^30 tokens, and as many heads over the batch")
    chunk = 64 // rank if chunk_size is None else chunk_size
    if threads is None:  # one warpgroup is faster, while the state fits in its registers
        threads = 128 if state_dim <= 128 and chunk * rank <= 64 and (tf32 or q.itemsize == 2) else 256
    if not 0 < chunk * rank <= 128 or threads not in (128, 256) or threads <= state_dim // 2 + 31:
        raise NotImplementedError("chunk_size · rank must be 1 to 128, and threads 256, or 128 for N up to 192")
    dtype, weight_dtype = (str(x.dtype).removeprefix("torch.") for x in (q, given["q_bias"]))
    options = ("z" in given, "D" in given, tf32 or q.itemsize == 2, chunk, threads)
    layer = Layer(heads, groups, state_dim, value_dim, rank, angles, dtype, weight_dtype, *options)
    if layer.shared_bytes > SHARED_MEMORY:
        raise NotImplementedError(f"these sizes need {layer.shared_bytes // 1024} KiB of shared memory; 227 exist")
    return layer


def _segment_length(layer: Layer, v: Tensor, room: int, wanted: int | None) -> int:
    """As many segments as fill the GPU once, while their states fit in `room` bytes."""
    batch, seq_len, heads, _ = v.shape
    if wanted is None:
        places = torch.cuda.get_device_properties(v.device).multi_processor_count * layer.blocks_per_sm
        border = batch * heads * (math.prod(layer.state_shape) * v.itemsize + 4 * (layer.channels // 2 + 4))
        wanted = max(1, min(places // (batch * heads * layer.slices), 1 + room // border))
    if not 0 < wanted < 2**16:
        raise NotImplementedError("segments must be 1 to 65535")
    return -(-seq_len // (wanted * layer.chunk)) * layer.chunk


def _plan(
    tensors: tuple[Any, ...],
    tf32: bool,
    chunk_size: int | None = None,
    segments: int | None = None,
    threads: int | None = None,
) -> Run:
    given = by_name(tensors)
    check_layer(given)
    layer, v = _layer(given, tf32, chunk_size, threads), given["v"]
    shape = tuple(v.shape)
    if 0 in shape:
        return lambda q, *_: q.new_empty(shape)

    ready = [x for x in given.values() if is_ready(x)]
    length = _segment_length(layer, v, v.nbytes + sum(x.nbytes for x in ready), segments)
    sequences, borders = shape[0] * layer.heads, (shape[1] - 1) // length
    states_shape = sequences * borders or 1, *layer.state_shape
    totals_shape = states_shape[0], layer.channels // 2 + 4
    find_outputs = _compiled(layer, "outputs")
    if borders:
        find_states, scan = _compiled(layer, "states"), _compiled(layer, "scan")

    def run(*tensors: Any) -> Tensor:
        q = tensors[0]
        out, states, totals = (
            q.new_empty(shape),
            q.new_empty(states_shape),
            q.new_empty(totals_shape, dtype=torch.float32),
        )
        arguments = (*IN_KERNEL_ORDER(tensors), states, totals, out, borders, length)
        if borders:
            find_states(*arguments)
            scan(states, totals, sequences, borders)
        find_outputs(*arguments)
        return out

    return run if len(ready) == len(given) else after(made_ready, run)


def plan(*arguments: Any) -> Run:
    """`mamba3_mimo` for tensors laid out as these are. It takes that function's arguments, in their order."""
    return _plan(arguments[: len(TENSORS)], *arguments[len(TENSORS) :])


_planned = planned(plan)


def mamba3_mimo(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    mimo_v: Tensor,
    mimo_o: Tensor,
    angles: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
    tf32: bool = False,
    *,
    chunk_size: int | None = None,
    segments: int | None = None,
    threads: int | None = None,
) -> Tensor:
    """Mamba-3's MIMO layer, with pairwise rotation. docs/mamba3_mimo.md has the recurrence and the knobs.

    An input that is not contiguous is copied first.

    Args:
        q, k: [B,S,R,G,N], bf16, fp16 or fp32. G divides H.
        v, z: [B,S,H,P], in q's dtype. Without z and mimo_z there is no gate.
        q_bias, k_bias: [H,R,N]. These, the mimo weights and D share one of the three dtypes.
        mimo_v, mimo_o, mimo_z: [H,R,P].
        angles: fp32 [B,S,H,N/2] or [B,S,H,N/4].
        adt, dt, trap: fp32 [B,H,S].
        D: [H]. Without it there is no skip.
        tf32: lets fp32 inputs use the tensor cores.

    Returns:
        y [B,S,H,P], in q's dtype.
    """
    tensors = q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D
    return _planned(tensors, tf32, chunk_size, segments, threads)


def backend(**keywords: Any) -> Tensor:
    """As the runner calls it, with whichever inputs a case has."""
    if "state_h" in keywords or "cu_seqlens" in keywords:
        raise NotImplementedError("takes no state and no packed sequences")
    return mamba3_mimo(**keywords)
