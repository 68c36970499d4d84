description: RMS norm, then a scale and a shift looked up for each token

inputs: runner.references.modulate.norm_inputs
reference: runner.references.modulate.rmsnorm_modulate
cost: runner.references.modulate.norm_cost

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
    _target_: runner.kernels.modulate.triton_rows.rmsnorm_modulate
    knobs: {warps: null, ahead_kib: null}
    space: {warps: [2, 4, 8, 16], ahead_kib: [0, 1024, 2048, 4096, 8192]}
  eager: runner.references.modulate.rmsnorm_modulate
  compile:
    knobs: {formula: runner.references.modulate.rmsnorm_modulate}
  fastvideo_fused: runner.kernels.modulate.fastvideo.rmsnorm_modulate

baselines: [compile, eager]
