# @package _global_
# How much of the work a sparse mask leaves at four granularities, and what FP4 attention makes of it.
defaults:
  - override /kernel: fp4_attention
  - override /shape: 768p
show: [metrics]
baseline: none
timeout: 1800  # the FP4 oracle visits 3·10¹¹ scores at 768p
parts:
  sparse: {kernel.pattern: sparse, kernel.sparsity: [0.8, 0.9], backend: [triton, fastvideo]}
  dense: {kernel.pattern: padded, backend: [triton, fastvideo]}
