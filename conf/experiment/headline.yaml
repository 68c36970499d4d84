# @package _global_
# Each of our kernels in turn with its fastest peer; with both, where two are close. kernel=NAME runs one kernel's share.
sampling: {warmup_s: 0.15, budget_s: 0.8}
show: [roofline]
parts:
  prefill:
    kernel: fmha
    shape: [llama8b_8k, qwen7b_3k, gemma_4k, mha_512, mha_d64]
    recipe: token_major
    kernel.causal: true
    backend: cute
    baseline: [cudnn, fa4]
  model_decoding: {kernel: fmha, shape: [decode_b32, decode_32k], recipe: token_major, backend: cute, baseline: [cudnn, fa4]}
  wide_scores:  # fa4 has rows of its own for its errors
    kernel: fmha
    shape: llama8b_8k
    recipe: [deviation_4, deviation_16]
    kernel.causal: true
    backend: [cute, fa4]
    baseline: fa4
  attention: {kernel: fmha, shape: hd128_4k, kernel.causal: false, backend: cute, baseline: [cudnn, fa4]}
  short_attention: {kernel: fmha, shape: hd128, backend: cute, baseline: [cudnn, fa4]}
  wide_attention: {kernel: fmha, shape: hd512_4k, backend: [cute, triton], baseline: efficient}
  decoding: {kernel: fmha, shape: decode, backend: cute, baseline: [cudnn, flash]}
  triton_attention: {kernel: fmha, shape: hd128_4k, backend: triton}
  many_head_index_scores: {kernel: dsa_index, shape: full, backend: cuda}
  index_gradients: {kernel: dsa_index, shape: prod, backend: cuda, mode: bwd}
  index_scores: {kernel: dsa_index, shape: prod, backend: cuda, baseline: [compile, native_matmul]}
  index_topk: {kernel: dsa_topk, shape: [v32, v32_decode], backend: cuda}
  mamba: {kernel: mamba3_mimo, shape: [s2048_b16, s2048_h32], backend: [cuda, tilelang]}
  mamba_step: {kernel: mamba3_step, shape: b128_h64, backend: cuda}
  fusions:
    kernel: [rmsnorm_modulate, residual_modulate, swiglu, qknorm_rope]
    shape: [480p, 768p]
    backend: triton
    baseline: [compile, fastvideo_fused]
  chain: {kernel: modulate_chain, shape: [480p, 768p], backend: triton}
  linears: {kernel: [nvfp4_quantize, nvfp4_linear], shape: 480p, backend: triton}
  fp8: {kernel: fp8_linear, shape: 480p, backend: cublas}
  sparse: {kernel: [sparse_attention, vsa], shape: [480p, 768p], backend: cute}
  uncorrelated: {kernel: [sparse_attention, vsa], shape: 480p, recipe: gaussian, backend: cute}
  block: {kernel: h3_layer, shape: 480p, kernel.linears: [bf16, fp8], backend: cute}
  fp4: {kernel: fp4_attention, shape: 480p, backend: triton, baseline: none}
  fp4_in_bf16: {kernel: fmha, shape: 480p, backend: cudnn}
