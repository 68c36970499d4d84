description: A block's three modulation steps in a row

inputs: runner.references.modulate.chain_inputs
reference: runner.references.modulate.chain
cost: runner.references.modulate.chain_cost

options: {eps: 1.0e-6}
axes: [batch, row, column]

default_shape: 480p
shapes:
  tiny: {batch: 2, tokens: 37, hidden: 1096, table_rows: 3}
  480p:
  768p:

dtypes: [bf16, fp16, fp32]

edges:
  faint_rows: {recipe.magnitude: 5.0e-4}  # eps is larger than their mean square
  rows_of_zeros: {recipe.magnitude: 0.0}

backends:
  triton:
    _target_: runner.kernels.modulate.triton_rows.chain
    knobs: {warps: null, ahead_kib: null}
    space: {warps: [4, 8, 16], ahead_kib: [0, 2048, 4096, 6144, 8192]}
  eager: runner.references.modulate.chain
  compile:
    knobs: {formula: runner.references.modulate.chain}
  fastvideo_fused: runner.kernels.modulate.fastvideo.chain

baselines: [compile, eager]
