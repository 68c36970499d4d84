# @package _global_
# The gradients of each schedule against the oracle's, and against finite differences in float64.
defaults:
  - override /kernel: dsa_index
  - override /shape: tiny
mode: bwd
baseline: eager
show: [gradcheck, outputs]
hydra:
  sweeper:
    params:
      backend: cuda,triton,eager,loop
      kernel.ranges: none,causal
