"""Each of our kernels once on ragged, unpadded inputs. Run it under compute-sanitizer:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no python benchmarks/sanitize.py

Without torch's cache every tensor is an allocation of its own, so an access just past one is seen. The API
errors that are left out come from cuda-bindings asking the driver which functions it has.
"""

import torch

from runner.kernels.dsa_index.scores import index_scores
from runner.kernels.fmha.triton_forward import attention
from runner.kernels.modulate.triton_rows import chain
from runner.kernels.nvfp4.triton_linear import decode
from runner.kernels.nvfp4.triton_quantize import quantize
from runner.kernels.qknorm_rope.triton_rope import qknorm_rope
from runner.kernels.swiglu.triton_swiglu import swiglu
from runner.references import dsa_index, fmha, modulate
from runner.references import qknorm_rope as rope

BF16, GPU = torch.bfloat16, torch.device("cuda")

for head_dim, causal in ((128, True), (512, False), (67, True)):
    attention(*fmha.inputs(2, 4, 2, 77, 203, head_dim, BF16, GPU).values(), causal)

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
