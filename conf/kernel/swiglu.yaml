description: SwiGLU, value first and gate second

inputs: runner.references.swiglu.inputs
reference: runner.references.swiglu.swiglu
cost: runner.references.swiglu.cost

axes: [batch, row, column]

default_shape: 480p
shapes:
  tiny: {batch: 2, tokens: 37, ffn: 1096}
  480p:
  768p:

dtypes: [bf16, fp16, fp32]

backends:
  triton:
    _target_: runner.kernels.swiglu.triton_swiglu.swiglu
    knobs: {block: null, warps: null}
    space: {block: [512, 1024, 2048], warps: [2, 4, 8]}
  eager: runner.references.swiglu.swiglu
  compile:
    knobs: {formula: runner.references.swiglu.swiglu}
  flashinfer:
    _target_: runner.kernels.swiglu.flashinfer_silu.swiglu
    adapt_inputs: runner.kernels.swiglu.flashinfer_silu.gate_first
  fastvideo_fused: runner.kernels.modulate.fastvideo.swiglu

baselines: [compile, eager]
