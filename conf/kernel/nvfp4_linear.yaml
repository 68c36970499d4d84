description: A linear on NVFP4 activations and weights

inputs: runner.references.nvfp4.linear_inputs
reference: runner.references.nvfp4.linear
oracle: runner.references.nvfp4.linear_oracle
cost: runner.references.nvfp4.linear_cost
metrics: runner.references.h3_linears.metrics

options: {linear: qkv_one}  # qkv_one, out, fc_in, fc_out
constants: [w_codes, w_scales, alpha, _weight]

default_shape: 480p
shapes:
  tiny: {batch: 1, tokens: 141, hidden: 208, ffn: 176, heads: 3, head_dim: 48}
  480p:
  768p:

dtypes: [bf16]
recipes: {large: null, signed: null}  # the operands are quantised already

edges:
  out: {kernel.linear: out}
  fc_in: {kernel.linear: fc_in}
  fc_out: {kernel.linear: fc_out}

backends:
  triton:
    _target_: runner.kernels.nvfp4.triton_linear.linear
    flags: [emulated]
  eager:
    _target_: runner.references.nvfp4.linear
    flags: [emulated]
  cublas_bf16:
    adapt_inputs: runner.kernels.nvfp4.bf16_yardstick.decoded
  flashinfer: &mm_fp4
    _target_: runner.kernels.nvfp4.flashinfer_fp4.linear
    knobs: {engine: auto}
    requires: [flashinfer]
    install: pip install flashinfer-python==0.6.17 'nvidia-cutlass-dsl[cu13]==4.5.3'
    devices: [cuda]
    min_sm: 100
    compile_ahead: false  # its first call runs the autotuner
  flashinfer_cudnn: {<<: *mm_fp4, knobs: {engine: cudnn}}
  flashinfer_cutlass: {<<: *mm_fp4, knobs: {engine: cutlass}}

baselines: [flashinfer, cublas_bf16, eager]
