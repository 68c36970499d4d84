description: A Mamba-3 MIMO layer

inputs: runner.references.mamba3_mimo.inputs
reference: runner.references.mamba3_mimo.chunked
cost: runner.references.mamba3_mimo.cost

positional: []
# The inputs are drawn in float32 with pairwise rotation. This is the contract of every backend that names no other.
cast: {q: case, k: case, v: case, z: case, state_k: case, state_v: case,
       q_bias: case, k_bias: case, mimo_v: case, mimo_z: case, mimo_o: case, D: case}
options: {gate: true, skip: true, tf32: false, state: false, packed: false}
axes: [batch, token, head, column]

default_shape: s512
shapes:
  tiny: {batch: 2, seq_len: 141, heads: 4, groups: 2, state_dim: 64, value_dim: 32, rank: 2, rotary_divisor: 4}
  s512:
  s1024:
  s2048:
  s4096:
  s2048_h32:
  s2048_r1:
  s2048_b16:

dtypes: [bf16, fp32]

recipes:
  non_decaying: {inputs: {decays: false}}

edges:
  strong_decay: {recipe.decay: 1000.0}
  no_decay: {recipe.decay: 0.0}
  groups_of_3: {shape.heads: 6, shape.groups: 2}
  no_groups: {shape.heads: 3, shape.groups: 3}
  every_channel_rotates: {shape.rotary_divisor: 2}
  packed_states: {kernel.packed: true, kernel.state: true}
  a_state_that_lasts: {kernel.state: true, recipe.decay: 0.0}

backends:
  cuda:
    _target_: runner.kernels.mamba3_mimo.layer.backend
    knobs: {language: cuda}
    dtypes: [bf16, fp16]
  triton:
    _target_: runner.kernels.mamba3_mimo.layer.backend
    knobs: {language: triton}
  tilelang:
    _target_: runner.kernels.mamba3_mimo.tilelang_forward.backend
    knobs: {chunk_size: null, segments: null, threads: null}
  mamba_ssm:
    _target_: runner.kernels.mamba3_mimo.upstream.prepare
    knobs: {chunk_size: null, as_released: null}
    cast: {q_bias: fp32, k_bias: fp32, mimo_v: fp32, mimo_z: fp32, mimo_o: fp32, trap: case}
    adapt_inputs: runner.kernels.mamba3_mimo.upstream.their_layout
    adapt_gradients: runner.kernels.mamba3_mimo.upstream.our_layout
  eager:
    _target_: runner.references.mamba3_mimo.chunked
    knobs: {chunk_size: null}

baselines: [mamba_ssm, eager]
