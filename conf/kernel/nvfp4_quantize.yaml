description: NVFP4 quantisation of a linear's activations

inputs: runner.references.nvfp4.quantize_inputs
reference: runner.references.nvfp4.quantize
cost: runner.references.nvfp4.quantize_cost
precision: float32  # the format is defined in fp32
tolerance: 0  # and bit for bit, so no code is excused as a matter of rounding

options: {linear: qkv_one}  # qkv_one, out, fc_in, fc_out

default_shape: 480p
shapes:
  tiny: {batch: 1, tokens: 141, hidden: 208, ffn: 176, heads: 3, head_dim: 48}
  480p:
  768p:

dtypes: [bf16, fp16]

recipes:
  signed: {}  # x is signed already, and the global scale must not be
  large: {inputs: {magnitude: 1500.0}}  # some blocks saturate
  faint: {inputs: {magnitude: 0.004}}   # scales are subnormal, and some vanish
  weight: {inputs: {magnitude: 0.02, fitted: true}}

edges:
  out: {kernel.linear: out}
  fc_in: {kernel.linear: fc_in}
  fc_out: {kernel.linear: fc_out}

backends:
  triton:
    _target_: runner.kernels.nvfp4.triton_quantize.quantize
    knobs: {rows: null, blocks: null, warps: null, ahead_kib: null}
    space: {rows: [8, 16, 32], blocks: [8, 16], warps: [2, 4], ahead_kib: [0, 4096]}
  eager: runner.references.nvfp4.quantize
  flashinfer:
    _target_: runner.kernels.nvfp4.flashinfer_fp4.quantize
    min_sm: 100  # it also loads on Hopper, where it writes nothing
    environ: {FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH: "1"}  # approximate reciprocals would change codes at ties

baselines: [flashinfer, eager]
