description: One token of a Mamba-3 MIMO layer, which updates its state in place

inputs: runner.references.mamba3_step.inputs
reference: runner.references.mamba3_step.step
cost: runner.references.mamba3_step.cost

positional: []
inplace: [state_angle, state_h, state_k, state_v]
cast: {q: case, k: case, v: case, z: case, state_k: case, state_v: case,
       q_bias: case, k_bias: case, mimo_v: case, mimo_z: case, mimo_o: case, D: case}
options: {gate: true, skip: true, pairwise: true}
axes: [batch, head, column]

default_shape: b16_h32
shapes:
  tiny: {batch: 3, heads: 4, groups: 2, state_dim: 64, value_dim: 32, rank: 2, rotary_divisor: 4}
  b1_h32:
  b16_h32:
  b128_h64:

dtypes: [bf16, fp16, fp32]

edges:
  strong_decay: {recipe.decay: 1000.0}
  no_decay: {recipe.decay: 0.0}
  groups_of_3: {shape.heads: 6, shape.groups: 2}
  no_groups: {shape.heads: 3, shape.groups: 3}
  every_channel_rotates: {shape.rotary_divisor: 2}
  halves_of_a_narrow_state: {kernel.pairwise: false, shape.rotary_divisor: 2, shape.state_dim: 6}
  a_large_state: {shape.state_dim: 256, shape.value_dim: 128, shape.rank: 8}

backends:
  cuda:
    _target_: runner.kernels.mamba3_step.step.backend
  mamba_ssm:
    _target_: runner.kernels.mamba3_step.upstream.mamba3_step
    requires: [mamba_ssm, cutlass, quack, triton]
    min_sm: 90
    cast: {q_bias: fp32, k_bias: fp32, mimo_v: fp32, mimo_z: fp32, mimo_o: fp32, D: fp32}
    adapt_inputs: runner.kernels.mamba3_step.upstream.their_layout
  eager: runner.references.mamba3_step.step

baselines: [mamba_ssm, eager]
