# @package _global_
# Our Mamba-3 step against mamba-ssm's whole step: its rotary kernel, its CuTe kernel and its copies of the state.
defaults:
  - override /kernel: mamba3_step
  - override /backend: cuda
baseline: mamba_ssm
hydra:
  sweeper:
    params:
      shape: b1_h32,b16_h32,b128_h64
