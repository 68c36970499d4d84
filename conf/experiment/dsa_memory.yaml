# @package _global_
# What each schedule of the DSA index scores costs in memory, against the one that builds every head's scores.
defaults:
  - override /kernel: dsa_index
baseline: eager
show: [metrics, saved_mib, max_rel]
hydra:
  sweeper:
    params:
      shape: small,prod,full
      backend: cuda,triton,eager,loop,compile
