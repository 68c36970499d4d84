# @package _global_
# For `python -m runner profile`, which gives how long attention, DSA, Mamba-3 and the fusions keep the host.
sampling: {warmup_s: 0.05, budget_s: 0.2}
counters: false
parts:
  attention: {kernel: fmha, shape: [hd128, decode_32k], impl: "runner.ops:attention"}
  paged: {kernel: fmha, shape: decode_b32, kernel.page_size: 16, impl: "runner.ops:attention"}
  cudnn: {kernel: fmha, shape: hd128, backend: cudnn}
  index_scores: {kernel: dsa_index, shape: prod, backend: cuda}
  index_topk: {kernel: dsa_topk, shape: v32_decode, backend: cuda}
  mamba: {kernel: mamba3_mimo, shape: [s2048_h32, s2048_b16], backend: cuda}
  mamba_step: {kernel: mamba3_step, shape: b128_h64, backend: cuda}
  rmsnorm_modulate: {kernel: rmsnorm_modulate, shape: 480p, impl: "runner.ops:rmsnorm_modulate"}
  residual_modulate: {kernel: residual_modulate, shape: 480p, impl: "runner.ops:residual_modulate"}
  modulate_chain: {kernel: modulate_chain, shape: 480p, impl: "runner.ops:modulate_chain"}
  swiglu: {kernel: swiglu, shape: 480p, impl: "runner.ops:swiglu"}
  qknorm_rope: {kernel: qknorm_rope, shape: 480p, impl: "runner.ops:qknorm_rope"}
