# @package _global_
# Where the time of one MiniMax-H3 block goes. Each part is measured alone, in the block's order.
defaults:
  - override /shape: 480p
sampling: {warmup_s: 0.15, budget_s: 0.8}
baseline: none
parts:
  norm_modulate: {kernel: rmsnorm_modulate}
  quantize_qkv: {kernel: nvfp4_quantize, kernel.linear: qkv_one, backend: triton}
  q_k_v_gate: {kernel: nvfp4_linear, kernel.linear: qkv_one, backend: &linears [triton, cublas_bf16], times: 4}
  qknorm_rope: {kernel: qknorm_rope, kernel.both: true}
  attention: {kernel: vsa}
  quantize_out: {kernel: nvfp4_quantize, kernel.linear: out, backend: triton}
  out: {kernel: nvfp4_linear, kernel.linear: out, backend: *linears}
  residual_modulate: {kernel: residual_modulate}
  quantize_fc_in: {kernel: nvfp4_quantize, kernel.linear: fc_in, backend: triton}
  fc_in: {kernel: nvfp4_linear, kernel.linear: fc_in, backend: *linears}
  swiglu: {kernel: swiglu}
  quantize_fc_out: {kernel: nvfp4_quantize, kernel.linear: fc_out, backend: triton}
  fc_out: {kernel: nvfp4_linear, kernel.linear: fc_out, backend: *linears}
  residual: {kernel: residual_modulate, kernel.norm: false}
stacks:  # no peer has FP4 linears on Hopper, so theirs are bf16 and quantise nothing
  eager: {backends: [eager, cublas_bf16], without: [quantize_*]}
  best peers: {backends: [eager, compile, cublas_bf16, flashinfer, fastvideo*], without: [quantize_*]}
  ours: {backends: [triton, cute]}
