"""Our kernels under short names, for use in models. docs/ops.md is the guide.

    from runner import ops

    out, lse = ops.attention(q, k, v, causal=True)

Each function calls the `torch.library` op of the same name in `torch.ops.runner`. A kernel's module, and the language
that it is written in, is imported when the op first needs it.
"""

from runner.kernels.dsa_index.topk import index_topk
from runner.ops._attention import attention, fp4_attention, index_scores, sparse_attention, vsa
from runner.ops._fusions import modulate_chain, qknorm_rope, residual_modulate, rmsnorm_modulate, swiglu
from runner.ops._linears import fp8_linear, nvfp4_decode, nvfp4_linear, nvfp4_quantize
from runner.ops._state_space import mamba3_mimo
from runner.references.video_tiles import Layout

__all__ = [
    "Layout",
    "attention",
    "fp4_attention",
    "fp8_linear",
    "index_scores",
    "index_topk",
    "mamba3_mimo",
    "modulate_chain",
    "nvfp4_decode",
    "nvfp4_linear",
    "nvfp4_quantize",
    "qknorm_rope",
    "residual_modulate",
    "rmsnorm_modulate",
    "sparse_attention",
    "swiglu",
    "vsa",
]
