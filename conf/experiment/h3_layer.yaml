# @package _global_
# One whole MiniMax-H3 block and its stages, in each format, beside the sum of its parts in bf16.
defaults:
  - override /shape: 480p
sampling: {warmup_s: 0.15, budget_s: 0.8}
baseline: none
show: [metrics]
parts:
  norm: {kernel: rmsnorm_modulate, backend: &fusions [triton, compile]}
  qkvg: {kernel: nvfp4_linear, kernel.linear: qkv_one, backend: cublas_bf16, times: 4}
  qknorm: {kernel: qknorm_rope, kernel.both: true, backend: *fusions}
  attention: {kernel: vsa, backend: &attention [cute, fastvideo]}
  out: {kernel: nvfp4_linear, kernel.linear: out, backend: cublas_bf16}
  residual_norm: {kernel: residual_modulate, backend: *fusions}
  fc_in: {kernel: nvfp4_linear, kernel.linear: fc_in, backend: cublas_bf16}
  swiglu: {kernel: swiglu, backend: *fusions}
  fc_out: {kernel: nvfp4_linear, kernel.linear: fc_out, backend: cublas_bf16}
  residual: {kernel: residual_modulate, kernel.norm: false, backend: *fusions}
  block_bf16: {kernel: h3_layer, kernel.linears: bf16, backend: *attention}
  block_fp8: {kernel: h3_layer, kernel.linears: fp8, backend: *attention}
  block_nvfp4: {kernel: h3_layer, kernel.linears: nvfp4, backend: *attention}
stacks:  # the pattern [!b]* is every part but the blocks
  public parts: {backends: [compile, cublas_bf16, fastvideo], without: [block_*]}
  public block: {backends: [fastvideo], without: ["[!b]*", block_fp8, block_nvfp4]}
  our parts: {backends: [triton, cublas_bf16, cute], without: [block_*]}
  our block: {backends: [cute], without: ["[!b]*", block_fp8, block_nvfp4]}
  public fp8 block: {backends: [fastvideo], without: ["[!b]*", block_bf16, block_nvfp4]}
  our fp8 block: {backends: [cute], without: ["[!b]*", block_bf16, block_nvfp4]}
