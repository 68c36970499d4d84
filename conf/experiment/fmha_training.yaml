# @package _global_
# Attention's backward, in turn with the peers'. Every launch counts.
sampling: {warmup_s: 0.15, budget_s: 0.8}
show: [roofline]
parts:
  causal:
    <<: &training {kernel: fmha, recipe: token_major, mode: bwd, backend: cute, baseline: [cudnn, fa4]}
    shape: [llama8b_8k, mha_d64, gemma_4k]
    kernel.causal: true
  full: {<<: *training, shape: [mha_d64, hd128_4k]}
  whole_step: {<<: *training, shape: llama8b_8k, kernel.causal: true, mode: fwdbwd}
  deterministic: {<<: *training, shape: [llama8b_8k, mha_d64], kernel.causal: true, kernel.deterministic: true, baseline: fa4}
