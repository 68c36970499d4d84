description: Fused multi-head attention (MHA, GQA and MQA)

inputs: runner.references.fmha.inputs
reference: runner.references.fmha.reference
cost: runner.references.fmha.cost
replay: {scaled_dot_product_attention: runner.references.fmha_calls.from_sdpa}

positional: [q, k, v]
options:
  causal: false
  normalize: true
  scale: null
  window: null
  softcap: null
  value_dim: null
  lengths: equal  # equal, mixed, padded, packed
  page_size: null
  deterministic: false  # whether the backward must give the same bits on every run
optional_outputs: [lse]
axes: [batch, head, row, column]

default_shape: hd128
shapes:
  tiny: {batch: 2, heads: 4, kv_heads: 2, q_len: 77, kv_len: 203, head_dim: 64}
  hd64:
  hd128:
  hd256:
  hd512:
  hd64_4k:
  hd128_4k:
  hd256_4k:
  hd512_4k:
  decode:
  llama8b_8k:
  llama8b_2k:
  deepseek_8k:
  qwen7b_3k:
  gemma_4k:
  mha_512:
  mha_d64:
  decode_b32:
  decode_32k:
  480p: {kv_heads: 56, q_len: 15100, kv_len: 15100}  # a MiniMax-H3 block's attention, were it dense

dtypes: [bf16, fp16, fp32]

recipes:
  token_major: {inputs: {token_major: true}}  # as a model's projections leave q, k and v
  deviation_4: {inputs: {token_major: true, deviation: 4.0}}  # of the scores, which is usually 1
  deviation_16: {inputs: {token_major: true, deviation: 16.0}}

edges:
  groups_of_3: {shape.heads: 6, shape.kv_heads: 2}
  groups_of_7: {shape.heads: 21, shape.kv_heads: 3, shape.q_len: 19}
  no_groups: {shape.heads: 3, shape.kv_heads: 3}
  one_kv_head: {shape.heads: 5, shape.kv_heads: 1}
  causal_square: {kernel.causal: true, shape.q_len: 193, shape.kv_len: 193}
  causal_decode: {kernel.causal: true, shape.q_len: 1, shape.kv_len: 1031}
  more_queries_than_keys: {shape.q_len: 203, shape.kv_len: 77}
  rows_with_no_keys: {kernel.causal: true, shape.q_len: 269, shape.kv_len: 77}
  rows_with_no_keys_unnormalised: {kernel.causal: true, kernel.normalize: false, shape.q_len: 269, shape.kv_len: 77}
  low_scores: {recipe.score: -2000.0}
  very_low_scores: {recipe.score: -1.0e+6}
  very_low_causal_scores: {recipe.score: -1.0e+6, kernel.causal: true}
  scale: {kernel.scale: 0.3}
  negative_scale: {kernel.scale: -0.1, kernel.causal: true}
  window: {kernel.window: 300, kernel.causal: true, shape.q_len: 601, shape.kv_len: 677}
  window_of_one_key: {kernel.window: 1, kernel.causal: true}
  window_on_both_sides: {kernel.window: 50, shape.q_len: 269}
  window_in_decoding: {kernel.window: 500, kernel.causal: true, shape.q_len: 2, shape.kv_len: 1031}
  softcap: {kernel.softcap: 5.0, recipe: deviation_4, kernel.causal: true}
  # These two set a scale, so that a function which takes only q, k, v and causal is not expected to pass them.
  narrow_values: {shape.head_dim: 192, kernel.value_dim: 128, kernel.scale: 0.1, kernel.causal: true}
  wide_values: {kernel.value_dim: 136, kernel.scale: 0.1}
  packed: {kernel.lengths: packed, kernel.causal: true, shape.batch: 5, shape.q_len: 203}
  packed_with_empty_sequences: {kernel.lengths: packed, shape.batch: 70, shape.q_len: 2, shape.kv_len: 3}
  padded: {kernel.lengths: padded, kernel.causal: true, shape.batch: 5}
  paged_decoding: {kernel.page_size: 16, kernel.lengths: mixed, shape.batch: 5, shape.q_len: 1, shape.kv_len: 1031}
  paged_drafts: {kernel.page_size: 48, kernel.lengths: mixed, kernel.causal: true, shape.q_len: 8, shape.kv_len: 1031}

backends:
  triton:
    _target_: runner.kernels.fmha.triton_forward.attention
    knobs: {block_m: null, block_n: null, block_dv: null, warps: null, stages: null}
    space: {block_m: [64, 128, 256], block_n: [32, 64, 128], warps: [4, 8, 16], stages: [1, 2, 3, 4]}
  cute:
    _target_: runner.kernels.fmha.cute.forward.attention
    knobs:
      {p_path: null, pv_width: null, per_head: null, splits: null, warpgroups: null, block_n: null, stages: null,
       block_m: null, dq_path: null, head_splits: null}
  eager: runner.references.fmha.attention
  cudnn: runner.kernels.fmha.sdpa.cudnn
  flash: runner.kernels.fmha.sdpa.flash
  efficient: runner.kernels.fmha.sdpa.efficient
  sdpa_cpu: runner.kernels.fmha.sdpa.flash
  fa4: runner.kernels.fmha.fa4.attention
  flashinfer: runner.kernels.fmha.flashinfer_prefill.attention

baselines: [cudnn, fa4, flash, efficient, sdpa_cpu, eager]
