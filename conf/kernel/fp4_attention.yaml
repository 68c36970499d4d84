description: Attention in FP4, dense or block-sparse

inputs: runner.references.fp4_attention.inputs
reference: {_target_: runner.references.fp4_attention.attention, blur: true, may_compile: true}
oracle: {_target_: runner.references.fp4_attention.attention, may_compile: true}
cost: runner.references.fp4_attention.cost
metrics: runner.references.fp4_attention.metrics
precision: float32

options:
  pattern: dense  # dense, padded, sparse
  sparsity: 0.8
  smooth_q: none  # none, block, all
  smooth_k: false
  two_level: false
stages: [mask_to_blocks, quantize, attend]
axes: [batch, head, row, column]

default_shape: 480p
shapes:
  tiny: {batch: 1, prefix: [70, 9], frames: 5, height: 6, width: 7, tile: 64, heads: 2, head_dim: 64}
  480p:
  768p:
  odd_tiles:
  even_tiles:
  tile256:

dtypes: [bf16]

recipes:
  gaussian: {inputs: {correlated: false}}

edges:
  padded: {kernel.pattern: padded}
  sparse: {kernel.pattern: sparse}
  one_tile_kept: {kernel.pattern: sparse, kernel.sparsity: 1.0}
  sparse_with_no_prefix: {kernel.pattern: sparse, shape.prefix: []}
  queries_smoothed_by_block: {kernel.smooth_q: block}
  all_queries_smoothed: {kernel.smooth_q: all}

backends:
  triton:
    _target_: runner.kernels.fp4_attention.triton_forward.fp4_attention
    knobs: {zero_delta_s: null, stages: null}
    metrics: runner.kernels.fp4_attention.triton_forward.effect_of_zeros
    min_sm: 90
    flags: [emulated]
  fastvideo:
    _target_: runner.kernels.fp4_attention.fastvideo.attention
    requires: [attn_qat_infer, fp4attn_cuda]
    install: build fastvideo-kernel from source for sm_120; the wheel of 0.3.1 lacks its FP4 kernels
    min_sm: 120
    max_sm: 120
  eager:
    _target_: runner.references.fp4_attention.attention
    flags: [emulated]

baselines: [fastvideo, eager]
