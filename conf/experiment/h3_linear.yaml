# @package _global_
# The four linears of a MiniMax-H3 block: quantising the activations, then the product in NVFP4, fp8 and bf16.
show: [metrics]
hydra:
  sweeper:
    params:
      kernel: nvfp4_quantize,nvfp4_linear,fp8_linear
      shape: 480p,768p
      kernel.linear: qkv_one,out,fc_in,fc_out
      backend: glob(*,exclude=eager)
