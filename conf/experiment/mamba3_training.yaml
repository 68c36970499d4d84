# @package _global_
# Our Mamba-3 forward and backward against mamba-ssm's, whose three kernels take minutes to build for each shape.
defaults:
  - override /kernel: mamba3_mimo
baseline: mamba_ssm
hydra:
  sweeper:
    params:
      shape: s2048_h32,s2048_b16
      mode: fwd,bwd
      backend: cuda,mamba_ssm
