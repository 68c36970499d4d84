# @package _global_
# The two ways for the weights P to reach the second multiply, on one head of 128 queries and keys.
defaults:
  - override /kernel: fmha
  - override /backend: cute
kernel: {metrics: runner.references.fmha.ranges}
shape: {batch: 1, heads: 1, q_len: 128, kv_len: 128}
baseline: cute  # with P in registers
show: [setup_s, cosine, max_abs, metrics]
hydra:
  sweeper:
    params:
      shape: hd64,hd128,hd256,hd512
      kernel.normalize: false,true
      backend.p_path: registers,shared
