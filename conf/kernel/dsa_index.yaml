description: Index scores of DeepSeek sparse attention

inputs: runner.references.dsa_index.inputs
reference: runner.references.dsa_index.reference
cost: runner.references.dsa_index.cost

positional: [q, weights, k]
options: {ranges: none}  # none, causal, packed
axes: [batch, row, column]

default_shape: small
shapes:
  tiny: {b: 2, sq: 67, sk: 141, h: 3, d: 48}
  small:
  prod:
  full:
  v32:

dtypes: [bf16, fp16, fp32, fp8]

recipes:
  signed: {}  # the usual weights are signed already
  positive: {inputs: {signed: false}}

edges:
  causal: {kernel.ranges: causal}
  packed: {kernel.ranges: packed}
  rows_with_no_keys: {kernel.ranges: causal, shape.sq: 269, shape.sk: 67}
  more_queries_than_keys: {shape.sq: 141, shape.sk: 67}

backends:
  cuda:
    _target_: runner.kernels.dsa_index.scores.index_scores
    dtypes: [bf16, fp16, fp8]
  triton:
    _target_: runner.kernels.dsa_index.scores.index_scores
    knobs: {language: triton}
  eager: runner.references.dsa_index.materialised
  loop: runner.kernels.dsa_index.torch_schedules.head_by_head
  compile:
    knobs: {formula: runner.kernels.dsa_index.torch_schedules.on_tensor_cores, max_autotune: true}
    compile_ahead: false  # max-autotune keeps on disk what it has timed
  native_matmul:
    _target_: runner.kernels.dsa_index.torch_schedules.in_one_kernel
    requires: [triton, torch._inductor.compile_fx]
    devices: [cuda]
    min_sm: 80
    dtypes: [bf16, fp16]
    compile_ahead: true

baselines: [compile, loop, eager]
