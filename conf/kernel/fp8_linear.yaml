description: A linear on fp8 activations and weights

inputs: runner.references.fp8_linear.inputs
reference: runner.references.fp8_linear.linear
oracle: runner.references.fp8_linear.oracle
cost: runner.references.fp8_linear.cost
metrics: runner.references.h3_linears.metrics
precision: float32

options: {linear: qkv_one}  # qkv_one, out, fc_in, fc_out
constants: [weight, w_scale, _weight]

default_shape: 480p
shapes:
  tiny: {batch: 1, tokens: 141, hidden: 208, ffn: 176, heads: 3, head_dim: 48}
  480p:
  768p:

dtypes: [fp8]
recipes: {large: null, signed: null}  # the operands are quantised already

edges:
  out: {kernel.linear: out}
  fc_in: {kernel.linear: fc_in}
  fc_out: {kernel.linear: fc_out}

backends:
  cublas:
    _target_: runner.kernels.fp8_linear.cublas.linear
    devices: [cuda]
    min_sm: 89
  eager: runner.references.fp8_linear.linear
  cublas_bf16:
    adapt_inputs: runner.kernels.fp8_linear.cublas.widened

baselines: [cublas_bf16, eager]
