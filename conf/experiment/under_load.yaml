# @package _global_
# The headline's long kernels, timed as single calls and back to back at the power limit.
sampling: {warmup_s: 0.15, budget_s: 0.8, min_samples: 4}
hydra:
  sweeper:
    params:
      timer: cupti,sustained
parts:
  attention: &causal {kernel: fmha, shape: [llama8b_8k, gemma_4k], recipe: token_major, kernel.causal: true, backend: cute, baseline: fa4}
  narrow_attention: {<<: *causal, shape: mha_d64, baseline: cudnn}
  index_scores: {kernel: dsa_index, shape: prod, backend: cuda, baseline: native_matmul}
  mamba: {kernel: mamba3_mimo, shape: s2048_b16, backend: tilelang}
  sparse: {kernel: sparse_attention, shape: 480p, backend: cute}
