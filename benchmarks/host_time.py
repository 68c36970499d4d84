"""How long each of `runner.ops` keeps the CPU for a warmed call.

python benchmarks/host_time.py

Calls are made back to back, and few enough that none waits for room in the GPU's queue. The functions take turns, since
the speed of a shared processor drifts.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from runner import ops
from runner.kernels.mamba3_mimo.checks import SCHEDULE
from runner.references import dsa_index, dsa_topk, fmha, mamba3_mimo, modulate, qknorm_rope
from runner.references.mamba3_step import token_of

BF16, GPU = torch.bfloat16, torch.device("cuda")
CALLS, ROUNDS = 40, 101


def mamba_layer(batch: int, tokens: int) -> dict[str, Any]:
    drawn = mamba3_mimo.inputs(batch, tokens, 32, 1, 128, 64, 4, 2, GPU)
    return {name: x if name in SCHEDULE else x.to(BF16) for name, x in drawn.items()}


def calls() -> dict[str, Callable[[], Any]]:
    x, branch, index, weights, tables = modulate.chain_inputs(1, 512, 5376, 3, BF16, GPU).values()
    layer, norm = mamba_layer(1, 2048), (weights[0], tables[1], tables[0])
    token = {name: part.contiguous() for name, part in token_of(layer, 0).items()}
    drawn: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
        "attention": (ops.attention, fmha.inputs(2, 8, 1, 1024, 1024, 128, BF16, GPU)),
        "attention, with split keys": (ops.attention, fmha.inputs(1, 32, 8, 1, 32768, 128, BF16, GPU)),
        "attention, paged": (ops.attention, fmha.inputs(32, 32, 8, 1, 4096, 128, BF16, GPU, page_size=16)),
        "index_scores": (ops.index_scores, dsa_index.inputs(1, 256, 1024, 64, 128, BF16, GPU)),
        "index_topk": (ops.index_topk, dsa_topk.inputs(4, 1, 8192, 64, 128, 2048, BF16, GPU)),
        "qknorm_rope": (ops.qknorm_rope, qknorm_rope.inputs(1, 512, 56, 128, 96, BF16, GPU)),
        "mamba3_mimo": (ops.mamba3_mimo, mamba_layer(16, 64)),
        "mamba3_mimo, in segments": (ops.mamba3_mimo, layer),
        "mamba3_step": (ops.mamba3_step, token | {"state": ops.mamba3_mimo(**layer, return_state=True)[1]}),
    }
    return {name: partial(function, **inputs) for name, (function, inputs) in drawn.items()} | {
        "rmsnorm_modulate": partial(ops.rmsnorm_modulate, x, index, *norm),
        "residual_modulate": partial(ops.residual_modulate, x, branch, index, tables[2], *norm),
        "modulate_chain": partial(ops.modulate_chain, x, branch, index, weights, tables),
        "swiglu": partial(ops.swiglu, x),
        "nvfp4_quantize": partial(ops.nvfp4_quantize, x[0], torch.ones(1, device=GPU)),
        "torch.neg, for scale": partial(torch.neg, x),
    }


def host_us(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - started) / CALLS


@torch.no_grad()
def main() -> None:
    named = calls()
    for call in named.values():
        call()
    rounds = [[host_us(call) for call in named.values()] for _ in range(ROUNDS)]
    for name, times in zip(named, zip(*rounds, strict=True), strict=True):
        print(f"{name}: fastest round {min(times):.1f} µs, median {statistics.median(times):.1f} µs")


if __name__ == "__main__":
    main()
