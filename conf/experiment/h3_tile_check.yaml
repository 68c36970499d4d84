# @package _global_
# Three small tile layouts. Sparse FP4 should be as far from exact attention as dense FP4 is, and bf16 far nearer.
show: [metrics]
timer: none
hydra:
  sweeper:
    params:
      shape: odd_tiles,even_tiles,tile256
      recipe: gaussian
parts:
  fp4: {kernel: fp4_attention, kernel.pattern: [sparse, dense]}
  bf16: {kernel: sparse_attention, backend: [cute, triton, fastvideo_triton, eager]}
