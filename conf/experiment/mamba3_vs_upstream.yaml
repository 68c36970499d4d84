# @package _global_
# Our Mamba-3 kernel against mamba-ssm's. That one multiplies fp32 in TF32, so it is wrong unless TF32 is allowed.
defaults:
  - override /kernel: mamba3_mimo
sampling: {warmup_s: 0.15, budget_s: 0.8}
baseline: mamba_ssm
show: [dims, max_rel]
hydra:
  sweeper:
    params:
      shape: s512,s1024,s2048,s4096,s2048_h32,s2048_r1
      backend: tilelang,mamba_ssm
parts:
  bf16: {dtype: bf16}
  fp32: {dtype: fp32, kernel.tf32: [false, true]}
