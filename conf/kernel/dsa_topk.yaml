description: The keys that DeepSeek sparse attention chooses

inputs: runner.references.dsa_topk.inputs
reference: runner.references.dsa_topk.reference
check: runner.references.dsa_topk.same_scores
cost: runner.references.dsa_topk.cost

positional: [q, weights, k]
options: {ranges: none}  # none, causal, packed
axes: [batch, row, slot]

default_shape: v32
shapes:
  tiny: {b: 2, sq: 67, sk: 141, h: 3, d: 48, topk: 20}
  v32: {b: 1, sq: 4096, sk: 32768, h: 64, d: 128, topk: 2048}
  v32_decode: {b: 64, sq: 1, sk: 32768, h: 64, d: 128, topk: 2048}

dtypes: [bf16, fp16, fp32, fp8]

recipes:
  signed: {}  # the usual weights are signed already
  positive: {inputs: {signed: false}}
  equal: {inputs: {keys: equal}}
  few_keys: {inputs: {keys: few}}
  crowded: {inputs: {keys: crowded}}

edges:
  causal: {kernel.ranges: causal}
  packed: {kernel.ranges: packed}
  rows_with_no_keys: {kernel.ranges: causal, shape.sq: 269, shape.sk: 67}
  too_few_keys: {shape.topk: 200}
  long_rows: {shape.sk: 20011, shape.topk: 2048, kernel.ranges: packed}
  long_equal_rows: {shape.sk: 20011, shape.topk: 2048, recipe: equal}
  long_crowded_rows: {shape.sk: 20011, shape.topk: 2048, recipe: crowded}
  many_chosen: {shape.sk: 20011, shape.topk: 5000}

backends:
  cuda:
    _target_: runner.kernels.dsa_index.topk.index_topk
    knobs: {language: cuda}
    dtypes: [bf16, fp16, fp8]
  triton:
    _target_: runner.kernels.dsa_index.topk.index_topk
    knobs: {language: triton}
  flashinfer:
    _target_: runner.kernels.dsa_index.topk_peers.with_flashinfer
    adapt_outputs: runner.references.dsa_topk.in_order
    dtypes: [bf16, fp16, fp32, fp8]
  torch_topk:
    _target_: runner.kernels.dsa_index.topk_peers.with_torch
    adapt_outputs: runner.references.dsa_topk.in_order
    requires: [triton]
    devices: [cuda]
    min_sm: 80
    compile_ahead: true
  eager: runner.references.dsa_topk.reference

baselines: [flashinfer, torch_topk, eager]
