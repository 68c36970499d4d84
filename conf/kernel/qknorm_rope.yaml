description: RMS norm of each head, then rotary embedding

inputs: runner.references.qknorm_rope.inputs
reference: runner.references.qknorm_rope.qknorm_rope
cost: runner.references.qknorm_rope.cost

options: {both: false, eps: 1.0e-6}
axes: [batch, token, head, column]

default_shape: 480p
shapes:
  tiny: {batch: 2, tokens: 37, heads: 5, head_dim: 128, rotary_dim: 96}
  480p:
  768p:

dtypes: [bf16, fp16, fp32]

edges:
  faint_rows: {recipe.magnitude: 5.0e-4}  # eps is larger than their mean square
  rows_of_zeros: {recipe.magnitude: 0.0}
  every_channel_rotates: {shape.rotary_dim: 128, shape.head_dim: 128}

backends:
  triton:
    _target_: runner.kernels.qknorm_rope.triton_rope.qknorm_rope
    knobs: {block_h: null, passes: null, warps: null}
    space: {passes: [1, 2, 4, 7], warps: [1, 2, 4, 8]}
  eager: runner.references.qknorm_rope.qknorm_rope
  compile:
    knobs: {formula: runner.references.qknorm_rope.qknorm_rope}
  fastvideo_fused: runner.kernels.modulate.fastvideo.qknorm_rope

baselines: [compile, eager]
