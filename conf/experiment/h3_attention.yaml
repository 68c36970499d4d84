# @package _global_
# The attention of a MiniMax-H3 block: the sparse layer, its kernel alone, FP4 attention, and dense bf16 to scale them.
sampling: {warmup_s: 0.15, budget_s: 0.8}
show: [metrics]
timeout: 1800  # the FP4 oracle visits 3·10¹¹ scores at 768p
parts:
  layer: {kernel: vsa, shape: [480p, 768p], backend: [cute, triton, fastvideo, fastvideo_triton]}
  kernel: {kernel: sparse_attention, shape: [480p, 768p], backend: [cute, triton, fastvideo, fastvideo_triton, flex, flashinfer]}
  dense_fp4:
    kernel: fp4_attention
    shape: [480p, 768p]
    backend: [triton, fastvideo]
    backend.zero_delta_s: [false, true]
    baseline: none
  sparse_fp4: {kernel: fp4_attention, shape: [480p, 768p], backend: [triton, fastvideo], kernel.pattern: sparse, baseline: none}
  dense_bf16: {kernel: fmha, shape: 480p, backend: [cudnn, flash]}
