"""Each of our kernels once on ragged, unpadded inputs. Run it under compute-sanitizer:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no python benchmarks/sanitize.py

Without torch's cache every tensor is an allocation of its own, so an access just past one is seen. The API
errors that are left out come from cuda-bindings asking the driver which functions it has.
"""

import torch

from runner.kernels.dsa_index.scores import index_scores
from runner.kernels.fmha.cute.forward import attention as cute_attention
from runner.kernels.fmha.triton_forward import attention
from runner.kernels.fp4_attention.triton_forward import fp4_attention
from runner.kernels.mamba3_mimo.checks import SCHEDULE
from runner.kernels.mamba3_mimo.tilelang_forward import mamba3_mimo
from runner.kernels.modulate.triton_rows import chain
from runner.kernels.nvfp4.triton_linear import decode
from runner.kernels.nvfp4.triton_quantize import quantize
from runner.kernels.qknorm_rope.triton_rope import qknorm_rope
from runner.kernels.sparse_attention.cute.forward import sparse_attention as cute_sparse_attention
from runner.kernels.sparse_attention.triton_forward import sparse_attention
from runner.kernels.swiglu.triton_swiglu import swiglu
from runner.kernels.vsa.layer import vsa
from runner.references import dsa_index, fmha, modulate
from runner.references import mamba3_mimo as mamba
from runner.references import qknorm_rope as rope
from runner.references import sparse_attention as sparse
from runner.references import vsa as video

BF16, GPU = torch.bfloat16, torch.device("cuda")

for head_dim, causal in ((128, True), (512, False), (67, True)):
    attention(*fmha.inputs(2, 4, 2, 77, 203, head_dim, BF16, GPU).values(), causal)
for head_dim, q_len, p_path in ((64, 77, "shared"), (128, 1, None), (200, 77, None), (512, 77, None)):
    for splits in (1, 3):
        cute_attention(
            *fmha.inputs(2, 6, 2, q_len, 403, head_dim, BF16, GPU).values(), True, splits=splits, p_path=p_path
        )
cute_attention(*fmha.inputs(2, 6, 2, 77, 403, 128, BF16, GPU).values(), normalize=False, splits=1)

for tile in (64, 256):
    sizes = (2, [70, 9], 5, 6, 7, tile, 2, 48, BF16, GPU)
    tiled = sparse.inputs(*sizes)
    sparse_attention(**tiled)
    fp4_attention(**tiled, smooth_q="block")
    cute_sparse_attention(**tiled)
    for language in ("triton", "cute"):
        vsa(**video.inputs(*sizes), language=language)
fp4_attention(*fmha.inputs(2, 2, 2, 203, 203, 128, BF16, GPU).values())

layer = mamba.inputs(2, 141, 4, 2, 64, 36, 3, 4, GPU)
mamba3_mimo(**{name: x if name in SCHEDULE else x.to(BF16) for name, x in layer.items()})

for heads, dtype, ranges in ((3, BF16, "none"), (8, BF16, "packed"), (64, dsa_index.FP8, "causal")):
    index_scores(**dsa_index.inputs(2, 267, 333, heads, 48, dtype, GPU, ranges))
values = dsa_index.inputs(2, 67, 141, 3, 48, BF16, GPU, "packed")
values["q"].requires_grad_()
index_scores(**values, language="triton").backward(torch.randn(2, 67, 141, device=GPU))

x, branch, index, weights, tables = modulate.chain_inputs(2, 37, 1096, 3, BF16, GPU).values()
index[:3] = torch.tensor([-1, 3, 2**40])
chain(x, branch, index, weights, tables)
swiglu(x)
x, weight, cos, sin = rope.inputs(2, 37, 5, 128, 96, BF16, GPU).values()
qknorm_rope(x, weight, cos, sin)
decode(*quantize(torch.randn(141, 208, dtype=BF16, device=GPU), torch.ones(1, device=GPU)))

torch.cuda.synchronize()
print("every kernel ran")
