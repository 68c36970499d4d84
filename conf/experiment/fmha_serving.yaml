# @package _global_
# Attention with the options that models ask for, in turn with the peers that have them.
sampling: {warmup_s: 0.15, budget_s: 0.8}
show: [roofline]
parts:
  window:
    <<: &prefill {kernel: fmha, recipe: token_major, kernel.causal: true, backend: cute, baseline: [fa4, flashinfer]}
    shape: llama8b_8k
    kernel.window: 1024
  packed: {<<: *prefill, shape: llama8b_2k, kernel.lengths: packed}
  softcap: {<<: *prefill, shape: gemma_4k, kernel.softcap: 50.0}
  narrow_values: {<<: *prefill, shape: deepseek_8k, kernel.value_dim: 128, baseline: [cudnn, fa4]}
  wide_scores: {<<: *prefill, shape: llama8b_8k, recipe: deviation_16, dtype: [bf16, fp16], baseline: [cudnn, fa4, flashinfer]}
  paged: {<<: *prefill, shape: [decode_b32, decode_32k], kernel.page_size: 16}
  # The headline has these against cuDNN and FA4. It leaves FlashInfer out, which compiles for minutes.
  prefill: {<<: *prefill, shape: [llama8b_8k, qwen7b_3k, gemma_4k, mha_512, mha_d64], baseline: flashinfer}
  decoding: {<<: *prefill, shape: [decode_b32, decode_32k], baseline: flashinfer}
