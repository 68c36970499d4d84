# @package _global_
# Each of our kernels in turn with its fastest peer; with both, where two are close. kernel=NAME runs one kernel's share.
sampling: {warmup_s: 0.15, budget_s: 0.8}
show: [roofline]
parts:
  attention: {kernel: fmha, shape: [hd64_4k, hd128_4k, hd256_4k], kernel.causal: [false, true], backend: cute, baseline: [cudnn, fa4]}
  short_attention: {kernel: fmha, shape: hd128, backend: cute, baseline: [cudnn, fa4]}
  wide_attention: {kernel: fmha, shape: hd512_4k, backend: [cute, triton], baseline: efficient}
  decoding: {kernel: fmha, shape: decode, backend: cute, baseline: [cudnn, flash]}
  triton_attention: {kernel: fmha, shape: hd128_4k, backend: triton}
  index_scores: {kernel: dsa_index, shape: [prod, full], backend: cuda}
  index_gradients: {kernel: dsa_index, shape: prod, backend: cuda, mode: bwd}
  mamba:
    kernel: mamba3_mimo
    shape: [s512, s1024, s2048, s4096, s2048_h32, s2048_r1, s2048_b16]
    backend: tilelang
  fusions: {kernel: [rmsnorm_modulate, residual_modulate, modulate_chain, swiglu, qknorm_rope], shape: 480p, backend: triton}
  linears: {kernel: [nvfp4_quantize, nvfp4_linear], shape: 480p, backend: triton}
  fp8: {kernel: fp8_linear, shape: 480p, backend: cublas}
  sparse: {kernel: [sparse_attention, vsa], shape: [480p, 768p], backend: cute}
  fp4: {kernel: fp4_attention, shape: 480p, backend: triton, baseline: none}
  fp4_in_bf16: {kernel: fmha, shape: 480p, backend: cudnn}
