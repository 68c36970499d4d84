"""Our kernels under short names, for use in models. docs/ops.md is the guide.

    from runner import ops

    out, lse = ops.attention(q, k, v, causal=True)

Each function calls the `torch.library` op of the same name in `torch.ops.runner`. A kernel's module, and the language
that it is written in, is imported when the op first needs it.
"""

from runner.kernels.dsa_index.topk import index_topk
from runner.kernels.mamba3_mimo.state import Mamba3State
from runner.ops._attention import attention, fp4_attention, index_scores, sparse_attention, vsa
from runner.ops._fusions import modulate_chain, qknorm_rope, residual_modulate, rmsnorm_modulate, swiglu
from runner.ops._h3_layer import H3Layer
from runner.ops._h3_steps import modulate_quantize, quantize, swiglu_quantize, vsa_attend, vsa_pool
from runner.ops._linears import fp8_linear, nvfp4_decode, nvfp4_linear, nvfp4_quantize
from runner.ops._sdpa import scaled_dot_product_attention
from runner.ops._state_space import mamba3_mimo, mamba3_step
from runner.ops._transformers import register_with_transformers
from runner.references.video_tiles import Layout

__all__ = [
    "H3Layer",
    "Layout",
    "Mamba3State",
    "attention",
    "fp4_attention",
    "fp8_linear",
    "index_scores",
    "index_topk",
    "mamba3_mimo",
    "mamba3_step",
    "modulate_chain",
    "modulate_quantize",
    "nvfp4_decode",
    "nvfp4_linear",
    "nvfp4_quantize",
    "qknorm_rope",
    "quantize",
    "register_with_transformers",
    "residual_modulate",
    "rmsnorm_modulate",
    "scaled_dot_product_attention",
    "sparse_attention",
    "swiglu",
    "swiglu_quantize",
    "vsa",
    "vsa_attend",
    "vsa_pool",
]
